"""What a benchmark is: one input, the contestants, and how their answers are judged."""

from collections.abc import Callable
from dataclasses import dataclass, field

OURS, FLOOR = "dfactor", "floor"
"""How the names begin of our own contestants, and of those that do only the unavoidable work."""


@dataclass(frozen=True)
class Case:
    name: str
    title: str
    load: Callable
    """Returns the input. It is not timed."""
    contestants: dict[str, Callable]
    """Each takes the input and returns its answer. The first is dfactor with its defaults."""
    metric: str = ""
    score: Callable | None = None
    """Takes the input and an answer, and returns the metric, where lower is better."""
    targets: tuple = ()
    settings: dict[str, Callable] = field(default_factory=dict)
    """For some contestants, a context to run in, such as a cluster. Entering it is not timed."""
    on_request: bool = False
    """Whether it is so large that it runs only when it is named in full."""


@dataclass(frozen=True)
class Section:
    title: str
    cases: list[Case]
    text: str | Callable = ""
    """Or a function of all the results that returns it."""
    brief: bool = False
    """Whether its cases share one process and one table, and report only their warm time."""
