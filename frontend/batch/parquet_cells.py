"""Parquet's cells as Python's values. pyarrow's own would widen a float32, and depend on pandas for nanoseconds."""

import contextlib
import datetime
from typing import Any, NamedTuple

import numpy as np
import pyarrow
from pyarrow import types

PERIOD = "pandas.period"  # stored as a bare count of periods since 1970


class UnreadableCell(NamedTuple):
    """Stands for a cell that Python cannot hold."""

    reason: str


def cells_of(column: Any, field: Any) -> list[Any]:
    kind = field.type
    extension = (
        getattr(kind, "extension_name", None) or (field.metadata or {}).get(b"ARROW:extension:name", b"").decode()
    )
    if extension == PERIOD:
        return [UnreadableCell("it is a period of pandas. Save it as text")] * len(column)
    if types.is_string(kind) or types.is_large_string(kind) or types.is_integer(kind):
        with contextlib.suppress(UnicodeError):
            return list(column.to_pylist())
    return [_cell(scalar) for scalar in column]


def _cell(scalar: Any) -> Any:
    try:
        return _value(scalar)
    except (ValueError, OverflowError, KeyError, pyarrow.ArrowException) as error:  # such as the year 10,000
        return UnreadableCell(str(error).rstrip("."))


def _value(scalar: Any) -> Any:
    kind = scalar.type
    if not scalar.is_valid:
        return None
    if types.is_dictionary(kind):
        return _value(scalar.value)
    if isinstance(kind, pyarrow.BaseExtensionType) and types.is_nested(kind.storage_type):
        return _value(scalar.value)
    if types.is_struct(kind):
        return {field.name: _value(scalar[place]) for place, field in enumerate(kind)}
    if types.is_map(kind):
        pairs = [[_value(entry[0]), _value(entry[1])] for entry in scalar.values]
        by_name = {key: value for key, value in pairs if isinstance(key, str)}
        return by_name if len(by_name) == len(pairs) else pairs
    if types.is_nested(kind):
        return [_value(item) for item in scalar.values]
    if types.is_float32(kind):
        return float(str(np.float32(scalar.as_py())))  # the fewest digits that give this float32
    if types.is_float16(kind):
        return float(str(np.float16(scalar.as_py())))
    if getattr(kind, "unit", None) == "ns":
        return _time(scalar)
    return scalar.as_py()


def _time(scalar: Any) -> Any:
    """Python's times end at microseconds, so a finer one becomes text."""
    if types.is_timestamp(scalar.type):
        coarse = pyarrow.timestamp("us", scalar.type.tz)
    elif types.is_time(scalar.type):
        coarse = pyarrow.time64("us")
    else:
        coarse = pyarrow.duration("us")
    microseconds, nanoseconds = divmod(scalar.value, 1000)
    time = pyarrow.scalar(microseconds, coarse).as_py()
    if not nanoseconds:
        return time
    if isinstance(time, datetime.timedelta):
        return f"{str(time).partition('.')[0]}.{time.microseconds:06}{nanoseconds:03}"
    whole, _, rest = time.isoformat(timespec="microseconds").replace("T", " ").partition(".")
    return f"{whole}.{rest[:6]}{nanoseconds:03}{rest[6:]}"  # the zone's offset comes last
