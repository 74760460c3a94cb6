"""Words the remedies for a refused plan as commands. Only what admission accepts is ever offered."""

import os
import shlex
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from itertools import chain, count
from pathlib import Path

from steelyard.errors import Refused
from steelyard.planner import capacity
from steelyard.planner.choice import Choice
from steelyard.planner.deployment import Deployment
from steelyard.planner.devices import ALL, every_card
from steelyard.planner.options import Options, as_argument
from steelyard.planner.plan import Plan
from steelyard.planner.quantizable import obstacles_to_quantizing
from steelyard.planner.quantizations import in_smaller_quantizations
from steelyard.planner.reasons import Shortfall
from steelyard.planner.remedies import Remedies, mended
from steelyard.planner.search import Candidate, admitted_layouts
from steelyard.planner.topology import Topology
from steelyard.units import show_bytes, spell_bytes

MOST_CHOICES = 3

_OWN_FORMATS = ("r8", "r4")
_GGUF_FORMATS = ("Q8_0", "Q6_K", "Q4_K_M")
_GIB = 1 << 30
_LARGEST_HOST = 1024 * _GIB  # the most that a named card's host is supposed to have
_WORTHWHILE = 0.9  # of the weights' bytes, at most, for a format to count as smaller


def with_advice(refused: Plan, deployment: Deployment, options: Options, command: str) -> Plan:
    """The plan with its `choices`, `suggestion` and `quantize` filled in. `command` is the subcommand to offer."""
    if deployment.model is None:
        return refused
    asked = Candidate(deployment, options)
    choices: list[Choice] = []
    notes = list(refused.notes)
    with suppress(Refused):  # a reserve, say, that leaves nothing of another device
        for choice in _choices(asked, command):
            choices.append(choice)
        notes += _notes_on_a_host(asked)
    whole = (choice.command for choice in choices if command == "plan" or not choice.quantize)
    quantize = _four_bits_command(asked, refused)
    return replace(refused, notes=notes, choices=choices, suggestion=next(whole, None), quantize=quantize)


def _choices(asked: Candidate, command: str) -> Iterator[Choice]:
    searched = _as_searched(asked, command)
    start = mended(searched)
    if start is None:
        return
    verdict = start.verdict()
    found = [start] if verdict.admitted else _remedies(start, command, must_run=not verdict.unsupported)
    if start.options.host_memory and (needed := _host_memory_needed(start)):
        found = [start.but(host_memory=needed), *found][:MOST_CHOICES]
    for candidate in found:
        yield _worded(asked, searched, candidate, command)
    if verdict.admitted or not start.deployment.device.present or len(found) == MOST_CHOICES:
        return
    if not any(_differs_only_in_budget(candidate, start) for candidate in found):
        yield from _other_hardware(start)


