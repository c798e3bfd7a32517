"""What a benchmark is: one input, the contestants, and how their answers are judged."""

from collections.abc import Callable
from dataclasses import dataclass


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
