"""Two agents share a server through the vendors' clients. No turn computes more than a page that the last one had."""

import json
from contextlib import ExitStack

import anthropic
import ollama
import pytest

from steelyard.backends.cpu.registry import CpuRegistry
from steelyard.spec.state import PAGE
from support import chat, tiny, zoo
from support.integers import shared_length
from support.serving import NAME, serving
from support.tiers import slow_unless

FAMILIES = {"dense": "llama", "windowed": "gemma2", "hybrid": "qwen3_5_text"}
SYSTEM = "You keep notes for the user, and say little."
FUNCTION = {"name": "note", "description": "Keep a note.", "parameters": chat.NOTE}


def _template(shows_reasoning):
    call = '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}'
    return (
        "{% set ns = namespace(user=0) %}"
        "{% for m in messages %}{% if m.role == 'user' %}{% set ns.user = loop.index %}{% endif %}{% endfor %}"
        "{% if tools %}tools: {{ tools | tojson }}<|end|>{% endif %}"
        "{% for m in messages %}{{ m.role }}:\n"
        f"{{% if m.reasoning_content and {shows_reasoning} %}}"
        "<think>\n{{ m.reasoning_content | trim }}\n</think>\n\n{% endif %}{{ m.content }}"
        f"{{% for c in m.tool_calls or [] %}}<tool_call>\n{call}\n</tool_call>{{% endfor %}}<|end|>{{% endfor %}}"
        "{% if add_generation_prompt %}assistant:\n<think>\n{% endif %}"
    )


TEMPLATES = {"keeps": _template("true"), "strips": _template("loop.index > ns.user")}


class Chat:
    def __init__(self, server):
        self.client = server.client
        self.history = [{"role": "system", "content": SYSTEM}]

    def ask(self):
        tools = [{"type": "function", "function": FUNCTION}]
        reply = self.client.chat.completions.create(model=NAME, messages=self.history, tools=tools)
        self.history.append(reply.choices[0].message.model_dump(exclude_none=True))

    def answer(self, result):
        call_id = self.history[-1]["tool_calls"][0]["id"]
        self.history.append({"role": "tool", "tool_call_id": call_id, "content": result})


class Responses:
    def __init__(self, server):
        self.client = server.client
        self.history = []

    def ask(self):
        tools = [FUNCTION | {"type": "function", "strict": False}]
        reply = self.client.responses.create(model=NAME, instructions=SYSTEM, input=self.history, tools=tools)
        self.history += [item.model_dump(exclude_none=True) for item in reply.output]

    def answer(self, result):
        self.history.append({"type": "function_call_output", "call_id": self.history[-1]["call_id"], "output": result})


class Messages:
    def __init__(self, server):
        self.client = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0)
        self.history = []

    def ask(self):
        tools = [{"name": "note", "description": FUNCTION["description"], "input_schema": chat.NOTE}]
        thinking = {"type": "enabled", "budget_tokens": 1024}
        reply = self.client.messages.create(
            model=NAME, system=SYSTEM, messages=self.history, tools=tools, thinking=thinking, max_tokens=2000
        )
        self.history.append({"role": "assistant", "content": reply.content})

    def answer(self, result):
        block = {"type": "tool_result", "tool_use_id": self.history[-1]["content"][-1].id, "content": result}
        self.history.append({"role": "user", "content": [block]})


class Ollama:
    def __init__(self, server):
        self.client = ollama.Client(server.url)
        self.history = [{"role": "system", "content": SYSTEM}]

    def ask(self):
        tools = [{"type": "function", "function": FUNCTION}]
        self.history.append(self.client.chat(NAME, self.history, tools=tools, think=True).message)

    def answer(self, result):
        self.history.append({"role": "tool", "tool_name": "note", "content": result})


APIS = {"chat": Chat, "responses": Responses, "messages": Messages, "ollama": Ollama}


@pytest.fixture(scope="module")
def server_of(tmp_path_factory):
    servers = {}

    def server_of(kind, template):
        if (kind, template) not in servers:
            folder = tiny.save(zoo.build(FAMILIES[kind], narrow=True), tmp_path_factory.mktemp(kind))
            chat.add_tokenizer(folder, TEMPLATES[template])
            defaults = {"batch": CpuRegistry.serving_batch, "context": None}
            servers[kind, template] = stack.enter_context(serving(folder, **defaults))
            assert len(servers[kind, template].scheduler.cache.managers) == (kind != "dense")
        return servers[kind, template]

    with ExitStack() as stack:
        yield server_of


def take_turn(server, agent, reply):
    """The prompt, the prompt with its reply, and how many of the prompt's rows the back end was given."""
    requests = set()
    rows = []

    def counting(launch, step):
        requests.update(server.scheduler.running)
        rows.extend(position for span in step.spans for position in range(span.start, span.start + len(span.tokens)))
        return launch(step)

    with server.saying(reply), server.around_steps(counting):
        agent.ask()
    (request,) = requests
    return request.tokens[: request.prompt_length], request.tokens, sum(row < request.prompt_length for row in rows)


def calling(text, **style):
    call = json.dumps({"name": "note", "arguments": {"text": text}}, **style)
    return f"I had better note {text} down at once.\n</think>\n\n<tool_call>\n{call}\n</tool_call>"


# Every API meets every kind of model, and each of those meets both templates.
CASES = [
    (api, kind, ("strips", "keeps")[(row + column) % 2])
    for row, api in enumerate(APIS)
    for column, kind in enumerate(FAMILIES)
]


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("api", "kind", "template"), slow_unless(lambda *case: case[1:] == ("hybrid", "strips"), CASES)
)
def test_each_turn_is_computed_from_where_it_differs(server_of, api, kind, template):
    server = server_of(kind, template)
    names = [f"{api} one", f"{api} two"]
    agents = {name: APIS[api](server) for name in names}
    seen = {}
    for turn in range(5):
        for name, agent in agents.items():
            if turn in (0, 3):
                agent.history.append({"role": "user", "content": f"{name}, question {turn}: what is new today?"})
            else:
                agent.answer(f"Kept note {turn} of {name}.")
            # The call of turn 3 comes back with the template's spaces, and so differs from its first few tokens on.
            replies = {2: "All is done.\n</think>\n\nNoted.", 3: calling(name, separators=(",", ":"))}
            prompt, tokens, computed = take_turn(server, agent, replies.get(turn, calling(name)))

            if turn:
                shared = shared_length(seen[name], prompt)
                assert (shared == len(seen[name])) == (turn < 3 or (turn, template) == (3, "keeps"))
                assert computed <= len(prompt) - shared + PAGE, (name, turn)
            elif seen:  # the system prompt and the tools are the other agent's
                assert computed <= len(prompt) - shared_length(seen[names[0]], prompt) + PAGE + len(name)
            seen[name] = tokens
