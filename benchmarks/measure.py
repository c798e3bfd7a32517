"""Times contestants in this process, and prints a line of JSON for each case.

``python -m benchmarks.measure CONTESTANT CASE...``, where the contestant may be a pattern.
"""

import gc
import json
import statistics
import sys
import threading
import time
import warnings
from contextlib import nullcontext
from fnmatch import fnmatch

import psutil

from benchmarks.case import FLOOR
from benchmarks.cases import all_sections

_LONG_SECONDS = 10
_WARM_SECONDS = 2
_ROUNDS, _ROUND_SECONDS, _LONG_ROUND_SECONDS = 3, 0.06, 1.0
# OpenBLAS's threads spin for a while after their last product, and would slow the next contestant.
_SPIN_SECONDS = 0.1
_PEERS = ("scikit-learn", "peer")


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
    answer = run(data)
    # A contestant in another language times itself.
    return getattr(answer, "seconds", time.perf_counter() - began), answer


def repeated(run, data, seconds):
    times = [timed(run, data)[0]]
    while sum(times) < seconds and len(times) < 200:
        times.append(timed(run, data)[0])
    return statistics.median(times)


def judged(case, name, data, answer):
    scored = case.score and not name.startswith(FLOOR)
    return {
        "score": float(case.score(data, answer)) if scored else None,
        "passes": getattr(answer, "n_passes_", None),
    }


def alone(case, name):
    """One contestant, from its first call on."""
    with case.settings.get(name, nullcontext)():
        data, run = case.load(), case.contestants[name]
        gc.collect()
        with Peak() as peak:
            first, answer = timed(run, data)
        warm = repeated(run, data, _WARM_SECONDS) if first < _LONG_SECONDS else first
        return {"first": first, "warm": warm, "peak": peak.bytes} | judged(case, name, data, answer)


def in_turns(case, names):
    """The best of a few rounds, so that a busy moment of the machine favours nobody."""
    data, results = case.load(), {}
    for number in range(_ROUNDS):
        for name in names:
            known, run = results.get(name), case.contestants[name]
            if known and ("skipped" in known or _is_settled(name, known["warm"], number)):
                continue
            with case.settings.get(name, nullcontext)():
                if known:
                    known["warm"] = min(known["warm"], repeated(run, data, _ROUND_SECONDS))
                else:
                    results[name] = attempt(_first_round, case, name, data)
            time.sleep(_SPIN_SECONDS)
    return results


def _is_settled(name, seconds, rounds):
    """A slow call gets fewer rounds. Our first may have compiled, so that never stands alone."""
    return seconds > _LONG_ROUND_SECONDS and (rounds > 1 or name.startswith(_PEERS))


def _first_round(case, name, data):
    seconds, answer = timed(case.contestants[name], data)
    return {"warm": seconds} | judged(case, name, data, answer)


def attempt(measure, *arguments):
    try:
        return measure(*arguments)
    except ImportError as error:
        return {"skipped": f"{error.name} is not installed"}


def main(pattern, *wanted):
    warnings.simplefilter("ignore")
    for section in all_sections():
        for case in (case for case in section.cases if case.name in wanted):
            names = [name for name in case.contestants if fnmatch(name, pattern)]
            if section.brief:
                results = in_turns(case, names)
            else:
                results = {name: attempt(alone, case, name) for name in names}
            print(json.dumps({case.name: results}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
