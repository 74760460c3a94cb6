"""steelyard run"""

import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click
from click import option

from steelyard.cli import flags
from steelyard.cli.terminal import load_with_progress, print_json, print_notes
from steelyard.errors import BadUsage, RankLost, Refused, Unreadable

if TYPE_CHECKING:
    from steelyard.engine.dialogue import Dialogue
    from steelyard.engine.engine import Engine, Piece
    from steelyard.engine.sampling import Choices

MAX_PIPED_BYTES = 16 << 20  # about four million tokens


@click.command(epilog=flags.MODEL_HELP)
@flags.model
@click.argument("prompt", required=False)
@option("--max-tokens", type=int, metavar="N", help="Default: to the end of the text or of the context.")
@option("--raw", is_flag=True, help="Continue the prompt, without the chat template.")
@option("--prompt-ids", metavar="IDS", help="Token ids instead of a prompt, such as 1,2,3.")
@option("--system", help="A system message for the chat template.")
@option("--stop", multiple=True, help="End before this string. May be repeated.")
@option("--seed", type=int, metavar="N", help="Makes sampling repeatable.")
@flags.filters
@flags.penalties
@flags.plan
@flags.json
def run(
    model: str, prompt: str | None, raw: bool, prompt_ids: str | None, system: str | None, json: bool, **asked: Any
) -> None:
    """Generate text, or hold a chat.

    Without PROMPT, it reads standard input; or on a terminal, it holds a chat.
    """
    from steelyard.engine.generation import room_after
    from steelyard.engine.load import prepare
    from steelyard.engine.ranks.launch import step_aside
    from steelyard.planner.options import Options

    choices = flags.take_choices(asked)
    step_aside(options := Options.read(**asked))
    if prompt is not None and prompt_ids is not None:
        raise BadUsage("give a prompt or --prompt-ids, not both")
    ids = None if prompt_ids is None else _parse_ids(prompt_ids)
    if ids is None and prompt is None and sys.stdin.isatty():
        if json or raw:
            raise BadUsage("--json and --raw need a prompt, as an argument or through a pipe")
    elif ids is None and prompt in (None, "-"):
        prompt = _read_piped()
    if prompt == "":
        raise BadUsage("the prompt is empty")

    prepared = prepare(model, options)
    dialogue = prepared.dialogue
    messages = [] if system is None else [{"role": "system", "content": system}]
    templated = not raw and ids is None and dialogue.need_tokenizer("a text prompt").has_chat_template
    if not templated and (messages or (prompt is None and ids is None)):
        raise BadUsage("a chat and --system need the model's chat template, which is absent or not in use")
    if prompt is not None:
        ids = dialogue.encode([*messages, {"role": "user", "content": prompt}] if templated else prompt)
    if ids is not None:
        room_after(dialogue.encode(ids), prepared.admission.plan.context or 0, least=1)

    with load_with_progress(prepared) as engine:
        if ids is None:
            _chat(engine, dialogue, messages, choices)
        elif json:
            reply = asdict(engine.generate(ids, **choices))
            print_json({key: value for key, value in reply.items() if key != "draft" or value})
        else:
            list(_shown(engine.stream(ids, **choices), dialogue))


def _parse_ids(text: str) -> list[int]:
    words = re.split(r"[\s,]+", text.strip("[] \t\r\n,"))
    if not all(re.fullmatch(r"-?[0-9]{1,12}", word) for word in words):
        raise BadUsage(f"--prompt-ids is {text!r:.80}; give whole numbers with commas or spaces between them")
    return [int(word) for word in words]


def _read_piped() -> str:
    data = sys.stdin.buffer.read(MAX_PIPED_BYTES + 1)
    if len(data) > MAX_PIPED_BYTES:
        raise BadUsage(f"the piped prompt is longer than the limit of {MAX_PIPED_BYTES >> 20} MiB")
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise Unreadable(f"standard input is not UTF-8 text (byte {error.start}); save it as UTF-8") from error
    return text.replace("\r\n", "\n").removesuffix("\n")  # the newline that `echo` and editors add is no part of it


def _shown(pieces: Iterable["Piece"], dialogue: "Dialogue") -> Iterator["Piece"]:
    """Print pieces as they pass; without a tokenizer, their ids."""
    try:
        for index, piece in enumerate(pieces):
            ids = " " * (index > 0) + " ".join(map(str, piece.token_ids))
            print(piece if dialogue.tokenizer else ids, end="", flush=True)
            yield piece
    finally:
        print()


def _chat(engine: "Engine", dialogue: "Dialogue", messages: list[dict[str, str]], choices: "Choices") -> None:
    with suppress(ImportError):
        import readline  # noqa: F401 (gives `input` line editing and history)

    opening = len(messages)
    print_notes(["Ctrl-C stops a reply, /clear forgets the chat, and Ctrl-D leaves"])
    while True:
        try:
            line = input(">>> ").strip()
        except EOFError:
            print()
            return
        if line == "/clear":
            del messages[opening:]
        elif line:
            asked = [*messages, {"role": "user", "content": line}]
            reply = ""
            try:
                with suppress(KeyboardInterrupt), closing(engine.stream(asked, **choices)) as pieces:
                    for piece in _shown(pieces, dialogue):
                        reply += piece
            except RankLost:
                raise
            except Refused as refusal:
                print_notes([f"{refusal} (/clear starts again)"])
            else:
                messages[:] = [*asked, {"role": "assistant", "content": reply}]
