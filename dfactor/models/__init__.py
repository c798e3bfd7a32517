"""Thin estimators: parameters in, labelled results out."""

from dataclasses import dataclass
from importlib import import_module
from typing import Any


@dataclass(frozen=True)
class Method:
    module: str
    class_name: str
    takes_array: bool = True
    """Whether ``fit`` takes one array, and so the method belongs in the accessor."""

    def estimator(self) -> Any:
        return getattr(import_module(self.module), self.class_name)


METHODS = {
    "pca": Method("dfactor.models.pca", "PCA"),
    "nmf": Method("dfactor.models.nmf", "NMF"),
    "ntf": Method("dfactor.models.ntf", "NTF"),
    "kernel_pca": Method("dfactor.models.kernel_pca", "KernelPCA"),
    "lda": Method("dfactor.models.discriminant", "LinearDiscriminantAnalysis"),
    "qda": Method("dfactor.models.discriminant", "QuadraticDiscriminantAnalysis"),
    "ica": Method("dfactor.models.ica", "ICA"),
    "non_negative_pca": Method("dfactor.models.non_negative_pca", "NonNegativePCA"),
    "consensus_nmf": Method("dfactor.models.consensus", "ConsensusNMF"),
    "joint_nmf": Method("dfactor.models.joint", "JointNMF"),
    "nmf_regressor": Method("dfactor.models.regression", "NMFRegressor"),
    "flow_forecaster": Method("dfactor.forecast.forecaster", "FlowForecaster"),
    "uncoupled_nmf": Method("dfactor.models.uncoupled", "UncoupledNMF", takes_array=False),
    "uncoupled_ntf": Method("dfactor.models.uncoupled", "UncoupledNTF", takes_array=False),
}
"""Listing an estimator here puts it in ``dfactor``, the accessor, the command line and `load`."""
