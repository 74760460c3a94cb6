"""The check of a LoRA adapter against its base model, and the model that the two make together."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from steelyard.blocks.decoder import Decoder
from steelyard.blocks.pooling import EmbeddingHead
from steelyard.checkpoint.adapter_files import factor_names, modules_of, scale_of
from steelyard.checkpoint.expected import Matcher
from steelyard.checkpoint.join import Model, listed
from steelyard.checkpoint.retrieval import MODULES, Recipe, with_recipe
from steelyard.checkpoint.stored import Checkpoint
from steelyard.errors import Refused
from steelyard.models import describe, gguf_dialect
from steelyard.spec.ops import takes_adapters
from steelyard.spec.rope import Rope
from steelyard.spec.state import FixedState, PagedCache
from steelyard.spec.tree import nodes, rebuilt
from steelyard.spec.weights import Axis, Linear, LowRank, Weight

# What PEFT and the multimodal classes put around a text model. They differ between releases of `transformers`.
_WRAPPERS = re.compile(r"^((base_model|model|language_model|text_model|transformer|backbone|bert|roberta)\.)*")
_TOWERS = re.compile(r"vision|visual|audio|multi_modal")
# The modules whose rows and columns llama.cpp's converter leaves in order, but for those of `_TURNED`.
_SAME_IN_GGUF = re.compile(r"\.(self_attn\.(q|k|v|o|qkv)|mlp\.(shared_experts?\.)?(gate|up|down|gate_up))_proj\.")
_TURNED = re.compile(r"\.self_attn\.[qk]_proj\.")


@dataclass(frozen=True)
class Adapter:
    """An adapter that fits its base."""

    model: Model  # with formats and tensors for the adapter's own weights only
    updates: Mapping[str, LowRank]  # by the name of the base's matrix
    reordered: frozenset[str]  # the names of its weights whose rows are in RoPE's other order than the base's
    notes: Sequence[str] = ()
    adapts_tower: bool = False  # which is left out

    @property
    def name(self) -> str:
        return self.model.checkpoint.name


def join_adapter(checkpoint: Checkpoint, base: Model, number: int) -> Adapter:
    """Raises `Refused` for an adapter that is not whole, is not for this base, or adapts what cannot be adapted."""
    if checkpoint.table.damage:
        raise Refused("\n".join(checkpoint.table.damage))
    _refuse_another_recipe(checkpoint, base)
    matrix_of = _matrix_finder(checkpoint, base)
    adaptable = _adaptable(base)
    crosses = checkpoint.gguf != base.checkpoint.gguf
    matcher = Matcher(checkpoint)
    updates = {}
    formats = {}
    for module, rank in modules_of(checkpoint).items():
        matrix = matrix_of(module)
        if matrix is None or matrix.name in updates:
            continue
        if matrix not in adaptable:
            raise Refused(f"{checkpoint.name} adapts {matrix.name}; only the plain linears of a layer take adapters")
        if crosses and not _SAME_IN_GGUF.search(matrix.name):
            advice = "use an adapter and a model that are both GGUF, or neither"
            raise Refused(f"{checkpoint.name} adapts {matrix.name}, which a GGUF may store in another order; {advice}")
        update = updates[matrix.name] = _update(matrix, number, rank, scale_of(checkpoint, module, rank))
        for weight, name in zip((update.a, update.b), factor_names(checkpoint, module), strict=True):
            if format := matcher.plain(weight, name):
                formats[weight] = format

    unused = [name for name in matcher.unclaimed if _TOWERS.search(name)]
    _refuse_differences(checkpoint, base, matcher, [*unused, *_never_run(checkpoint, base)])
    if not updates:
        raise Refused(f"{checkpoint.name} adapts nothing of the text model")
    turned = frozenset(update.b.name for name, update in updates.items() if crosses and _TURNED.search(name))
    return Adapter(
        Model(checkpoint, base.config, base.decoder, formats, matcher.stored, None),
        updates,
        turned if turned and _gguf_reorders_heads(base) else frozenset(),
        [f"{checkpoint.name} has {len(unused):,} tensors for images or sound, which are not used"] if unused else [],
        adapts_tower=bool(unused),
    )


def _refuse_another_recipe(adapter: Checkpoint, base: Model) -> None:
    """`sentence-transformers` saves its own files beside an adapter, but it is the base's that are followed."""
    if adapter.gguf or not adapter.files.holds(MODULES):
        return
    own = _making_of_vectors(*with_recipe(adapter, base.decoder, base.config))
    for what, of_base in _making_of_vectors(base.decoder, base.recipe).items():
        if own[what] != of_base:
            raise Refused(
                f"the {what} of {adapter.name} is {own[what]!r:.60}, and that of {base.checkpoint.name} is "
                f"{of_base!r:.60}; merge the adapter into its base"
            )


