"""Runs one contestant in a process of its own, and prints what it measured as JSON."""

import gc
import json
import statistics
import sys
import threading
import time
import warnings
from contextlib import nullcontext

import psutil

from benchmarks.cases import all_cases

_LONG_SECONDS = 20
_WARM_SECONDS = 3


class Peak:
    """The most that this process, or any one of its children, grows by."""

    def __enter__(self):
        own = psutil.Process()
        self._watched = {p: p.memory_info().rss for p in [own, *own.children(recursive=True)]}
        self.bytes, self._stop = 0, threading.Event()
        self._thread = threading.Thread(target=self._watch)
        self._thread.start()
        return self

    def _watch(self):
        while not self._stop.wait(0.005):
            grown = (p.memory_info().rss - base for p, base in self._watched.items())
            self.bytes = max(self.bytes, *grown)

    def __exit__(self, *_):
        self._stop.set()
        self._thread.join()


def timed(run, data):
    began = time.perf_counter()
    model = run(data)
    return time.perf_counter() - began, model


def measure(case, contestant):
    data, run = case.load(), case.contestants[contestant]
    gc.collect()
    with Peak() as peak:
        first, model = timed(run, data)
    warm = []
    while first < _LONG_SECONDS and sum(warm) < _WARM_SECONDS and len(warm) < 200:
        warm.append(timed(run, data)[0])
    return {
        "first": first,
        "warm": statistics.median(warm or [first]),
        "score": float(case.score(data, model)),
        "passes": getattr(model, "n_passes_", None),
        "peak": peak.bytes,
    }


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    try:
        case, contestant = all_cases()[sys.argv[1]], sys.argv[2]
        with case.settings.get(contestant, nullcontext)():
            result = measure(case, contestant)
    except ImportError as error:
        result = {"skipped": f"{error.name} is not installed"}
    print(json.dumps(result))
