"""Which models the quantizer's calibration can follow."""

from collections.abc import Iterator

from steelyard.blocks.layer_inputs import AddLayerInput
from steelyard.checkpoint.join import Model
from steelyard.spec.ops import FusedMoe, IndexerTopBlocks, PagedLatentAttention, RopeQueries


def obstacles_to_calibration(model: Model) -> Iterator[str]:
    """What a model has that running each layer alone, or the Hessians of its experts, would get wrong."""
    if any(isinstance(block, AddLayerInput) for layer in model.decoder.layers for block in layer):
        yield "an embedding for each layer"
    if not model.decoder.plain_residual:
        yield "several residual streams"
    if any(isinstance(op, IndexerTopBlocks) for op in model.trace.ops):
        yield "an indexer of blocks"
    for op in model.trace.ops:
        if isinstance(op, PagedLatentAttention):
            yield "latent attention"
        if isinstance(op, RopeQueries):
            yield "layers that read another layer's KV cache"
        if isinstance(op, FusedMoe):
            biased = any(linear.bias for linear in op.inner)
            if biased or op.limit is not None or op.interleaved or not op.gated:
                yield "experts with biases, a limit or no gate"
            if op.weighs_input:
                yield "experts whose inputs are weighted"
            if op.down.matrix.transposed:
                yield "experts that are stored transposed"
