"""Linear and quadratic discriminants, from one pass for the moments of each class."""

from dfactor.solvers.discriminant.rules import (
    DecisionRule,
    Linear,
    Quadratic,
    decide,
    fisher_axes,
    trace_ratio_axes,
)
from dfactor.solvers.discriminant.spread import Shrinkage, Spread
from dfactor.solvers.discriminant.summary import refuse_continuous, summarize

__all__ = [
    "DecisionRule",
    "Linear",
    "Quadratic",
    "Shrinkage",
    "Spread",
    "decide",
    "fisher_axes",
    "refuse_continuous",
    "summarize",
    "trace_ratio_axes",
]
