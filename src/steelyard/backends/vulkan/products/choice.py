"""The choice of a row's experts from its router's logits, for the kernels that make it. See choice.slang."""

from steelyard.backends.abi import Float, Struct
from steelyard.backends.gpu.structs import FloatPtr, Vector
from steelyard.backends.layout import Key
from steelyard.backends.vulkan.context import Context
from steelyard.spec.ops import Router

SCORINGS = ("softmax", "sigmoid", "sqrtsoftplus")
CONSTANTS = {f"BY_{scoring.upper()}": number for number, scoring in enumerate(SCORINGS)}

COUNTERS = 4  # lanes for each expert
SHARED_BYTES_OF_AN_EXPERT = 8


class RoutingRule(Struct):
    """The fields of a `Router` that are not macros."""

    logits: FloatPtr
    correction: Vector
    gains: Vector
    scale: Float
    inverse_temperature: Float


def rule(ctx: Context, router: Router, logits: Key) -> RoutingRule:
    return RoutingRule(
        logits=ctx.address(logits),
        correction=ctx.vector(router.correction),
        gains=ctx.vector(router.gains),
        scale=router.scale,
        inverse_temperature=1 / router.temperature,
    )


def defines(router: Router) -> dict[str, str | int]:
    groups, kept_groups = router.groups
    return {
        "EXPERTS": router.linear.outputs.size,
        "EXPERT_GROUPS": groups if kept_groups < groups else 1,
        "KEPT_GROUPS": kept_groups,
        "GROUP_TOP_K": router.group_top_k,
        "TOP_K": router.top_k,
        "COUNTERS": COUNTERS,
        "SCORING": f"BY_{router.scoring.upper()}",
        "RENORMALIZES": int(router.renormalize),
        "RANKS_SCORES": int(bool(router.correction) or groups > 1),
    }
