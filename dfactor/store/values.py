"""Nested sums and states as bytes, and back, without pickle."""

import dataclasses
import io
import json
import sys
from typing import Any

import numpy as np
import scipy.sparse as sp

_COLLECTIONS = {"tuple": tuple, "list": list, "set": set, "frozenset": frozenset, "dict": dict}


def to_bytes(value: Any) -> bytes:
    """An ``.npz`` file of the arrays in `value`, and of a JSON tree that says where each goes."""
    arrays: dict[str, Any] = {}

    def encode(item: Any) -> Any:
        kind = type(item)
        if isinstance(item, np.ndarray) and item.dtype.hasobject:
            return ["objects", item.shape, encode(item.ravel().tolist())]
        if isinstance(item, np.ndarray | np.generic):
            arrays[name := str(len(arrays))] = item
            return ["array" if isinstance(item, np.ndarray) else "scalar", name]
        if item is None or isinstance(item, bool | int | float | str):
            return item
        if sp.issparse(item):
            item = sp.csr_array(item)
            return ["csr", item.shape, encode((item.data, item.indices, item.indptr))]
        if kind in _COLLECTIONS.values():
            members = item.items() if isinstance(item, dict) else item
            return [kind.__name__, [encode(member) for member in members]]
        if dataclasses.is_dataclass(item):
            fields = {f.name: encode(getattr(item, f.name)) for f in dataclasses.fields(item)}
            return ["record", kind.__module__, kind.__name__, fields]
        raise ValueError(f"A checkpoint cannot hold a {kind.__name__}")

    tree, file = json.dumps(encode(value)), io.BytesIO()
    np.savez(file, tree=np.frombuffer(tree.encode(), np.uint8), **arrays)
    return file.getvalue()


def from_bytes(stored: bytes) -> Any:
    with np.load(io.BytesIO(stored), allow_pickle=False) as arrays:

        def decode(node: Any) -> Any:
            match node:
                case ["array", name]:
                    return arrays[name]
                case ["scalar", name]:
                    return arrays[name][()]
                case ["objects", shape, items]:
                    return np.fromiter(decode(items), object).reshape(shape)
                case ["csr", shape, parts]:
                    return sp.csr_array(decode(parts), tuple(shape))
                case ["record", module, name, fields]:
                    return _record(
                        module, name, {key: decode(value) for key, value in fields.items()}
                    )
                case [kind, members]:
                    return _COLLECTIONS[kind](map(decode, members))
            return node

        return decode(json.loads(arrays["tree"].tobytes()))


def _record(module: str, name: str, fields: dict[str, Any]) -> Any:
    """Only dfactor's own dataclasses that are already imported, and without calling them."""
    kind: Any = getattr(sys.modules.get(module), name, None)
    if not (dataclasses.is_dataclass(kind) and kind.__module__.startswith("dfactor.")):
        raise ValueError(f"{module}.{name} is not one of dfactor's records")
    record: Any = object.__new__(kind)  # type: ignore[arg-type]
    for field in dataclasses.fields(kind):
        object.__setattr__(record, field.name, fields[field.name])
    return record
