"""``data.dfactor.pca(...)``: a method for each estimator, which fits it and returns a Dataset."""

import inspect
from collections.abc import Callable
from typing import Any

import xarray as xr

from dfactor.models import METHODS


@xr.register_dataarray_accessor("dfactor")
@xr.register_dataset_accessor("dfactor")
class Accessor:
    """Each method takes the estimator's parameters and those of its ``fit``.

    It returns one Dataset, ready for ``to_zarr``: the fitted arrays, and the lazy ``scores``.
    """

    def __init__(self, data: xr.DataArray | xr.Dataset) -> None:
        self._data = data

    def __dir__(self) -> list[str]:
        return sorted(name for name, method in METHODS.items() if method.takes_array)

    def __getattr__(self, name: str) -> Callable[..., xr.Dataset]:
        if name not in dir(self):
            raise AttributeError(f"dfactor has no method {name!r}; it has {', '.join(dir(self))}")
        estimator = METHODS[name].estimator()

        def method(*arguments: Any, **options: Any) -> xr.Dataset:
            names = inspect.signature(estimator).parameters
            model = estimator(*arguments, **{n: options.pop(n) for n in names if n in options})
            result: xr.Dataset = model.fit(self._data, **options).result(
                self._data, options.get("dim")
            )
            return result

        method.__name__, method.__doc__ = name, estimator.__doc__
        return method
