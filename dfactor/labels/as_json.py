"""Labels as JSON and back, each keeping its type. Only the types listed here are ever built."""

import datetime
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd

# A subclass comes before its base. Each has the JSON for its parts, and what puts them together.
_TYPES: dict[str, tuple[type, Callable[[Any], Any], Callable[..., Any]]] = {
    "tuple": (tuple, list, lambda *parts: parts),
    "bytes": (bytes, lambda raw: [raw.hex()], bytes.fromhex),
    "decimal": (Decimal, lambda label: [str(label)], Decimal),
    "timestamp": (pd.Timestamp, lambda time: [time.isoformat()], pd.Timestamp),
    "datetime": (
        datetime.datetime,
        lambda time: [time.isoformat()],
        datetime.datetime.fromisoformat,
    ),
    "date": (datetime.date, lambda time: [time.isoformat()], datetime.date.fromisoformat),
    "time": (datetime.time, lambda time: [time.isoformat()], datetime.time.fromisoformat),
    "timedelta": (datetime.timedelta, lambda span: [pd.Timedelta(span).value], pd.Timedelta),
    "period": (pd.Period, lambda period: [str(period.start_time), period.freqstr], pd.Period),
    "interval": (
        pd.Interval,
        lambda interval: [interval.left, interval.right, interval.closed],
        pd.Interval,
    ),
    "float": (float, lambda label: [repr(label)], float),
}


def to_json(label: Any) -> Any:
    """A label of another type is left as it is: it works, but `require_json` refuses it."""
    label = label.item() if isinstance(label, np.generic) else label
    for name, (kind, split, _) in _TYPES.items():
        if isinstance(label, kind):
            return [name, *map(to_json, split(label))]
    return label


def from_json(value: Any) -> Any:
    if not isinstance(value, list):
        return value
    return _TYPES[value[0]][2](*map(from_json, value[1:]))


def require_json(value: Any) -> None:
    if isinstance(value, list):
        for part in value:
            require_json(part)
    elif not isinstance(value, str | int | None):
        raise ValueError(
            f"The class label {value!r} cannot be saved: loading a {type(value).__name__} would "
            "run code. Fit with its name or its value"
        )
