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
}
"""Listing an estimator here puts it in ``dfactor``, the accessor, the command line and `load`."""
