"""The ops of a program: coarse, already fused, and free of any architecture.

Each is documented by its equation, and `backends/reference/ops` is its executable definition.
"""

from steelyard.spec.ops.adapters import *
from steelyard.spec.ops.attention import *
from steelyard.spec.ops.attention_residuals import *
from steelyard.spec.ops.base import *
from steelyard.spec.ops.block_indexer import *
from steelyard.spec.ops.collective import *
from steelyard.spec.ops.compressed_attention import *
from steelyard.spec.ops.drafts import *
from steelyard.spec.ops.elementwise import *
from steelyard.spec.ops.encoder import *
from steelyard.spec.ops.gated_streams import *
from steelyard.spec.ops.hidden_states import *
from steelyard.spec.ops.hyper_connections import *
from steelyard.spec.ops.images import *
from steelyard.spec.ops.linear import *
from steelyard.spec.ops.mla import *
from steelyard.spec.ops.moe import *
from steelyard.spec.ops.norm import *
from steelyard.spec.ops.offload import *
from steelyard.spec.ops.relative_attention import *
from steelyard.spec.ops.skip_convolution import *
from steelyard.spec.ops.sparse_attention import *
from steelyard.spec.ops.ssm import *
from steelyard.spec.ops.tokens import *