def _making_of_vectors(decoder: Decoder, recipe: Recipe | None) -> dict[str, object]:
    recipe = recipe or Recipe()
    return {
        "pooling": decoder.head.pooling if isinstance(decoder.head, EmbeddingHead) else "none",
        "normalizing": recipe.normalizes,
        "default prompt": recipe.default_prompt,
        "truncate_dim": recipe.dimensions or decoder.embedding.width,
    }


def _matrix_finder(adapter: Checkpoint, base: Model) -> Callable[[str], Weight | None]:
    """A function from one of an adapter's modules to the base's matrix."""
    matrices = base.trace.matrices
    if not adapter.gguf:
        by_name = {_WRAPPERS.sub("", matrix.name): matrix for matrix in matrices}
        return lambda module: by_name.get(_WRAPPERS.sub("", f"{module}.weight"))
    if base.checkpoint.gguf:
        architecture = base.checkpoint.settings["general.architecture"]
        by_name = {base.stored[matrix][0].name: matrix for matrix in matrices}
    elif dialect := gguf_dialect(base.config):
        architecture = dialect.architecture
        by_name = {dialect.stored_name(matrix.name): matrix for matrix in matrices}
    else:
        raise Refused(f"{adapter.name} is a GGUF, and the family of {base.checkpoint.name} is not read from those")
    if (made_for := adapter.settings.get("general.architecture")) != architecture:
        raise Refused(f"{adapter.name} was made for {made_for!r:.60}, and {base.checkpoint.name} is {architecture!r}")
    return lambda module: by_name.get(f"{module}.weight")


def _never_run(adapter: Checkpoint, base: Model) -> Iterator[str]:
    """The factors of modules that no result passes through, such as the pooler of a BERT that embeds."""
    for module in modules_of(adapter):
        name = f"{module.removeprefix('base_model.model.')}.weight"
        if any(re.search(pattern, name) for pattern in base.decoder.ignored):
            yield from factor_names(adapter, module)


def _adaptable(base: Model) -> set[Weight]:
    """The matrices of the layers' linears that only such ops read as can be given adapters."""
    in_layers = {node.matrix for node in nodes(base.decoder.layers, (Linear, Weight)) if isinstance(node, Linear)}
    return in_layers.difference(*(op.matrices for op in base.trace.ops if not takes_adapters(op)))


def _update(matrix: Weight, number: int, rank: int, scale: float) -> LowRank:
    outputs, inputs = matrix.axes
    inner = Axis.replicated("rank", rank)
    name = f"adapter {number} of {matrix.name.removesuffix('.weight')}"
    return LowRank(number, Weight(f"{name}, A", (inner, inputs)), Weight(f"{name}, B", (outputs, inner)), scale)


def _refuse_differences(adapter: Checkpoint, base: Model, matcher: Matcher, unused: Sequence[str]) -> None:
    problems = {
        "missing": matcher.missing,
        "unexpected": sorted(matcher.unclaimed.keys() - unused),
        "mismatched": [f"{name} {how}" for name, how in matcher.mismatched.items()],
    }
    if reasons := [listed(kind, items) for kind, items in problems.items() if items]:
        heading = f"{adapter.name} is not a LoRA of the linears of {base.checkpoint.name}"
        made_for = adapter.settings.get("base_model_name_or_path")
        raise Refused(
            "\n".join([heading + (f"; it names {made_for!r:.100} as its base" if made_for else ""), *reasons])
        )


def _gguf_reorders_heads(base: Model) -> bool:
    """Whether the family's RoPE pairs other channels in a GGUF than in safetensors."""
    other, _ = describe(replace(base.config, from_gguf=not base.config.from_gguf))
    return {rope.interleaved for rope in other.trace.ropes} != {rope.interleaved for rope in base.trace.ropes}


def with_adapters(base: Model, adapters: Sequence[Adapter]) -> Model:
    """The model whose linears have the adapters' updates. Its `stored` is still the base's alone."""

    def adapted(node: object) -> object:
        if not isinstance(node, Linear):
            return node
        name = node.matrix.name
        return replace(node, updates=tuple(adapter.updates[name] for adapter in adapters if name in adapter.updates))

    decoder = rebuilt(base.decoder, (Linear, Weight, Axis, PagedCache, FixedState, Rope), adapted, {})
    formats = {weight: format for adapter in adapters for weight, format in adapter.model.formats.items()}
    return replace(base, decoder=decoder, formats={**base.formats, **formats})
