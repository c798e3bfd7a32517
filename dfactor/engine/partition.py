"""What one task does: stream its blocks through a kernel, into one running total."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from dask.typing import Key

from dfactor.engine.ahead import read_ahead
from dfactor.engine.backends import other_version
from dfactor.engine.block import Block
from dfactor.engine.process_settings import one_blas_thread, reused_memory
from dfactor.engine.recipes import BlockRecipe, Packed, Unique
from dfactor.engine.spill import Spilled, fetch, hold
from dfactor.engine.threads import stop_if_cancelled
from dfactor.version import VERSION

Step: TypeAlias = Callable[[Block], Block]


@dataclass(frozen=True)
class Partition(Unique):
    pieces: tuple[BlockRecipe | Block | Spilled, ...]

    def __sizeof__(self) -> int:
        """Tells the scheduler that moving the task to this data is cheaper than the reverse."""
        return sum(piece.nbytes for piece in self.pieces if isinstance(piece, Block))


@dataclass(frozen=True)
class Pass(Unique):
    """Everything that is the same for each task of a pass."""

    kernel: Callable[..., Any]
    model: tuple[Any, ...]
    prepare: tuple[Step, ...]
    """Applied as a block is read, before it is cached."""
    steps: tuple[Step, ...]
    transposed: bool
    memory: int = 0
    """The bytes that each process may hold."""
    ahead: int = 0
    """How many blocks to read while one is worked on."""
    cache: float | None = None
    """When this pass fills the cache: the bytes that it may keep, per block."""
    state: float | None = None
    """When the kernel has state: the bytes of it to keep in memory, per block."""

    version: str = field(default_factory=lambda: VERSION)

    def read(self, piece: BlockRecipe | Block | Spilled) -> Block:
        if isinstance(piece, BlockRecipe):
            return _apply(self.prepare, piece.read(self.transposed))
        block: Block = fetch(piece)
        return block


def merge(*totals: Any) -> Any:
    """Add up what kernels return: None, anything that has ``+``, or tuples of those."""
    totals = tuple(total for total in totals if total is not None)
    if not totals:
        return None
    if isinstance(totals[0], tuple):
        return tuple(merge(*members) for members in zip(*totals, strict=True))
    return sum(totals[1:], totals[0])


def bind(packed: Packed, keys: Sequence[Key], values: Sequence[Any]) -> Partition:
    recipes, shared = packed.unpacked(), dict(zip(keys, values, strict=True))
    return Partition(
        tuple(replace(recipe, shared=shared) for recipe in recipes) if keys else (*recipes,)
    )


def stream(work: Pass, partition: Partition, states: Sequence[Any] | None = None) -> Any:
    """The total, then the cached partition and the new states, each None unless asked for."""
    if work.version != VERSION:  # For workers that join after the fit has begun.
        raise other_version("A worker", VERSION, work.version)
    total, kept, updated = None, [], []
    room = (work.cache or 0) * len(partition.pieces)
    arrivals = read_ahead(partition.pieces, work.ahead)
    with one_blas_thread(), reused_memory(work.memory), closing(arrivals):
        for number, piece in enumerate(partition.pieces):
            stop_if_cancelled()
            block = work.read(next(arrivals))
            if work.cache is not None and isinstance(piece, BlockRecipe):
                if block.nbytes <= room:
                    piece, room = block, room - block.nbytes
                elif piece.costly:
                    piece = Spilled(block)
            kept.append(piece)
            block = _apply(work.steps, block)
            if work.state is None:
                result = work.kernel(block, *work.model)
            else:
                state, result = work.kernel(block, states and fetch(states[number]), *work.model)
                updated.append(hold(state, work.state))
            total = merge(total, result)
            del block, result  # Before the next block is read, not after.
    return total, Partition(tuple(kept)), updated


def total_of(work: Pass, partition: Partition) -> Any:
    return stream(work, partition)[0]


def _apply(steps: Sequence[Step], block: Block) -> Block:
    for step in steps:
        block = step(block)
    return block
