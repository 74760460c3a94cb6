"""/v1/models. Anthropic's clients ask at the same path, so each answer has their fields too."""

from datetime import UTC, datetime

from steelyard.server.apis.api import Call
from steelyard.server.apis.writers import Json
from steelyard.server.listing import ListedModel


def listing(call: Call) -> Json:
    cards = [_card(model, call) for model in call.models.named]
    return {"object": "list", "data": cards, "has_more": False, "first_id": cards[0]["id"], "last_id": cards[-1]["id"]}


def named(call: Call) -> Json:
    return _card(call.models.find(call.path["name"]), call)


def _card(model: ListedModel, call: Call) -> Json:
    return {
        "id": model.name,
        "object": "model",
        "created": model.listed_at,
        "owned_by": "steelyard",
        "task": model.description.task,
        "loaded": call.models.is_loaded(model),
        "max_model_len": model.context,
        "type": "model",
        "display_name": model.name,
        "lifecycle": "active",
        "created_at": datetime.fromtimestamp(model.listed_at, UTC).isoformat(),
        "max_input_tokens": model.context,
    }
