"""Matrix and tensor factorization for Dask, xarray and Zarr, out of core."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dfactor import accessor as accessor  # Registers ``.dfactor`` with xarray.
from dfactor.models import METHODS
from dfactor.version import VERSION

__version__ = VERSION

if TYPE_CHECKING:
    from dfactor import plot as plot
    from dfactor.forecast.backtesting import backtest as backtest
    from dfactor.forecast.forecaster import FlowForecaster as FlowForecaster
    from dfactor.io.converting import convert as convert
    from dfactor.io.export import export as export
    from dfactor.io.opening import open as open
    from dfactor.models.consensus import ConsensusNMF as ConsensusNMF
    from dfactor.models.discriminant import LinearDiscriminantAnalysis as LinearDiscriminantAnalysis
    from dfactor.models.discriminant import (
        QuadraticDiscriminantAnalysis as QuadraticDiscriminantAnalysis,
    )
    from dfactor.models.ica import ICA as ICA
    from dfactor.models.joint import JointNMF as JointNMF
    from dfactor.models.kernel_pca import KernelPCA as KernelPCA
    from dfactor.models.nmf import NMF as NMF
    from dfactor.models.non_negative_pca import NonNegativePCA as NonNegativePCA
    from dfactor.models.ntf import NTF as NTF
    from dfactor.models.pca import PCA as PCA
    from dfactor.models.planning import plan as plan
    from dfactor.models.preprocess import Preprocess as Preprocess
    from dfactor.models.rank import select_rank as select_rank
    from dfactor.models.regression import NMFRegressor as NMFRegressor
    from dfactor.models.saving import load as load
    from dfactor.models.uncoupled import UncoupledNMF as UncoupledNMF
    from dfactor.models.uncoupled import UncoupledNTF as UncoupledNTF
    from dfactor.models.write_back import write_back as write_back
    from dfactor.records.uncouple import uncouple as uncouple

# Each name is imported when first used, so that the command line starts quickly.
_MODULES = {
    "load": "dfactor.models.saving",
    "open": "dfactor.io.opening",
    "plan": "dfactor.models.planning",
    "convert": "dfactor.io.converting",
    "export": "dfactor.io.export",
    "write_back": "dfactor.models.write_back",
    "Preprocess": "dfactor.models.preprocess",
    "select_rank": "dfactor.models.rank",
    "uncouple": "dfactor.records.uncouple",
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
