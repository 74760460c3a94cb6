"""The major families outside the zoo, with their tiny models."""

from models import attention_cases, deepseek_cases, hybrid_cases

FAMILIES = (
    "gpt_oss",
    "gemma4_text",
    "gemma4_unified_text",
    "glm4_moe",
    "minimax_m2",
    "nemotron_h",
    "deepseek_v2",
    "deepseek_v3",
    "deepseek_v32",
    "deepseek_v4",
    "kimi_k25",
)
MODULES = {
    case: module
    for module in (attention_cases, hybrid_cases, deepseek_cases)
    for case, (family, _) in module.CASES.items()
    if family in FAMILIES
}


def saved(case, folder, **options):
    model = MODULES[case].tiny_model(case)
    model.save_pretrained(folder, **options)
    return model
