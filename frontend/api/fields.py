"""Reading a request's fields. One that would change the result is honoured or refused by name, and never dropped.

Clients send much that only describes the caller, so an unknown field cannot simply be refused. It is refused if it is
listed as a setting of some server, or if it looks like a slip for a field of this route.
"""

import difflib
import re
from collections.abc import Collection
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from tercet.core.protocol.errors import InvalidRequestError
from tercet.frontend.api.field_names import HARMLESS, NEUTRAL, SETTINGS, WRAPPERS
from tercet.frontend.api.field_names import SYNONYMS as SYNONYMS
from tercet.frontend.api.json_text import Json

MAX_FIELDS = 1024
MAX_NAME = 100  # the characters of an unknown field's name that are looked at
SLIP_LIKENESS = 0.82  # one wrong letter in six, or one more or less in four

B = TypeVar("B", bound=Struct)


def _letters(name: str) -> str:
    """The same for snake_case, camelCase and kebab-case."""
    return re.sub("[-_. ]", "", name[:MAX_NAME].lower())


SETTING_LETTERS = set(map(_letters, SETTINGS))


def read(body: Any, kind: type[B], path: str = "") -> B:
    """Check a decoded body. A null is an absent field, and unknown fields are ignored."""
    try:
        return msgspec.convert(present(body), kind, str_keys=True)
    except (msgspec.ValidationError, OverflowError) as error:
        raise InvalidRequestError(f"Bad request: {error}".replace("$.", path)) from None


def honoured(body: Any, *kinds: type[Struct], path: str = "", taken: Collection[str] = ()) -> Json:
    """The body's fields under the names that `kinds` give them. Refuses any other that would change the result.

    `taken` names the route's other fields, which have been read already.
    """
    known = {name: kind for kind in kinds for name in kind.__struct_fields__}
    given = present(body)
    fields = {name: value for name, value in given.items() if name in known}
    for name, value in given.items():
        if name in known or value in ("", [], {}, *NEUTRAL.get(name, ())):
            continue
        if ours := _known_synonym(name, known):
            _check_type(value, known[ours], ours, path + name)
            if fields.setdefault(ours, value) != value:
                raise InvalidRequestError(f"{path}{name} means {ours}, which has another value. Give only one of them.")
        elif name in WRAPPERS and isinstance(value, dict):
            honoured(value, path=f"{path}{name}.")
        elif name in SETTINGS:
            if value or name in NEUTRAL:
                raise unsupported(path + name)
        elif name not in HARMLESS:
            _refuse_slip(name, value, [*taken, *known], path)
    return fields


def present(body: Any) -> Json:
    if not isinstance(body, dict):
        raise InvalidRequestError("The body must be a JSON object.")
    if len(body) > MAX_FIELDS:
        raise InvalidRequestError(f"A body, or a message in it, may have at most {MAX_FIELDS:,} fields.")
    return {name: value for name, value in body.items() if value is not None}


def unsupported(field: str) -> InvalidRequestError:
    return InvalidRequestError(f"{field} is not supported here. Leave it out: /openapi.json lists the fields.")


def _known_synonym(name: str, known: Collection[str]) -> str | None:
    return next((other for other in SYNONYMS.get(name, ()) if other in known), None)


def _check_type(value: Any, kind: type[Struct], ours: str, theirs: str) -> None:
    """So that an error names the field as the caller spelled it."""
    try:
        msgspec.convert(value, next(field.type for field in msgspec.structs.fields(kind) if field.name == ours))
    except (msgspec.ValidationError, OverflowError) as error:
        raise InvalidRequestError(f"Bad {theirs}: {error}") from None


def _refuse_slip(name: str, value: Any, known: list[str], path: str) -> None:
    shown = path + name[:MAX_NAME]
    if meant := _meant(name, known):
        raise InvalidRequestError(f"There is no field {shown!r}. Did you mean {path + meant!r}?")
    if value and _letters(name) in SETTING_LETTERS:
        raise unsupported(shown)


def _meant(name: str, known: list[str]) -> str | None:
    """The known field that `name` misspells, if there is one."""
    letters = _letters(name)
    alike = {}  # a slip leaves one end of a name as it is, and comparing all names would be slow
    for spelling in (spelling for field in known for spelling in SYNONYMS.get(field, [field])):
        if spelling[0] == letters[:1] or spelling.endswith(letters[-3:]):
            alike[_letters(spelling)] = spelling
    close = difflib.get_close_matches(letters, alike, n=1, cutoff=SLIP_LIKENESS)
    swapped = [other for other in alike if other[0] == letters[:1] and sorted(other) == sorted(letters)]
    return next((alike[other] for other in close + swapped), None)
