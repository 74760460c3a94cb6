"""What the gated delta rule's recurrent kernel and its chunked ones share."""

from steelyard.backends.abi import I32, Struct
from steelyard.backends.cuda.common import recurrence
from steelyard.backends.cuda.common.recurrence import Decay
from steelyard.backends.cuda.common.structs import ConstFloatPtr, FloatPtr

DELTA_THREADS = 128

CONSTANTS = recurrence.CONSTANTS | {"DELTA_THREADS": DELTA_THREADS}


class Delta(Struct):
    q: ConstFloatPtr
    k: ConstFloatPtr
    v: ConstFloatPtr
    beta: ConstFloatPtr
    dt: ConstFloatPtr
    out: FloatPtr
    state: FloatPtr  # a slot is [head][value's channel][key's channel]
    decay: Decay
    heads: I32
    key_heads: I32
    value_size: I32
    tiled: I32
