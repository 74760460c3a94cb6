"""The items that a request means: those of the responses that it continues, and its own with references resolved."""

from collections.abc import Iterable

from steelyard.server import bounded_json, limits
from steelyard.server.apis.fields import ignore
from steelyard.server.apis.responses.items import Item, ReasoningItem, Reference, validate_item
from steelyard.server.apis.responses.store import Store, StoredItem
from steelyard.server.apis.responses.typed import Typed
from steelyard.server.errors import ApiError
from steelyard.server.quota import Ticket


class History:
    """A reader of the store for one request. What it reads has a body's limits, and is paid for as a body is."""

    def __init__(self, store: Store, ticket: Ticket) -> None:
        self._store = store
        self._ticket = ticket
        self._census = bounded_json.Census("the stored conversation")
        self._nbytes = 0

    def up_to(self, response_id: str | None) -> list[Item]:
        """The inputs and outputs of a response and of all before it."""
        chain = self._store.chain(response_id) if response_id else []
        if chain is None:
            message = f"Previous response with id {response_id!r:.80} not found."
            raise ApiError(400, message, "previous_response_id", "previous_response_not_found")
        return [self._load(item) for response in chain for item in (*response.inputs, *response.outputs)]

    def resolve(self, given: Iterable[Typed]) -> list[Item]:
        items = []
        for item in given:
            if isinstance(item, Reference):
                items.append(self._referred(item.id))
            elif isinstance(item, ReasoningItem) and not item.text:  # LangChain keeps only the id of a streamed one
                stored = self._store.output_item(item.id)
                items.append(self._load(stored) if stored else item)
            elif isinstance(item, Item):
                items.append(item)
            else:
                ignore("item", item.type)
        return items

    def _referred(self, item_id: str) -> Item:
        stored = self._store.output_item(item_id)
        if stored is None:
            message = f"Item with id {item_id!r:.80} not found. Items are not persisted when `store` is set to false."
            raise ApiError(404, message, "input")
        return self._load(stored)

    def _load(self, stored: StoredItem) -> Item:
        self._nbytes += len(stored.json)
        _check_size(self._nbytes, self._ticket.body_bytes, "the stored conversation")
        text = stored.json.decode()
        paid = self._census.memory
        self._census.add(text)
        text_bytes = self._nbytes - self._census.base64_bytes
        _check_size(text_bytes, limits.BODY_BYTES, "the stored conversation without its images")
        self._ticket.take_memory(self._census.memory - paid)
        item = validate_item(bounded_json.loads(text))
        assert isinstance(item, Item)
        return item


def _check_size(nbytes: int, limit: int, what: str) -> None:
    if nbytes > limit:
        raise ApiError(400, f"{what} is larger than the limit of {limit:,} bytes")
