"""What the passes of one fit have in common, and the progress that they report."""

import logging
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from contextvars import ContextVar
from typing import Any, Self

import dask
from tqdm.auto import tqdm

from dfactor.engine.checkpoint import Journal
from dfactor.engine.source import BlockSource
from dfactor.store import PathLike

observer: ContextVar[Callable[["Run", str, BlockSource], None] | None] = ContextVar(
    "observer", default=None
)
"""Is told of each pass before it runs. A plan is a fit that its observer stops at the first."""
preparation: ContextVar[list[str] | None] = ContextVar("preparation", default=None)

logger = logging.getLogger("dfactor")

_QUIET_SECONDS = 1.0
_LOG_SECONDS = 10.0


class Run:
    """One fit. Leaving it closes the progress bar and frees every block that was cached."""

    def __init__(
        self,
        method: str,
        checkpoint: PathLike | None = None,
        settings: Any = None,
        inputs: Sequence[str] = (),
    ) -> None:
        """A `checkpoint` is resumed only under equal `settings`, and never overlaps `inputs`."""
        self.method, self.inputs = method, tuple(inputs)
        self.passes = 0
        self.footprint = 0.0
        """The most bytes that the totals of a pass take in one process."""
        self.state = 0.0
        """The most bytes that one process holds of what is kept for each row."""
        self.expected: tuple[str, str] | None = None
        """The solver and its passes in words, once it has been chosen."""
        self.journal = None
        if checkpoint and observer.get() is None:
            self.journal = Journal(checkpoint, method, settings, inputs)
        self.progress = Progress(method)
        self.cleanup = ExitStack()

    @property
    def planning(self) -> bool:
        return observer.get() is not None

    def plan_ahead(self, passes: str) -> None:
        """Tell a plan of passes that prepare the data. The caller then leaves them out."""
        if (earlier := preparation.get()) is not None:
            earlier.append(passes)

    def before_pass(self, name: str, source: BlockSource) -> None:
        if observe := observer.get():
            observe(self, name, source)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.progress.close()
        self.cleanup.close()


class Progress:
    def __init__(self, method: str) -> None:
        setting = dask.config.get("dfactor.progress", "auto")
        self.visible = _interactive() if setting == "auto" else bool(setting)
        self._method = method
        self._began = self._logged = time.monotonic()
        self._bar: tqdm | None = None
        self._title, self._status, self._done, self._total = method, "", 0, 1

    def begin(self, number: int, name: str, tasks: int) -> None:
        self._title, self._done, self._total = f"{self._method} pass {number} ({name})", 0, tasks
        self._draw()

    def tick(self) -> None:
        self._done = min(self._done + 1, self._total)
        self._draw()

    def end(self) -> None:
        self._log(f"done, last {self._status}" if self._status else "done")

    def report(self, quantity: str, value: float) -> None:
        self._status = f"{quantity} {value:.6g}"
        self._log(self._status)
        self._draw()

    def close(self) -> None:
        self.visible = False
        if self._bar is not None:
            self._bar.n = self._done
            self._bar.close()

    def _log(self, news: str) -> None:
        """Every line at DEBUG, and one every few seconds at INFO."""
        now, level = time.monotonic(), logging.DEBUG
        if not self.visible and now - self._logged >= _LOG_SECONDS:
            self._logged, level = now, logging.INFO
        logger.log(level, "%s: %s, %.1f s", self._title, news, now - self._began)

    def _draw(self) -> None:
        if not self.visible or time.monotonic() - self._began < _QUIET_SECONDS:
            return
        if self._bar is None:
            layout = "{l_bar}{bar}| {elapsed}{postfix}"
            self._bar = tqdm(desc=self._title, total=self._total, bar_format=layout, miniters=0)
        self._bar.total, self._bar.n = self._total, self._done
        self._bar.set_description(self._title, refresh=False)
        self._bar.set_postfix_str(self._status, refresh=False)
        self._bar.update(0)


def _interactive() -> bool:
    return "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())
