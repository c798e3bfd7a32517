"""What the passes of one fit have in common."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from contextvars import ContextVar
from typing import Any, Self

from dfactor.engine.journal import Journal
from dfactor.engine.progress import Progress
from dfactor.engine.source import Source
from dfactor.store import PathLike

observer: ContextVar[Callable[["Run", str, Source], None] | None] = ContextVar(
    "observer", default=None
)
"""Is told of each pass before it runs. A plan is a fit that its observer stops at the first."""
preparation: ContextVar[list[str] | None] = ContextVar("preparation", default=None)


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

    def before_pass(self, name: str, source: Source) -> None:
        if observe := observer.get():
            observe(self, name, source)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.progress.close()
        self.cleanup.close()
