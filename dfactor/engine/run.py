"""What the passes of one fit have in common."""

from contextlib import ExitStack
from typing import Self

from dfactor.engine.progress import Progress


class Run:
    """One fit. Leaving it closes the progress bar and frees every block that was cached."""

    def __init__(self, method: str, checkpoint=None, inputs=()) -> None:
        self.method = method
        self.passes = 0
        self.progress = Progress(method)
        self.cleanup = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.progress.close()
        self.cleanup.close()
