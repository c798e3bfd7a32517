"""Tells the user how a long fit is going: a bar where one can be seen, the log otherwise."""

import logging
import sys
import time

import dask
from tqdm.auto import tqdm

logger = logging.getLogger("dfactor")

_QUIET_SECONDS = 1.0
_LOG_SECONDS = 10.0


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
