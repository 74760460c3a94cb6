"""Writes the prose, code and chat on which quality is measured. None of it is in the calibration text.

python benchmarks/quality_texts.py HuggingFaceTB/SmolLM2-1.7B-Instruct FOLDER
"""

import inspect
import sched
import sys
import textwrap
from pathlib import Path
from pydoc_data.topics import topics

import steelyard

CHARACTERS = 20_000
QUESTIONS = (
    "How do I get a red wine stain out of a wool rug?",
    "Explain the difference between a lease and a loan to a teenager.",
    "My sourdough comes out flat and dense. What should I change?",
    "Draft a polite email that declines a meeting and proposes another day.",
    "Why do some metals rust while others do not?",
    "Plan three days in Lisbon for two people who like walking.",
    "A train covers 210 km in 2.5 hours. How long does it need for 336 km? Show your steps.",
    "What does a database index do, and when does one make things slower?",
    "Write a short story about a clockmaker who loses her sense of time.",
    "What were the main causes of the fall of the Western Roman Empire?",
    "I have a job interview tomorrow and cannot sleep. Any advice?",
    "Write a shell command that finds the ten largest files in a folder, and explain it.",
    "Compare cats and rabbits as pets for a small flat.",
    "How does a vaccine teach the immune system?",
    "Give me five names for a bicycle repair shop, each with a slogan.",
    "What is the difference between weather and climate?",
)


def chat(model):
    """The model's own replies, in ChatML."""
    with steelyard.load(model, context=512, batch=len(QUESTIONS)) as engine:
        prompts = [[{"role": "user", "content": question}] for question in QUESTIONS]
        replies = engine.generate(prompts, max_tokens=300, temperature=0.7, seed=1)
    return "".join(
        f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n{reply.text}<|im_end|>\n"
        for question, reply in zip(QUESTIONS, replies, strict=True)
    )


def main(model, folder):
    texts = {
        "prose": "\n".join(topics[name] for name in ("execmodel", "objects", "exceptions", "calls"))[:CHARACTERS],
        "code": (inspect.getsource(sched) + inspect.getsource(textwrap))[:CHARACTERS],
        "chat": chat(model),
    }
    for kind, text in texts.items():
        Path(folder, f"{kind}.txt").write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
