"""steelyard run"""

import os
import re
import sys
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click import option

from steelyard.cli import flags, stdin
from steelyard.cli.plain_reply import is_cut_by_the_context, plain_reply
from steelyard.cli.schema_flag import read_schema_flag
from steelyard.cli.terminal import load_with_progress, print_json, print_notes
from steelyard.errors import BadUsage

if TYPE_CHECKING:
    from steelyard.api.engine import Engine
    from steelyard.api.options import ChatOptions
    from steelyard.api.reply import Reply
    from steelyard.chat.layer import ChatLayer


@click.command(epilog=flags.MODEL_HELP)
@flags.model
@click.argument("prompt", required=False)
@option("--max-tokens", type=int, metavar="N", help="Default: the checkpoint's, or to the end of the context.")
@option("--raw", is_flag=True, help="Continue the prompt, without the chat template.")
@option("--prompt-ids", metavar="IDS", help="Token ids instead of a prompt, such as 1,2,3.")
@option("--image", multiple=True, type=Path, metavar="FILE", help="A picture to show before PROMPT. May be repeated.")
@option("--system", help="A system message for the chat template.")
@option("--thinking/--no-thinking", default=None, help="Whether the model reasons first. Default: its template's.")
@option("--reasoning-effort", metavar="LEVEL", help="none, minimal, low, medium, high, xhigh or max.")
@option("--schema", metavar="JSON|FILE", help="A JSON Schema that the answer must follow.")
@option("--stop", multiple=True, help="End before this string. May be repeated.")
@option("--seed", type=int, metavar="N", help="Makes sampling repeatable.")
@option("--no-history", is_flag=True, help="Neither read nor save the history of what is typed in a chat.")
@flags.filters
@flags.penalties
@flags.chat_template
@flags.plan
@flags.json
def run(
    model: str, prompt: str | None, raw: bool, prompt_ids: str | None, system: str | None, json: bool, **arguments: Any
) -> int:
    """Generate text, or hold a chat.

    Text that is piped in is the prompt, or comes before PROMPT. On a terminal and without PROMPT, it holds a chat.
    Reasoning goes to standard error, and the answer to standard output.
    """
    from steelyard.api.engine import Engine
    from steelyard.api.messages import read_image
    from steelyard.chat.layer import ChatLayer
    from steelyard.engine.load import prepare
    from steelyard.engine.ranks.launch import exec_worker_unless_driver
    from steelyard.planner.options import Options

    flags.refuse_unused_revision(model, arguments["revision"])
    arguments["stop"] = arguments["stop"] or None  # so that without the flag the checkpoint's own apply
    settings = flags.take_sampling_options(arguments)
    schema = arguments.pop("schema")
    settings["schema"] = None if schema is None else read_schema_flag(schema)
    settings["thinking"] = arguments.pop("thinking")
    settings["reasoning_effort"] = arguments.pop("reasoning_effort")
    no_history = arguments.pop("no_history")
    images = [{"type": "image", "image": read_image(path, "--image")} for path in arguments.pop("image")]
    options = Options.read(**arguments)
    if len(options.adapter) > 1:
        raise BadUsage("run takes one --adapter; `steelyard serve` holds several")
    exec_worker_unless_driver(options)
    if prompt is not None and prompt_ids is not None:
        raise BadUsage("give a prompt or --prompt-ids, not both")
    uses = {
        "--system needs": system,
        "--image needs": images or None,
        "--chat-template replaces": options.chat_template,
    }
    for use, value in uses.items():
        if value is not None and (raw or prompt_ids is not None):
            raise BadUsage(f"{use} the chat template, which {'--raw' if raw else '--prompt-ids'} leaves out")
    ids = None
    if prompt_ids is not None:
        ids = _parse_ids(prompt_ids)
        if stdin.has_text_waiting():
            print_notes(["standard input is not read: --prompt-ids is the whole prompt"])
    elif prompt is not None or not stdin.is_terminal():
        prompt = _whole_prompt(prompt)
    elif images:
        raise BadUsage("--image needs a prompt, as an argument or through a pipe")
    elif json or raw:
        raise BadUsage("--json and --raw need a prompt, as an argument or through a pipe")
    is_interactive = prompt is None and ids is None
    if no_history and not is_interactive:
        raise BadUsage("--no-history is for a chat; a prompt is never saved")

    prepared = prepare(model, options)
    text_processor = prepared.text_processor
    text_processor.require("generate", "; use it through `steelyard serve`, or from Python")
    messages = [] if system is None else [{"role": "system", "content": system}]
    templated = not raw and ids is None and text_processor.need_tokenizer("a text prompt").has_chat_template
    if not templated and (messages or images or is_interactive):
        raise BadUsage("a chat, --image and --system need the model's chat template, which is absent or not in use")
    given: Any = prompt if ids is None else ids
    if templated:
        said = prompt or "Hello"  # which stands in for a chat's first line
        given = [*messages, {"role": "user", "content": [*images, said] if images else said}]
    layer = ChatLayer(text_processor, prepared.admission.plan.context or 0)
    _check_before_loading(layer, given, settings, templated)

    filters = [name for name in ("top_k", "top_p", "min_p") if settings[name] is not None]
    if filters and settings["temperature"] is None and not text_processor.defaults.temperature:
        print_notes([f"--{filters[0].replace('_', '-')} changes nothing, as this model is greedy; add --temperature"])

    if is_interactive:
        from steelyard.cli.repl.loop import hold_chat

        saves_history = not (no_history or os.environ.get("STEELYARD_NO_HISTORY"))
        hold_chat(prepared, layer, system, settings, saves_history)
        return 0
    loaded = load_with_progress(prepared)
    layer.context = loaded.core.limits.context  # a download can change the plan
    with Engine(loaded, layer) as engine:
        if json:
            reply = engine.generate(given, **settings)
            print_json(_json(reply))
        else:
            reply = _print_reply(engine, given, settings)
    return 0 if _is_usable(reply, settings) else 1


