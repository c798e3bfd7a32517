"""What a fit leaves on an estimator, and how it comes back labelled."""

from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from dfactor.io.sources import marked
from dfactor.labels.axes import Axis, Container, label
from dfactor.ops.arrays import Array


@dataclass
class Learned:
    """All that a fit leaves on an estimator, and all that `save` writes."""

    values: SimpleNamespace
    """Plain arrays and JSON values, by attribute name."""
    axes: dict[str, Axis] = field(default_factory=dict)
    """The labels of those dims that have any."""
    sources: tuple[str, ...] = ()

    @property
    def container(self) -> Container:
        return next((axis.container for axis in self.axes.values()), "array")

    def axes_of(self, value: Array, dims: tuple[str, ...]) -> list[Axis]:
        sized = zip(dims, value.shape, strict=True)
        return [self.axes.get(dim) or Axis.plain(dim, size) for dim, size in sized]


class Fitted:
    """Declares a fitted attribute and its dims. It is saved with the model, and comes back
    labelled if the input was. One whose name does not end in ``_`` is for the model's own use."""

    def __init__(self, *dims: str) -> None:
        self.dims = dims

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, estimator: Any, owner: type) -> Any:
        if estimator is None:
            return self
        learned = estimator.learned
        value = getattr(learned.values, self.name)
        if value is None or not self.dims:
            return value
        labelled = label(value, learned.axes_of(value, self.dims), learned.container)
        return marked(labelled, learned.sources)
