"""A model, as ollama's `tags`, `ps` and `show` describe one."""

from datetime import UTC, datetime

from steelyard.server.apis.ollama.writers import timestamp
from steelyard.server.apis.writers import Json
from steelyard.server.listing import Description, ListedModel

_NEVER = "2300-01-01T00:00:00Z"
_COUNTS = (("T", 1e12), ("B", 1e9), ("M", 1e6), ("K", 1e3))


def listed(model: ListedModel) -> Json:
    about = model.description
    modified = {"modified_at": _modified_at(about), "capabilities": _capabilities(about)}
    return _card(model) | {"size": model.plan["stored_bytes"] or 0} | modified


def running(model: ListedModel) -> Json:
    size = sum(rank["total"] for rank in model.plan["ranks"])
    memory = {"size": size + model.host_bytes, "size_vram": 0 if model.source.device.kernels.on_host else size}
    return _card(model) | memory | {"expires_at": _NEVER, "context_length": model.context}


def shown(model: ListedModel) -> Json:
    """Editors size their prompts by the context that is given here, so it is the server's and not the checkpoint's."""
    about = model.description
    capabilities = _capabilities(about)
    return {
        "modelfile": f"FROM {tagged(model.name)}\nPARAMETER num_ctx {model.context}\n",
        "parameters": f"num_ctx {model.context}",
        "template": _template(capabilities) if about.task == "generate" else "",
        "details": _details(about),
        "model_info": {
            "general.architecture": about.family,
            "general.basename": model.name,
            "general.parameter_count": about.parameters,
            f"{about.family}.block_count": about.layers,
            f"{about.family}.context_length": model.context,
            f"{about.family}.embedding_length": about.width,
            f"{about.family}.vocab_size": about.vocabulary,
        },
        "capabilities": capabilities,
        "modified_at": _modified_at(about),
    }


def tagged(name: str) -> str:
    """A name with a tag, which is how clients expect to find one listed."""
    return name if ":" in name else f"{name}:latest"


def _card(model: ListedModel) -> Json:
    name = tagged(model.name)
    return {"name": name, "model": name, "digest": model.description.digest, "details": _details(model.description)}


def _details(about: Description) -> Json:
    return {
        "parent_model": "",
        "format": "gguf" if about.is_gguf else "safetensors",
        "family": about.family,
        "families": [about.family],
        "parameter_size": _show_count(about.parameters),
        "quantization_level": about.format,
    }


def _capabilities(about: Description) -> list[str]:
    if about.task != "generate":
        return ["embedding"] if about.task == "embed" else []
    able = about.capabilities
    named = {"completion": True, "tools": able.tools, "thinking": able.thinking, "insert": able.fill_in_the_middle}
    named["vision"] = able.vision
    return [name for name, has in named.items() if has]


def _template(capabilities: list[str]) -> str:
    """A Go comment. Some editors learn what a model can do by searching its template: Continue, for `.Suffix`."""
    variables = {"completion": ".Messages", "tools": ".Tools", "thinking": ".Think", "insert": ".Suffix"}
    return "{{/* The server renders " + " ".join(filter(None, map(variables.get, capabilities))) + " itself. */}}"


def _show_count(count: int) -> str:
    return next((f"{count / size:.1f}{unit}" for unit, size in _COUNTS if count >= size), str(count))


def _modified_at(about: Description) -> str:
    return timestamp(datetime.fromtimestamp(about.modified_at, UTC))
