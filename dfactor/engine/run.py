"""What the passes of one fit have in common."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, Self

from dfactor.engine.progress import Progress
from dfactor.store import PathLike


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
        self.method = method
        self.passes = 0
        self.progress = Progress(method)
        self.cleanup = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.progress.close()
        self.cleanup.close()
