"""Arguments and flags that several commands share."""

import os
from collections.abc import Callable, Collection
from typing import Any

import click
from click import option
from click.core import ParameterSource

from steelyard.errors import BadUsage

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

MODEL_HELP = "MODEL is a hub id (org/name, or org/name:Q4_K_M for a GGUF in it), a folder or a .gguf file."


def _together(*decorators: Decorator) -> Decorator:
    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


model = click.argument("model")
json = option("--json", is_flag=True, help="Print one JSON object.")
revision = option("--revision", metavar="REV", help="Hub branch, tag or commit. Default: the cached one, else main.")
running = _together(
    option("--device", metavar="NAME", help="auto (default), cpu, cuda, vulkan or reference."),
    option("--threads", type=int, metavar="N", help="CPU threads that run the model. Default: one for each core."),
    revision,
)

plan = _together(
    option(
        "--device",
        metavar="NAME",
        help="auto (default), cpu, cuda, vulkan or reference; for plan also a card, a .toml file, or all.",
    ),
    option("--memory", metavar="SIZE", help="Budget per rank, such as 24GiB. Default: what is available now."),
    option("--reserve", metavar="SIZE", help="Memory to hold back from the budget, such as 2GiB or 10%."),
    option("--no-offload", is_flag=True, help="Refuse a model that does not fit the card; use no host memory for it."),
    option("--host-memory", metavar="SIZE", help="Budget for what the card cannot hold. Default: what is available."),
    option("--host-bandwidth", metavar="RATE", help="For ceilings, such as 60GB/s. Default: measured, or 80GB/s."),
    option("--link-bandwidth", metavar="RATE", help="From host to card, likewise. Default: measured, or its PCIe's."),
    option("--context", metavar="N", help="Tokens per sequence, such as 32k. Default: the model's, if it fits."),
    option("--yarn", type=float, metavar="FACTOR", help="Stretch the model's context so many times, with YaRN."),
    option("--yarn-context", metavar="N", help="The trained context that --yarn stretches. Default: the model's."),
    option("--batch", type=int, metavar="N", help="Sequences at once. Default: 1; for serve, what suits the plan."),
    option("--cache-tokens", metavar="N", help="Tokens of cache that the batch shares. Default: a context for each."),
    option("--kv-dtype", metavar="TYPE", help="The cache's type: f16 (default), bf16, f32, int8 or fp8."),
    option("--threads", type=int, metavar="N", help="CPU threads of a rank. Default: its share of the cores."),
    revision,
    option("--draft", metavar="DRAFT", help="For speculative decoding: mtp, ngram, auto, a draft MODEL, or off."),
    option(
        "--adapter",
        multiple=True,
        metavar="PATH",
        help="A LoRA of the model, PEFT or GGUF. For serve, may be repeated.",
    ),
    option("--no-images", is_flag=True, help="Load the text model alone, without its vision tower."),
    option("--image-tokens", metavar="N", help="The most tokens that an image is scaled to. Default: 1,024."),
    option("--mmproj", metavar="FILE", help="A GGUF's vision tower. Default: the one that lies beside it."),
    option("--tp", type=int, metavar="N", help="Ranks that share out each layer (tensor parallelism)."),
    option("--pp", type=int, metavar="N", help="Stages that share out the layers (pipeline parallelism)."),
    option("--ep", type=int, metavar="N", help="Ranks that share out the experts (expert parallelism)."),
    option("--dp", type=int, metavar="N", help="Replicas (data parallelism), which share out --batch."),
)

filters = _together(
    option("--temperature", type=float, help="0 is greedy. Sampling defaults come from the checkpoint."),
    option("--top-k", type=int, metavar="N", help="Keep this many of the most likely tokens; 0 keeps all."),
    option("--top-p", type=float, help="Keep the most likely tokens that hold this much probability."),
    option("--min-p", type=float, help="Keep the tokens at least this likely, relative to the best."),
)
penalties = _together(
    option("--repetition-penalty", type=float, help="Divides the logits of the tokens seen so far."),
    option("--frequency-penalty", type=float, help="Subtracted for each use of a token in the reply."),
    option("--presence-penalty", type=float, help="Subtracted once from each token used in the reply."),
)


def one_file(name: str, **settings: Any) -> Decorator:
    """An option that names an input. Given twice it is refused, where `click` would drop the first."""

    def only(context: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> str | None:
        if len(values) > 1:
            raise BadUsage(f"{name} takes one file, and is given {len(values)}; join them with `cat`")
        return values[0] if values else None

    return option(name, metavar="FILE", multiple=True, callback=only, **settings)


chat_template = option(
    "--chat-template", metavar="FILE", help="A Jinja template, or a tokenizer_config.json, in place of the model's own."
)


def take_sampling_options(arguments: dict[str, Any]) -> Any:
    """Remove the sampling settings from a command's arguments, which leaves the plan's; and check them early."""
    from steelyard.engine.sampling import GenerationConfig, SamplingOptions

    sampling = {key: arguments.pop(key) for key in SamplingOptions.__annotations__ if key in arguments}
    GenerationConfig().with_options(sampling)
    return sampling


def _given_parameters() -> dict[str, str]:
    """The parameters that are on this command line, each with its spelling there."""
    context = click.get_current_context()
    return {
        each.name: each.opts[0] if isinstance(each, click.Option) else each.name.upper()
        for each in context.command.params
        if each.name and context.get_parameter_source(each.name) is ParameterSource.COMMANDLINE
    }


def refuse_beside(mode: str, allowed: Collection[str]) -> None:
    """Where the flag `mode` is given, refuse all that it would leave unused: any parameter but the `allowed`."""
    given = _given_parameters()
    if mode not in given:
        return
    for name, spelling in given.items():
        if name != mode and name not in allowed:
            raise BadUsage(f"{spelling} does not go with {given[mode]}")


def refuse_without(needed: str, dependent: str) -> None:
    """Refuse a flag that means something only beside another."""
    given = _given_parameters()
    if dependent in given and needed not in given:
        raise BadUsage(f"{given[dependent]} goes with --{needed.replace('_', '-')}")


def refuse_unused_revision(model: str, revision: str | None, flag: str = "--revision") -> None:
    if revision is not None and os.path.exists(os.path.expanduser(model)):  # noqa: PTH110, PTH111 (never raise)
        raise BadUsage(f"{flag} is for a model on the hub, and {model} is on this machine; leave it out")
