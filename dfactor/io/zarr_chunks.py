"""The usual chunks of a local Zarr array, decoded by numcodecs straight into the result.

Zarr itself pages in two more buffers for each chunk, on threads of its own, which makes a pass
half as long again. It still reads all that is unusual, absent or damaged.
"""

from collections.abc import Iterator
from itertools import product
from typing import Any

import numcodecs
import numpy as np
import zarr
from zarr.codecs import BloscCodec, BytesCodec, ZstdCodec

from dfactor.ops.arrays import Array

_CODECS = dict.fromkeys((ZstdCodec, numcodecs.Zstd), numcodecs.Zstd)
_CODECS |= dict.fromkeys((BloscCodec, numcodecs.Blosc), numcodecs.Blosc)
# numcodecs does not say how much it wrote. A chunk that is too short leaves this as its last byte,
# in which few numbers end.
_MARK = 0x9E


def is_usual(array: zarr.Array[Any]) -> bool:
    """Numbers in C order and this machine's byte order, under Zstandard or Blosc alone."""
    if array.metadata.zarr_format == 2:
        plain = array.order == "C"
    else:
        plain = array.serializer in (BytesCodec(endian=None), BytesCodec()) and not array.shards
    return bool(
        plain
        and array.dtype.kind in "iuf"
        and array.dtype.isnative
        and not array.filters
        and [type(codec) in _CODECS for codec in array.compressors] == [True]
    )


def read_usual(array: zarr.Array[Any], folder: str, key: tuple[slice, ...]) -> Array | None:
    """None if Zarr has to look at one of the chunks."""
    codec = _CODECS[type(array.compressors[0])]()
    spans = [range(*part.indices(size)) for part, size in zip(key, array.shape, strict=True)]
    out, sizes = np.empty([len(span) for span in spans], array.dtype), array.chunks
    for overlaps in product(*map(_overlaps, spans, sizes)):
        position, inside, where = zip(*overlaps, strict=True)
        direct = (target := out[where]).shape == sizes and target.flags.c_contiguous
        chunk = target if direct else np.empty(sizes, out.dtype)
        content = chunk.reshape(-1).view(np.uint8)
        content[-1] = _MARK
        try:
            path = f"{folder}/{array.metadata.encode_chunk_key(position)}"
            codec.decode(np.fromfile(path, np.uint8), chunk)
        except (OSError, RuntimeError, ValueError):
            return None
        if content[-1] == _MARK:
            return None
        if not direct:
            target[...] = chunk[inside]
    return out


def _overlaps(span: range, size: int) -> Iterator[tuple[int, slice, slice]]:
    """Along one axis: each chunk's number, the part of it that is wanted, and where that goes."""
    for number in range(span.start // size, -(-span.stop // size)):
        first = number * size
        start, stop = max(span.start, first), min(span.stop, first + size)
        yield (
            number,
            slice(start - first, stop - first),
            slice(start - span.start, stop - span.start),
        )
