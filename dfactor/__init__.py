"""Matrix and tensor factorization for Dask, xarray and Zarr, out of core."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dfactor import accessor as accessor  # Registers ``.dfactor`` with xarray.
from dfactor.models import METHODS
from dfactor.version import VERSION

__version__ = VERSION

if TYPE_CHECKING:
    from dfactor.data.opening import open as open
    from dfactor.models.nmf import NMF as NMF
    from dfactor.models.pca import PCA as PCA
    from dfactor.models.saving import load as load

# Each name is imported when first used, so that the command line starts quickly.
_MODULES = {
    "load": "dfactor.models.saving",
    "open": "dfactor.data.opening",
    "plan": "dfactor.models.planning",
    "convert": "dfactor.data.converting",
    "export": "dfactor.data.export",
    "write_back": "dfactor.models.write_back",
    "Preprocess": "dfactor.models.preprocess",
    "select_rank": "dfactor.models.rank",
    "uncouple": "dfactor.data.uncouple",
    "backtest": "dfactor.forecast.backtesting",
    **{method.class_name: method.module for method in METHODS.values()},
}

__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name == "plot":
        return import_module("dfactor.plot")
    if name not in _MODULES:
        raise AttributeError(f"module 'dfactor' has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
