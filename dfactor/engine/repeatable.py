"""Which tasks may be run a second time.

A recipe is followed again only if all that it calls is known to be quick and repeatable. A task's
name says nothing of that, since Dask takes it from the user's function.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from dask.task_spec import DataNode, Task

_PACKAGES = {"_operator", "dfactor", "numpy", "scipy", "xarray"}
_DASK = {
    *("dask._task_spec", "dask.utils", "dask.array._shuffle", "dask.array.chunk"),
    *("dask.array.core", "dask.array.rechunk", "dask.array.slicing", "dask.array.numpy_compat"),
}
_RANDOM = ("numpy.random", "scipy.stats")


def is_repeatable(task: Any) -> bool:
    return all(map(_is_known, _functions(task)))


def _functions(value: Any) -> Iterator[Any]:
    """Whatever can be called in a task, among its arguments and in its closures too."""
    inside: Any = ()
    if isinstance(value, Task):
        yield from _functions(value.func)
        inside = value.args, value.kwargs
    elif isinstance(value, DataNode):
        inside = [value.value]
    elif isinstance(value, partial):
        inside = value.func, value.args, value.keywords
    elif isinstance(value, dict):
        inside = value.values()
    elif isinstance(value, list | tuple):
        inside = value
    elif callable(value) and not hasattr(value, "dependencies"):  # Not a mere reference to a key.
        yield value
        cells = (cell.cell_contents for cell in getattr(value, "__closure__", None) or ())
        inside = [cell for cell in cells if cell is not value]
    for member in inside:
        yield from _functions(member)


def _is_known(function: Any) -> bool:
    if isinstance(function, np.ufunc):  # np.frompyfunc makes one of any function.
        return "(vectorized)" not in function.__name__
    module = getattr(function, "__module__", None) or ""
    if isinstance(function, np.vectorize) or module.startswith(_RANDOM):
        return False
    return function in (list, tuple) or module in _DASK or module.partition(".")[0] in _PACKAGES
