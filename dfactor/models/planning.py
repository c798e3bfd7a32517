"""How a fit would run, without running it."""

from dataclasses import dataclass
from typing import Any

from dask.utils import format_bytes
from sklearn.base import clone

from dfactor.engine.backends import Cluster
from dfactor.engine.plan import row_bytes
from dfactor.engine.run import Run, observer, preparation
from dfactor.engine.source import BlockSource


@dataclass(frozen=True)
class FitPlan:
    """What `plan` found. Sizes are in bytes, and those of memory are for each process."""

    method: str
    solver: str
    passes: str
    shape: tuple[int, int]
    data_bytes: int
    processes: int
    threads: int
    on_cluster: bool
    blocks: int
    partitions: int
    working_bytes: int
    cache_bytes: int
    totals_bytes: int
    state_bytes: int
    limit_bytes: int

    @property
    def memory_bytes(self) -> int:
        return self.working_bytes + self.cache_bytes + self.totals_bytes + self.state_bytes

    def __str__(self) -> str:
        where = f"{self.processes} workers" if self.on_cluster else "this process"
        parts = {"blocks in hand": self.working_bytes, "cache": self.cache_bytes}
        parts |= {"totals": self.totals_bytes, "state": self.state_bytes}
        lines = {
            "method": self.method,
            "data": f"{self.shape[0]:,} x {self.shape[1]:,}, {format_bytes(self.data_bytes)}",
            "solver": self.solver,
            "passes": self.passes,
            "runs on": f"{where}, {self.threads} thread(s) each",
            "partitions": f"{self.partitions:,}, of {self.blocks:,} block(s) in all",
            "memory": f"about {format_bytes(self.memory_bytes)} a process, of a limit of "
            f"{format_bytes(self.limit_bytes)}",
            "": ", ".join(f"{name} {format_bytes(size)}" for name, size in parts.items()),
        }
        return "\n".join(f"{name:11}{text}" for name, text in lines.items())


class _Planned(BaseException):
    """Ends the fit. No solver's handler for errors may catch it."""


def plan(model: Any, *data: Any, **options: Any) -> FitPlan:
    """Say how ``model.fit(*data, **options)`` would run. It stops before the first pass.

    Raises
    ------
    MemoryError
        If the fit could not stay within ``dfactor.memory-limit``, with the sizes and a remedy.

    Examples
    --------
    >>> import dask.array as da, dfactor
    >>> found = plan(dfactor.PCA(5), da.ones((1_000_000, 100), chunks=(10_000, -1)))
    >>> found.solver, found.passes
    ('covariance', '1')
    """
    token, earlier = observer.set(_stop), preparation.set([])
    try:
        clone(model).fit(*data, **options)
    except _Planned as stop:
        planned: FitPlan = stop.args[0]
        return planned
    finally:
        observer.reset(token)
        preparation.reset(earlier)
    raise ValueError(f"This {type(model).__name__} makes no pass, so there is nothing to plan")


def _stop(run: Run, name: str, source: BlockSource) -> None:
    x, backend = source.arrays[0], source.backend
    size = int(x.shape[0] * sum(map(row_bytes, source.arrays)))
    solver, passes = run.expected or (f"chosen after the pass {name!r}", "depends on the solver")
    cached = min(source.plan.cache, size // backend.processes) * (source.lazy and passes != "1")
    raise _Planned(
        FitPlan(
            run.method,
            solver,
            ", then ".join([*(preparation.get() or ()), passes]),
            x.shape[::-1] if source.transposed else x.shape,
            size,
            backend.processes,
            backend.threads,
            isinstance(backend, Cluster),
            len(source.recipes),
            len(source.groups),
            source.plan.working,
            cached,
            int(run.footprint),
            int(run.state),
            backend.memory,
        )
    )
