"""What the callers with one API key share with each other, and with nobody else."""

import dataclasses
import hmac

from msgspec.structs import replace

from tercet.frontend.api.openai.store import ResponseStore
from tercet.frontend.inputs.prompts import PreparedRequest


class KeyScope:
    """A server without keys has one scope, whose key is None."""

    def __init__(self, key: str | None, responses: ResponseStore) -> None:
        self._key = None if key is None else key.encode()
        self.responses = responses

    def has_key(self, given: str) -> bool:
        """`given` is from a header, whose bytes were read as Latin-1."""
        return self._key is not None and hmac.compare_digest(given.encode("latin-1"), self._key)

    def cache_salt(self, own_salt: str) -> str:
        """A cache hit would confirm a guess at another's prompt. No choice of `own_salt` gives another key's salt."""
        if self._key is None:
            return own_salt
        return hmac.new(self._key, own_salt.encode(), "sha256").hexdigest()

    def salted(self, prepared: PreparedRequest) -> PreparedRequest:
        if self._key is None:
            return prepared
        request = replace(prepared.request, cache_salt=self.cache_salt(prepared.request.cache_salt))
        return dataclasses.replace(prepared, request=request)