def _host_memory_needed(candidate: Candidate) -> int | None:
    """The `--host-memory` that the candidate's fastest split takes, if a machine has so much."""
    device = candidate.deployment.device
    roomy = candidate.but(host_memory=device.host_memory if device.present else _LARGEST_HOST).offloaded()
    verdict = roomy and roomy.verdict()
    if verdict and not verdict.unsupported and (host := verdict.stages[0].host):
        return -(-host.total // _GIB) * _GIB
    return None


def _notes_on_a_host(asked: Candidate) -> Iterator[str]:
    """A named card has no host unless it is given one, which is not a thing to guess."""
    if asked.deployment.device.present or asked.options.host_memory:
        return
    if needed := _host_memory_needed(asked):
        yield f"with --host-memory {spell_bytes(needed)}, it would run on one card, offloaded"


def _remedies(start: Candidate, command: str, must_run: bool) -> list[Candidate]:
    """The remedies in order. A GGUF that the repository has takes the place of one that would have to be written."""
    published = _smaller_quantization(start, must_run)
    if published is None:
        return Remedies(start, _smaller_formats(start, command), must_run).ranked(MOST_CHOICES)
    found = Remedies(start, (), must_run).ranked(MOST_CHOICES)
    settings = [candidate for candidate in found if _has_the_same_room(candidate, start)]
    return [*settings, published, *(candidate for candidate in found if candidate not in settings)][:MOST_CHOICES]


def _smaller_quantization(start: Candidate, must_run: bool) -> Candidate | None:
    """The repository's largest GGUF that is admitted with nothing else changed, or else its smallest, cut down.

    One that must be offloaded is the last resort.
    """
    too_large = []
    for candidate in in_smaller_quantizations(start):
        verdict = candidate.verdict()
        if must_run and verdict.unsupported:
            continue
        if verdict.admitted:
            return candidate
        if all(isinstance(reason, Shortfall) for reason in verdict.reasons):
            too_large.append(candidate)
    cut_down = Remedies(too_large[-1], (), must_run).ranked(MOST_CHOICES) if too_large else []
    on_the_card = (candidate for candidate in cut_down if _has_the_same_room(candidate, start))
    return next(chain(on_the_card, filter(Candidate.offloaded, too_large)), None)


def _has_the_same_room(candidate: Candidate, start: Candidate) -> bool:
    names = ("device", "topology", "memory", "reserve")
    return all(getattr(candidate.options, name) == getattr(start.options, name) for name in names)


def _differs_only_in_budget(candidate: Candidate, start: Candidate) -> bool:
    rebudgeted = replace(start.options, memory=candidate.options.memory, reserve=candidate.options.reserve)
    return candidate.deployment.name == start.deployment.name and candidate.options == rebudgeted


def _as_searched(asked: Candidate, command: str) -> Candidate:
    """The candidate with the context and the cache that were left to the command: the least that would be of use."""
    options = asked.options
    useful = max(capacity.USEFUL_CONTEXT, options.timed_tokens)
    context = options.context or min(useful, capacity.context_limit(asked.deployment, options))
    shared = context if command == "serve" else None
    return asked.but(context=context, cache_tokens=options.cache_tokens or shared)


def _worded(asked: Candidate, searched: Candidate, found: Candidate, command: str) -> Choice:
    """A remedy as a choice. What the user left to the command is left to it again, which takes all that fits."""
    options = found.options
    if options.context == searched.options.context and not asked.options.context:
        options = replace(options, context=None)
    if not asked.options.cache_tokens:
        options = replace(options, cache_tokens=None)

    model = found.deployment.name
    changes = list(_changes(searched.options, found.options, bool(asked.options.cache_tokens)))
    if model != asked.deployment.name:
        changes.insert(0, f"the repository's {model.partition(':')[2]}")
    quantize = None
    if options.format and options.format != asked.options.format and _can_quantize(asked, options.format):
        output = _output_name(model, options.format)
        quantize = _quantize_command(asked, options.format, output)
        if command != "plan":  # only a plan can suppose a format
            model = output
            options = replace(options, format=None, revision=None)
        if command == "pull":  # `quantize` has downloaded it
            command = "run" if asked.deployment.device.present else "plan"
    return Choice(
        summary=", ".join(changes),
        command=options.command_line(command, model),
        cards=found.cards,
        format=found.deployment.format,
        runnable=not found.verdict().unsupported,
        quantize=quantize,
    )


def _changes(before: Options, after: Options, cache_was_given: bool) -> Iterator[str]:
    if after.device != before.device:
        yield "on the CPU"
    if after.topology != before.topology:
        yield f"{after.topology.ranks} cards ({after.topology})" if after.topology.ranks > 1 else "one rank"
    if after.format != before.format:
        yield f"weights in {after.format}"
    if after.kv_dtype != before.kv_dtype:
        yield f"the cache in {after.kv_dtype}"
    if after.context != before.context:
        yield f"a context of {after.context:,} tokens"
    if after.batch != before.batch:
        yield f"{after.batch:,} sequence{'s' * (after.batch > 1)}"
    if after.cache_tokens != before.cache_tokens and cache_was_given:
        yield f"{after.cache_tokens:,} tokens of cache"
    if after.draft != before.draft:
        yield "no draft"
    if after.host_memory != before.host_memory and after.host_memory:
        yield f"offloaded to {show_bytes(after.host_memory)} of host memory"
    if (after.memory, after.reserve) != (before.memory, before.reserve) and after.device == before.device:
        yield f"a budget of {show_bytes(after.memory)}" if after.memory else "the device's own memory as the budget"


def _other_hardware(start: Candidate) -> Iterator[Choice]:
    """The ranking of all cards, for a machine that has no more to give, if some card would do."""
    options = replace(start.options, device=ALL, memory=None, reserve=None, threads=None, **asdict(Topology()))
    largest = max(every_card(options), key=lambda card: (not card.unsupported, card.memory))
    on_card = Candidate(replace(start.deployment, device=largest), options)
    layout = next(admitted_layouts(on_card, {"dp": 1}), None)
    if layout and not layout.verdict().unsupported:
        command = options.command_line("plan", start.deployment.name)
        yield Choice("other hardware, ranked", command, layout.cards, start.deployment.format, runnable=True)


def _smaller_formats(start: Candidate, command: str) -> tuple[str, ...]:
    """The formats that are smaller than the model's and that it can be had in, the largest first.

    A load can only use what `quantize` writes. A plan may also suppose a GGUF that is still to be downloaded.
    """
    deployment = start.deployment
    assert deployment.model
    names: tuple[str, ...] = _GGUF_FORMATS
    if not deployment.model.checkpoint.gguf and not deployment.device.unsupported and _can_quantize(start, "r4"):
        names = _OWN_FORMATS
    if command != "plan":
        names = tuple(name for name in names if _can_quantize(start, name))
    most = _WORTHWHILE * _weight_bytes(deployment)
    return tuple(name for name in names if _weight_bytes(deployment.in_format(name)) <= most)


def _weight_bytes(deployment: Deployment) -> int:
    assert deployment.model
    return sum(format.weight_bytes(weight) for weight, format in deployment.model.formats.items())


def _can_quantize(source: Candidate, format: str) -> bool:
    """Whether `quantize` takes this model to that format: a GGUF to a GGUF's, and safetensors to our own."""
    deployment = source.deployment
    model = deployment.model
    assert model
    if not model.stored or model.checkpoint.gguf != (format in _GGUF_FORMATS):
        return False
    smaller = deployment.in_format(format).model
    assert smaller
    return not any(obstacles_to_quantizing(model, deployment.name, format, smaller.formats))


def _four_bits_command(asked: Candidate, refused: Plan) -> str | None:
    """The command that writes a 4-bit model, if that would be admitted with nothing else changed."""
    assert asked.deployment.model
    format = (_GGUF_FORMATS if asked.deployment.model.checkpoint.gguf else _OWN_FORMATS)[-1]
    if refused.runnable and not asked.deployment.draft and asked.deployment.model.stored:
        with suppress(Refused):
            if asked.in_format(format).verdict().admitted and _can_quantize(asked, format):
                return _quantize_command(asked, format, _output_name(asked.deployment.name, format))
    return None


def _output_name(model: str, format: str) -> str:
    """A name for the quantized model that nothing in the working directory has."""
    stem = Path(os.path.abspath(model)).name.partition(":")[0].removesuffix(".gguf")  # noqa: PTH100 (links stay)
    suffix = ".gguf" if format in _GGUF_FORMATS else ""
    names = (f"{stem}-{format}{f'-{number}' if number > 1 else ''}{suffix}" for number in count(1))
    return next(name for name in names if not os.path.lexists(name))


def _quantize_command(source: Candidate, format: str, output: str) -> str:
    words = ["steelyard", "quantize", as_argument(source.deployment.name), as_argument(output), "--format", format]
    revision = source.options.revision
    return shlex.join([*words, "--revision", revision] if revision else words)
