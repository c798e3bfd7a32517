"""What a case must achieve. Each target turns the case's results into findings."""

from dataclasses import dataclass

from benchmarks.case import FLOOR, OURS
from benchmarks.places import CLUSTER, SHELL


@dataclass(frozen=True)
class Finding:
    wanted: str
    measured: str
    distance: float
    """How many times worse than wanted. Up to 1, the target is met."""


def timed(results):
    return {name: found for name, found in results.items() if "warm" in found}


def peers(results):
    return [name for name in timed(results) if not name.startswith((OURS, FLOOR))]


def _stopped(name):
    return name.removesuffix(", to our error")


def first(results):
    return next(iter(results.values()))


@dataclass(frozen=True)
class Faster:
    """The first contestant is so many `times` as fast as the fastest of `than`, or of all peers.

    A peer also counts as it is when stopped at our error.
    """

    times: float = 1
    than: tuple[str, ...] = ()

    def judge(self, results):
        named = [
            name for name in timed(results) if name in self.than or _stopped(name) in self.than
        ]
        if rivals := named if self.than else peers(results):
            best = min(rivals, key=lambda name: results[name]["warm"])
            ratio = results[best]["warm"] / first(results)["warm"]
            yield Finding(f"{self.times:g}x {best}", f"{ratio:.2f}x", self.times / ratio)


@dataclass(frozen=True)
class Accurate:
    """The first contestant's metric is at most `bound`, or `bound` times that of the peer `of`."""

    bound: float
    of: str | None = None

    def judge(self, results):
        score = first(results)["score"]
        if self.of is None:
            yield Finding(f"a score under {self.bound:g}", f"{score:.3g}", score / self.bound)
        elif self.of in timed(results):
            ratio = score / results[self.of]["score"] if score else 0.0
            wanted = f"{self.bound:g} times the error of {self.of}"
            yield Finding(wanted, f"{ratio:.4f}", ratio / self.bound)


@dataclass(frozen=True)
class Under:
    """No run of dfactor takes longer, or grows a process by more."""

    seconds: float | None = None
    megabytes: float | None = None

    def judge(self, results):
        ours = [found for name, found in timed(results).items() if name.startswith(OURS)]
        if self.seconds:
            most = max(found["warm"] for found in ours)
            yield Finding(f"under {self.seconds:g} s", f"{most:.3g} s", most / self.seconds)
        if self.megabytes:
            most = max(found["peak"] for found in ours) / 1e6
            yield Finding(f"under {self.megabytes:g} MB", f"{most:.0f} MB", most / self.megabytes)


@dataclass(frozen=True)
class Beside:
    """Each of `interfaces` takes at most `times` the sum of the times of `base`."""

    interfaces: tuple[str, ...]
    base: tuple[str, ...]
    times: float = 1.3

    def judge(self, results):
        results = timed(results)
        ratios = {
            interface: results[interface]["warm"] / sum(results[name]["warm"] for name in self.base)
            for interface in self.interfaces
            if {interface, *self.base} <= set(results)
        }
        if ratios:
            worst = max(ratios, key=ratios.get)
            wanted = f"at most {self.times:g} times {' + '.join(self.base)}"
            measured = f"{ratios[worst]:.2f} for {worst}"
            yield Finding(wanted, measured, ratios[worst] / self.times)


def rival(case, results):
    """The fastest peer that is as accurate as dfactor, and True; else the first peer, and False."""
    names, ours = peers(results), first(results).get("score")
    bounds = [own.bound for own in case.targets if isinstance(own, Accurate) and own.of is None]
    equal = [
        n for n in names if ours is None or results[n]["score"] <= max([1.0005 * ours, *bounds])
    ]
    return min(
        equal, key=lambda name: results[name]["warm"], default=next(iter(names), None)
    ), bool(equal)


def beside_memory(memory, reading, *on_threads):
    """Every other way in costs little more than the call on data in `memory`, plus `reading`."""
    return tuple(Beside(own, (memory, reading)) for own in (on_threads, (CLUSTER,), (SHELL,)))


def findings(case, results):
    if "warm" not in first(results):
        return [Finding("a result", first(results)["skipped"], float("inf"))]
    return [finding for target in case.targets for finding in target.judge(results)]