def _check_before_loading(layer: "ChatLayer", prompt: object, settings: "ChatOptions", templated: bool) -> None:
    """Refuse what needs no weights to be refused."""
    from steelyard.api.options import read_request

    effort = settings.get("reasoning_effort")
    if not templated and (effort or settings.get("thinking") is not None):
        raise BadUsage("the flags for thinking need the model's chat template, which is absent or not in use")
    if (settings.get("thinking") or effort not in (None, "none")) and not layer.capabilities.thinking:
        raise BadUsage("this model's chat template has no reasoning to turn on")
    layer.check(read_request(prompt, settings))


def _parse_ids(text: str) -> list[int]:
    words = re.split(r"[\s,]+", text.strip("[] \t\r\n,"))
    if not all(re.fullmatch(r"-?[0-9]{1,12}", word) for word in words):
        raise BadUsage(f"--prompt-ids is {text!r:.80}; give whole numbers with commas or spaces between them")
    return [int(word) for word in words]


def _whole_prompt(argument: str | None) -> str:
    if argument is None or argument == "-":
        prompt = stdin.read_piped()
    elif stdin.is_offered() and (piped := stdin.read_piped()).strip():
        print_notes([f"{len(piped):,} characters from standard input come before the prompt"])
        prompt = f"{piped}\n\n{argument}" if argument else piped
    else:
        prompt = argument
    if not prompt:
        raise BadUsage("the prompt is empty")
    return prompt


def _json(reply: "Reply") -> dict[str, Any]:
    always = {name: getattr(reply, name) for name in ("text", "token_ids", "prompt_token_ids", "finish_reason")}
    optional = {"reasoning": reply.reasoning, "draft": reply.draft and asdict(reply.draft)}
    return always | {name: value for name, value in optional.items() if value}


def _print_reply(engine: "Engine", prompt: Any, options: "ChatOptions") -> "Reply":
    stream = engine.stream(prompt, **options)
    with plain_reply(as_ids=engine.tokenizer is None) as show, closing(stream):
        for piece in stream:
            show(piece)
    if is_cut_by_the_context(piece):
        print_notes([f"the reply was cut off: the context of {engine.core.limits.context:,} tokens is full"])
    assert piece.reply
    return piece.reply


def _is_usable(reply: "Reply", options: "ChatOptions") -> bool:
    """Whether a reply is all that was promised. It says on standard error what is missing from one."""
    if reply.finish_reason == "length" and reply.reasoning and not reply.text:
        print_notes(["the reply was cut off in its reasoning; raise --max-tokens or --context, or add --no-thinking"])
    if reply.finish_reason == "length" and options.get("schema") is not None:
        print("steelyard: the JSON was cut off; raise --max-tokens or --context", file=sys.stderr)
        return False
    return True
