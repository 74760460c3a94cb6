"""The families that see. Each file describes a tower, and how an image is framed for it."""

from collections.abc import Callable

from steelyard.models.config import Config
from steelyard.models.vision import gemma3, gemma4, mistral3, qwen3, smolvlm
from steelyard.models.vision.common import Sight
from steelyard.spec.weights import Axis

# By model type. Each takes the whole config, the image processor's, the text model's hidden axis, and the most tokens
# that an image may become where the family leaves that open.
SIGHTS: dict[str, Callable[[Config, Config, Axis, int], Sight]] = {
    "gemma3": gemma3.describe,
    "gemma4": gemma4.describe,
    "gemma4_unified": gemma4.describe_unified,
    "idefics3": smolvlm.describe,
    "smolvlm": smolvlm.describe,
    "mistral3": mistral3.describe,
    "qwen3_vl": qwen3.describe_qwen3_vl,
    "qwen3_vl_moe": qwen3.describe_qwen3_vl,
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen4", "qwen4_moe", "qwen4_exp"), qwen3.describe_qwen3_5),
}
MMPROJS = {
    each.projector_type: each
    for each in (gemma3.MMPROJ, gemma4.MMPROJ, gemma4.UNIFIED_MMPROJ, mistral3.MMPROJ, qwen3.MMPROJ, smolvlm.MMPROJ)
}
