"""A large step's queries, keys and values on Hopper, with RoPE and the store into a 16-bit cache."""

from collections.abc import Sequence

from steelyard.backends.cuda.common import staged_operand
from steelyard.backends.cuda.common.structs import OperandForm
from steelyard.backends.cuda.context import Context
from steelyard.backends.cuda.ops import linear_wgmma
from steelyard.backends.cuda.ops.project_rope import projected_for_rope
from steelyard.backends.gpu.fusion import Fusion, WideRule
from steelyard.spec import ops

_HEAD_SIZE = 128  # a piece of the product holds whole heads of this size
_WIDE_TOKENS = 128  # from which weights that TMA brings give a lane both channels of a pair


@WideRule
def project_and_rope(ctx: Context, following: Sequence[ops.Op], bucket: int) -> Fusion | None:
    if not (pair := projected_for_rope(ctx, following)):
        return None
    project, rope = pair
    form = staged_operand.form_of(ctx, project, bucket)
    if form is None or rope.cache.plane_sizes != (_HEAD_SIZE, _HEAD_SIZE) or rope.rope.interleaved:
        return None
    tokens = linear_wgmma.choose_tiling(ctx, project, form, bucket).tokens
    if form is not OperandForm.FRAGMENT_ORDER and tokens < _WIDE_TOKENS:
        return None
    return Fusion(2, list(linear_wgmma.lower(ctx, project, form, bucket, rope)))
