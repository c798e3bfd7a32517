"""What a benchmark is: one input, the contestants, and how their answers are judged."""

from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Case:
    name: str
    title: str
    load: Callable
    """Returns the input. It is not timed."""
    contestants: dict[str, Callable]
    """Each takes the input and returns a fitted model. The first is dfactor with its defaults."""
    metric: str
    score: Callable
    """Takes the input and a model, and returns the metric, where lower is better."""
    target: str = ""
    settings: dict[str, Callable] = field(default_factory=dict)
    """For some contestants, a context to run in, such as a cluster. Entering it is not timed."""
    on_request: bool = False
    """Whether it is so large that it runs only when it is named in full."""
