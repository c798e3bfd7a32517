"""Tables of which the logarithm has been taken already, and must not be taken again."""

from dataclasses import dataclass
from itertools import pairwise, zip_longest

from dfactor.engine import Block
from dfactor.ops.arrays import join
from dfactor.ops.logged import PROBE_ROWS, LogMark, as_counts


@dataclass(frozen=True)
class AsCounts:
    """Table i is the columns from ``edges[i]`` to ``edges[i + 1]``."""

    edges: tuple[int, ...]
    marks: tuple[LogMark | None, ...]

    def __call__(self, block: Block) -> Block:
        x = block.x if any(self.marks) else block.x[:PROBE_ROWS]
        parts = [
            as_counts(x if stop - start == x.shape[1] else x[:, start:stop], mark)
            for (start, stop), mark in zip_longest(pairwise(self.edges), self.marks)
        ]
        return block.with_x(join(parts, axis=1)) if any(self.marks) else block
