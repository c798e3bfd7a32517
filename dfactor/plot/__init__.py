"""Pictures of fitted models and their scores. Each function returns a matplotlib Figure."""

from importlib.util import find_spec

if find_spec("matplotlib") is None:
    raise ImportError("Plots need matplotlib: pip install matplotlib", name="matplotlib")

from dfactor.plot.canvas import save
from dfactor.plot.curves import loss, ranks, scree
from dfactor.plot.forecasts import backtest
from dfactor.plot.loadings import components
from dfactor.plot.scatter import scores

__all__ = ["backtest", "components", "loss", "ranks", "save", "scores", "scree"]
