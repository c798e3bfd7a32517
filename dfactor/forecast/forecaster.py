"""Forecasts of flows at many locations, which are never negative."""

import warnings
from dataclasses import KW_ONLY, asdict, dataclass, fields, replace
from typing import Annotated, Any, Literal, Self

import numpy as np
import pandas as pd
import xarray as xr
from pydantic import Field

from dfactor.forecast import locations
from dfactor.forecast.calendars import Grid
from dfactor.forecast.factors import Shared
from dfactor.forecast.flows import LOCATION, Flows, joined
from dfactor.forecast.history import History, Timeline
from dfactor.forecast.inputs import Inputs, count_inputs
from dfactor.forecast.lagged import OWN_FEATURES
from dfactor.forecast.locations import Placement, Places
from dfactor.forecast.patterns import SLOT, WEEKDAY, describe, pattern_axes
from dfactor.forecast.profiles import roll, weekly_profile
from dfactor.labels.axes import COMPONENT, Axis, Dims, label
from dfactor.models.base import Estimator
from dfactor.models.learned import Fitted
from dfactor.models.parameters import Amount, Count, RandomState, check_parameters, seed_of
from dfactor.ops.arrays import Array
from dfactor.store import PathLike

BANDS = ("forecast", "lower", "upper")


@dataclass(eq=False, repr=False)
class FlowForecaster(Estimator):
    """Forecasts of counts at many locations, from shared factors and each one's own history.

    Parameters
    ----------
    horizon : int
        How many steps to forecast, up to a week's.
    n_components : int
        The number of factors, or of locations if they are fewer.
    holidays : str or list of str, optional
        Regions such as "NZ" or "NZ-AUK", and dates such as "2025-12-24". Commas may part them.
    timezone : str, optional
        Where the locations are, such as "Pacific/Auckland". By default, the zone of the times.
    clock : {"local", "utc"}
        How to read times that have no zone.
    day_start : int
        The hour at which a day begins. With 4, Saturday at 02:00 is part of Friday.
    zeros_missing : bool
        Whether 0 means that nothing was measured, as NaN does.
    silent_days : float
        A location that has reported nothing for longer is forecast as NaN.
    random_state : int, optional
        Seeds the choice of the locations that the factors are learned from.

    Attributes
    ----------
    components_ : (n_components, n_locations)
        Each location as a mixture of the factors.
    patterns_ : (n_components, 7, steps a day)
        Each factor's present week, from Monday.
    descriptions_ : list of str
        Each factor in words: when it is busy, and where.
    last_time_ : str
        The time of the last row, which forecasts start after.
    n_components_, n_passes_ : int

    Examples
    --------
    >>> hours = pd.date_range("2025-03-03", periods=21 * 24, freq="h")
    >>> counts = pd.DataFrame({"gate": 10.0 * hours.hour, "pier": 5.0}, hours)
    >>> model = FlowForecaster(2).fit(counts[:-3]).update(counts[-3:-2])
    >>> forecast = model.predict()
    >>> forecast.index.hour.tolist(), forecast["gate"].round(-1).tolist()
    ([22, 23], [220.0, 230.0])
    """

    horizon: Count = 24
    n_components: Count = 8
    _: KW_ONLY
    holidays: str | list[str] | None = None
    timezone: str | None = None
    clock: Literal["local", "utc"] = "local"
    day_start: Annotated[int, Field(ge=0, le=23)] = 0
    zeros_missing: bool = False
    silent_days: Amount = 7.0
    random_state: RandomState = None

    components_ = Fitted(COMPONENT, LOCATION)
    patterns_ = Fitted(COMPONENT, WEEKDAY, SLOT)
    descriptions_ = Fitted()
    last_time_ = Fitted()
    n_components_ = Fitted()
    notes = Fitted()
    panel = Fitted("panel_member")
    basis = Fitted(COMPONENT, "panel_member")
    weights = Fitted("lead", "factor_feature", COMPONENT)
    pooled = Fitted("lead", "own_feature")
    factor_carry = Fitted(COMPONENT, "carried")
    histograms = Fitted("lead", "error_bin")
    recent = Fitted(LOCATION, "recent_step")
    carry = Fitted(LOCATION, "carried")
    sums = Fitted(LOCATION, "lead", "product")
    loadings = Fitted(LOCATION, "lead", COMPONENT)
    terms = Fitted(LOCATION, "lead", "term")
    spread = Fitted(LOCATION, "lead")

    def fit(
        self,
        Y: Any,
        y: None = None,
        *,
        dim: Dims = None,
        inputs: Any = None,
        checkpoint: PathLike | None = None,
    ) -> Self:
        """Learn from at least two weeks of history, in two passes.

        Parameters
        ----------
        Y : DataArray, DataFrame or path
            A row for each time and a column for each location. NaN and absent rows are gaps.
        dim : str, optional
            The time dim or column; by default the index, or the first that holds times.
        inputs : DataFrame or path, optional
            A table of numbers by time, such as rain or events. It must reach over the horizon.
        checkpoint : path, optional
            Where to record progress, so that the same call resumes after a crash.
        """
        check_parameters(self)
        flows, seed = Flows.of(Y, dim), seed_of(self.random_state)
        grid = self.grid_of(flows.times)
        rows, steps = grid.place(flows.times)
        first = int(steps.min())
        self._require_history(grid, steps)
        grid.days(first, 1, self.holidays)  # A wrong name should not cost a pass.
        placement = Placement(rows, steps - first, np.ptp(steps) + 1, self.zeros_missing)
        with flows.labelled_errors(), self._run(checkpoint, flows.matrix.sources) as run:
            data = flows.matrix.transposed(run)
            n_features = OWN_FEATURES + 2 * count_inputs(inputs, grid)
            locations.require_room(
                data, grid.per_day, (self.horizon, n_features), self.n_components
            )
            sample, reports = locations.survey(data, placement, seed)
            self._require_history(grid, np.flatnonzero(reports))
            if not len(sample.index):
                raise ValueError("Every count is 0, so there is nothing to learn from")
            length = int(np.flatnonzero(reports)[-1]) + 1
            unit = float(2 ** np.round(np.log2(sample.mass.mean() / length)))
            used = placement.steps < length
            placement = Placement(rows[used], steps[used] - first, length, self.zeros_missing, unit)
            known = Inputs.of(inputs, grid, first, first + length)
            timeline = Timeline(grid, self.holidays, known, first)
            panel = sample.index, sample.x[:, :length] / unit
            shape = self.horizon, self.n_components
            history = History.fit(data, placement, timeline, panel, shape, seed)
        style = {"dim": str(flows.matrix.samples.dims[0]), "aware": flows.times.tz is not None}
        last = _last_time(flows.times, history)
        return self._keep(history, flows.matrix.features, flows, style, last, run.passes)

    def update(self, new_rows: Any, *, dim: Dims = None, inputs: Any = None) -> Self:
        """Take in later rows, late or corrected ones of the last week or two, and new locations.

        NaN and absent locations change nothing. The coefficients are solved again each week.
        """
        flows, history = Flows.of(new_rows, dim), self.history
        timeline, grid = history.timeline, history.timeline.grid
        rows, steps = grid.place(flows.times, history.stop)
        if (old := steps < timeline.first).any():
            message = (
                f"{old.sum()} row(s) before {grid.wall(np.array([timeline.first]))[0]} are left "
                "out: that history is settled. To correct it, fit again"
            )
            warnings.warn(message, stacklevel=2)
        rows, steps = rows[~old], steps[~old]
        axis, where = joined(self.learned.axes[LOCATION], flows.matrix.features)
        timeline = replace(timeline, inputs=timeline.inputs.merged(inputs, grid))
        history, first = replace(history, timeline=timeline), int(steps.min(initial=history.stop))
        with flows.labelled_errors(), self._run() as run:
            y = np.empty((len(where), 0), np.float32)
            if len(rows):
                length = steps.max() + 1 - first
                placement = Placement(rows, steps - first, length, self.zeros_missing, history.unit)
                y = locations.gather(flows.matrix.transposed(run), placement)
            history = history.with_rows(y, first, where, axis.size).refreshed(run)
        last = max(pd.Timestamp(self.last_time_), _last_time(flows.times, history))
        return self._keep(history, axis, flows, self.notes["style"], last, self.n_passes_)

    def predict(self, *, level: float | None = None, inputs: Any = None) -> Any:
        """The next `horizon` steps, as (time, location) in the kind of container that was fitted.

        With a `level` such as 0.8, a Dataset of ``forecast``, ``lower`` and ``upper``, or a
        DataFrame with those as its first level of columns. `inputs` add to those already given.
        """
        times, values = self.ahead(level, inputs)
        axis = self.learned.axes[LOCATION]
        axes = [Axis.of_index(times, self.notes["style"]["dim"]), axis]
        labelled = {name: label(array, axes, axis.container) for name, array in values.items()}
        if level is None:
            return labelled["forecast"]
        return pd.concat(labelled, axis=1) if axis.container == "frame" else xr.Dataset(labelled)

    def ahead(
        self, level: float | None, inputs: Any = None, *, aware: bool = False
    ) -> tuple[pd.Index, dict[str, Array]]:
        """What `predict` labels: the times, and plain (time, location) arrays by name."""
        check_level(level)
        history, style = self.history, self.notes["style"]
        timeline, last = history.timeline, pd.Timestamp(self.last_time_)
        times, steps = timeline.grid.following(last, history.horizon, aware or style["aware"])
        timeline = replace(timeline, inputs=timeline.inputs.merged(inputs, timeline.grid))
        timeline.inputs.require(steps, times)
        leads = np.maximum(steps - history.stop + 1, 1)
        with self._run() as run:
            history = replace(history, timeline=timeline)
            bands = history.forecast(run, leads, 1, self.silent_days, level)[..., 0]
        return times.rename(style["dim"]), dict(zip(BANDS, bands.transpose(1, 2, 0), strict=False))

    def outputs(self, X: Any, dim: Dims = None) -> dict[str, Any]:
        """The forecast after the rows of `X`, with its 80% interval. The model is not changed."""
        flows, twin = Flows.of(X, dim), replace(self)
        twin._learned = self.learned
        timeline = self.history.timeline
        fresh = timeline.grid.floor(flows.times) >= timeline.first
        times, values = (twin.update(flows.rows(fresh)) if fresh.any() else twin).ahead(0.8)
        times = times if times.tz is None else times.tz_convert(None)
        axes = [Axis.of_index(times, times.name), twin.learned.axes[LOCATION]]
        return {name: label(array, axes, "xarray") for name, array in values.items()}

    def grid_of(self, times: pd.DatetimeIndex) -> Grid:
        """The steps that these parameters make of `times`."""
        return Grid.of(times, self.timezone, self.clock == "utc", self.day_start)

    @property
    def history(self) -> History:
        """The fitted state, in the form that the maths works on."""
        held = vars(self.learned.values)
        held, notes = held | {"mix": held["components_"].T}, held["notes"]
        grid, inputs = Grid(**notes["grid"]), Inputs(**notes["inputs"])
        return History(
            Timeline(grid, notes["holidays"], inputs, notes["first"]),
            notes["unit"],
            held["panel"],
            Shared(*(held[field.name] for field in fields(Shared))),
            held["factor_carry"],
            Places(*(held[field.name] for field in fields(Places))),
            held["histograms"],
            held["recent"],
        )

    def _require_history(self, grid: Grid, steps: Array) -> None:
        if self.horizon > grid.week:
            raise ValueError(f"horizon={self.horizon} is more than the {grid.week} steps of a week")
        span = np.ptp(steps) + 1 if len(steps) else 0
        if span < 2 * grid.week or len(steps) < grid.week:
            raise ValueError(
                f"The history is too short: it has values at {len(steps)} times, over {span} "
                f"steps. It must span two weeks ({2 * grid.week} steps), with values at "
                f"{grid.week} times or more"
            )

    def _keep(
        self, history: History, axis: Axis, flows: Flows, style: Any, last: Any, passes: int
    ) -> Self:
        timeline, length = history.timeline, history.recent.shape[1]
        carry = roll(history.scores(), history.factor_carry, timeline.over(length)[0], length)[1]
        patterns = weekly_profile(carry, timeline.grid.per_day) * history.unit
        arrays = vars(history.shared) | vars(history.places)
        components = arrays.pop("mix").T
        notes = {"grid": asdict(timeline.grid), "inputs": asdict(timeline.inputs), "style": style}
        notes |= {"holidays": timeline.holidays, "first": timeline.first, "unit": history.unit}
        return self._learn(
            {LOCATION: axis, **pattern_axes(timeline.grid)},
            flows.matrix.sources,
            components_=components,
            patterns_=patterns,
            descriptions_=describe(patterns, components, timeline.grid, axis),
            last_time_=last.isoformat(),
            n_components_=len(components),
            n_passes_=passes,
            notes=notes,
            panel=history.panel,
            factor_carry=history.factor_carry,
            histograms=history.histograms,
            recent=history.recent,
            **arrays,
        )


def check_level(level: float | None) -> None:
    if level is not None and not 0 < level < 1:
        raise ValueError(f"level cannot be {level!r}. It should be between 0 and 1, such as 0.8")


def _last_time(times: pd.DatetimeIndex, history: History) -> pd.Timestamp:
    """The instant of the last row, which its step does not tell in an hour that is repeated."""
    grid = history.timeline.grid
    first = grid.instants(np.array([history.stop - 1]))
    return first.append(grid.instant(times)[grid.floor(times) < history.stop]).max()
