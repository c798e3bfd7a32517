"""Components that are outer products, which make NMF of an unfolded tensor its CP model.

W'X is then the tensor contracted with its long factor, rank x one slice. That and W'W are all
that the other factors need, so the driver updates them all without another pass.
"""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from dfactor.ops import nnls
from dfactor.ops.arrays import Array, divide

_CYCLES = 2
_SWEEPS = 10


def flattened(vectors: Sequence[Array]) -> Array:
    """Each row's outer product over the k x size arrays, in C order: the Khatri-Rao product."""
    return reduce(lambda a, b: (a[:, :, None] * b[:, None, :]).reshape(len(a), -1), vectors)


def margins(h: Array, sizes: Sequence[int]) -> list[Array]:
    """Vectors of unit length, along which the rows of `h` lie if they are outer products."""
    slices, axes = h.reshape(len(h), *sizes), range(1, len(sizes) + 1)
    return [_unit(slices.sum(axis=tuple(a for a in axes if a != axis))) for axis in axes]


def nearest(h: Array, sizes: Sequence[int]) -> Array:
    """Outer products close to the rows of `h`; without `sizes`, `h` itself."""
    if not sizes:
        return h
    unit = flattened(margins(h, sizes))
    return np.asarray(unit * np.einsum("ij,ij->i", unit, h)[:, None])


def improved(gram: Array, cross: Array, h: Array, sizes: Sequence[int]) -> Array:
    """Lower tr(H' gram H) / 2 - <cross, H> from `h`, by HALS on each mode in turn."""
    vectors, k = margins(h, sizes), len(h)
    for _ in range(_CYCLES):
        for mode, size in enumerate(sizes):
            contracted = cross
            if later := vectors[mode + 1 :]:
                after = flattened(later)
                contracted = contracted.reshape(k, -1, after.shape[1]) @ after[:, :, None]
            if earlier := vectors[:mode]:
                contracted = flattened(earlier)[:, None, :] @ contracted.reshape(k, -1, size)
            mode_gram = gram * np.prod([v @ v.T for v in earlier + later], axis=0)
            rhs = contracted.reshape(k, size).T
            vectors[mode] = nnls.sweep(mode_gram, rhs, vectors[mode].T, _SWEEPS).T
    return flattened(vectors)


def _unit(rows: Array) -> Array:
    return divide(rows, np.linalg.norm(rows, axis=1, keepdims=True))
