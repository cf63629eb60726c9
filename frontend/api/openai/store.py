"""Recent responses, in memory, so that a request can name them instead of repeating them."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Iterable

import msgspec
from msgspec import Struct

from tercet.frontend.api.json_text import Json
from tercet.frontend.api.responder import Refusal

ENTRY_BYTES = 256  # what an entry takes besides its contents
ADVICE = "Send the whole conversation in input, with store set to false."

Key = tuple[str, str]  # an entry's kind, and its id


class StoredResponse(Struct):
    conversation: list[Key]  # its input items, with those of the responses before it, and then its output items
    reply: msgspec.Raw


class ResponseStore:
    """Each item is an entry of its own, so the turns of a conversation share their history.

    The entries that were used least recently leave first. Any number of threads may use it.
    """

    def __init__(self, max_bytes: int, max_request_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.max_request_bytes = max_request_bytes  # of what one request may name
        self._entries: OrderedDict[Key, bytes] = OrderedDict()
        self._size = 0
        self._lock = threading.Lock()

    def add_input(self, items: Iterable[Json]) -> list[Key]:
        """Clients choose the ids of these, so each is kept under a digest of its contents."""
        keys = []
        for data in map(msgspec.json.encode, items):
            keys.append(("input", hashlib.sha256(data).hexdigest()[:32]))
            self._put(keys[-1], data)
        return keys

    def add_output(self, item: Json) -> None:
        self._put(("output", item["id"]), msgspec.json.encode(item))

    def add_response(self, reply: Json, input_keys: list[Key]) -> None:
        conversation = input_keys + [("output", item["id"]) for item in reply["output"]]
        stored = StoredResponse(conversation, msgspec.Raw(msgspec.json.encode(reply)))
        self._put(("response", reply["id"]), msgspec.json.encode(stored))

    def output(self, item_id: str) -> bytes:
        """The item, as JSON."""
        if (data := self._get(("output", item_id))) is None:
            raise Refusal(404, f"Item with id {item_id[:300]!r} not found. {self._reasons()}", param="input")
        return data

    def conversation(self, response_id: str) -> list[bytes]:
        """The items up to the end of this response, as JSON."""
        if stored := self._response(response_id):
            items = [data for key in stored.conversation if (data := self._get(key)) is not None]
            if len(items) == len(stored.conversation):
                return items
        message = f"Previous response with id {response_id[:300]!r} not found. {self._reasons()}"
        raise Refusal(400, message, code="previous_response_not_found", param="previous_response_id")

    def reply(self, response_id: str) -> msgspec.Raw:
        return self._found(response_id).reply

    def delete(self, response_id: str) -> Json:
        """Its input may be another response's too, so that only leaves in its turn. Nothing else can name it."""
        reply = msgspec.json.decode(self._found(response_id).reply)
        with self._lock:
            for key in [("response", response_id), *(("output", item["id"]) for item in reply["output"])]:
                self._remove(key)
        return {"id": response_id, "object": "response", "deleted": True}

    def _found(self, response_id: str) -> StoredResponse:
        if (stored := self._response(response_id)) is None:
            raise Refusal(404, f"Response with id {response_id[:300]!r} not found. {self._reasons()}")
        return stored

    def _response(self, response_id: str) -> StoredResponse | None:
        data = self._get(("response", response_id))
        return None if data is None else msgspec.json.decode(data, type=StoredResponse)

    def _reasons(self) -> str:
        if not self.max_bytes:
            return f"No responses are stored here. {ADVICE}"
        return (
            "It has expired, or was never stored for this API key: the server keeps only the latest "
            f"{self.max_bytes:,} bytes (--max-stored-response-bytes), and none after a restart. {ADVICE}"
        )

    def _get(self, key: Key) -> bytes | None:
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
            return self._entries.get(key)

    def _put(self, key: Key, data: bytes) -> None:
        if len(data) + ENTRY_BYTES > self.max_bytes:  # it would push out everything, and then itself
            return
        with self._lock:
            self._remove(key)
            self._entries[key] = data
            self._size += len(data) + ENTRY_BYTES
            while self._size > self.max_bytes:
                self._remove(next(iter(self._entries)))

    def _remove(self, key: Key) -> None:
        if (data := self._entries.pop(key, None)) is not None:
            self._size -= len(data) + ENTRY_BYTES


NO_STORE = ResponseStore(0, 0)
