"""Reading a request's fields. One that would change the result is honoured or refused by name.

Clients send much that only describes the caller, so an unknown field cannot simply be refused. It
is refused if `field_names.py` lists it as a setting, or if it looks like a slip for a known field.
"""

import difflib
import functools
import re
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

from tercet.core.protocol.errors import InvalidRequestError
from tercet.core.wording import describe
from tercet.frontend.api.field_names import HARMLESS, NEUTRAL, SETTINGS, SYNONYMS, WRAPPERS
from tercet.frontend.api.json_text import Json

MAX_FIELDS = 1024
MAX_NAME = 100  # the characters of an unknown field's name that are looked at
SLIP_LIKENESS = 0.82  # one wrong letter in six, or one more or less in four
NAME_OF_AN_ID = re.compile(r".+([-_]id|Id|ID)s?")

B = TypeVar("B", bound=Struct)
Kinds = tuple[type[Struct], ...]
Label = Annotated[str, Meta(min_length=1, max_length=256)]


def _letters(name: str) -> str:
    """The same for snake_case, camelCase and kebab-case."""
    return re.sub("[-_. ]", "", name.lower())


SETTING_LETTERS = set(map(_letters, SETTINGS))


def read_body(body: Any, kind: type[B], path: str = "") -> B:
    """A body whose fields all belong to one struct."""
    return convert(honoured(body, kind, path=path), kind, path)


def read(body: Any, kind: type[B], path: str = "") -> B:
    """Check a decoded object. A null is an absent field, and unknown fields are passed over."""
    return convert(present(body), kind, path)


def convert(fields: Json, kind: type[B], path: str = "") -> B:
    """As `read`, for fields without nulls, such as those from `honoured`."""
    try:
        return msgspec.convert(fields, kind, str_keys=True)
    except (msgspec.ValidationError, OverflowError) as error:
        raise InvalidRequestError(f"Bad request: {describe(error, path)}") from None


def honoured(body: Any, *kinds: type[Struct], path: str = "") -> Json:
    """The fields under the names that `kinds` give them. Refuses any other that changes a result."""
    known = _owners(kinds)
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
            _refuse_slip(name[:MAX_NAME], value, kinds, path)
    return fields


def present(body: Any) -> Json:
    """An object without its nulls."""
    if not isinstance(body, dict):
        raise InvalidRequestError("The body must be a JSON object.")
    if len(body) > MAX_FIELDS:
        raise InvalidRequestError(f"A body, or a message in it, may have at most {MAX_FIELDS:,} fields.")
    return {name: value for name, value in body.items() if value is not None}


def unsupported(field: str) -> InvalidRequestError:
    return InvalidRequestError(f"{field} is not supported here. Leave it out: /openapi.json lists the fields.")


@functools.cache
def _owners(kinds: Kinds) -> dict[str, type[Struct]]:
    """The struct that has each field."""
    return {name: kind for kind in kinds for name in kind.__struct_fields__}


def _known_synonym(name: str, known: dict[str, type[Struct]]) -> str | None:
    for other in SYNONYMS.get(name, ()):
        if other in known:
            return other
    return None


@functools.cache
def _field_types(kind: type[Struct]) -> dict[str, Any]:
    return {field.name: field.type for field in msgspec.structs.fields(kind)}


def _check_type(value: Any, kind: type[Struct], ours: str, theirs: str) -> None:
    """So that an error names the field as the caller spelled it."""
    try:
        msgspec.convert(value, _field_types(kind)[ours])
    except (msgspec.ValidationError, OverflowError) as error:
        raise InvalidRequestError(f"Bad {theirs}: {error}") from None


def _refuse_slip(name: str, value: Any, kinds: Kinds, path: str) -> None:
    if meant := _meant(name, kinds):
        raise InvalidRequestError(f"There is no field {path + name!r}. Did you mean {path + meant!r}?")
    if value and _letters(name) in SETTING_LETTERS:
        raise unsupported(path + name)


@functools.lru_cache(1024)  # a client sends the same unknown fields every time
def _meant(name: str, kinds: Kinds) -> str | None:
    """The known field that `name` misspells, if there is one."""
    letters = _letters(name)
    is_id = NAME_OF_AN_ID.fullmatch(name)
    alike = {}
    for field in _owners(kinds):
        if is_id and not NAME_OF_AN_ID.fullmatch(field):  # a caller's message_id is no slip for messages
            continue
        for spelling in SYNONYMS.get(field, [field]):
            # A slip leaves one end of a name as it is, and comparing all names would be slow.
            if spelling[0] == letters[:1] or spelling.endswith(letters[-3:]):
                alike[_letters(spelling)] = spelling
    if close := difflib.get_close_matches(letters, alike, n=1, cutoff=SLIP_LIKENESS):
        return alike[close[0]]
    for other, spelling in alike.items():
        if other[0] == letters[:1] and sorted(other) == sorted(letters):  # letters changed places
            return spelling
    return None
