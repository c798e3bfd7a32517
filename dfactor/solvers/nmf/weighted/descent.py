"""The iterations: each factor in turn, with optional momentum.

One pass takes the loss, updates each block's rows of the first factor, and sums for the second
factor. Each further factor takes a pass of its own. So an iteration's loss arrives with the next.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from dfactor.engine import Block, RowState
from dfactor.engine.partition import merge
from dfactor.ops.arrays import Array
from dfactor.ops.divergence import Divergence
from dfactor.ops.sampling import uniform
from dfactor.solvers.loop import momentum_after, pushed
from dfactor.solvers.nmf.penalty import Penalty, Size, Terms
from dfactor.solvers.nmf.weighted.cells import Cells
from dfactor.solvers.nmf.weighted.layout import CellLayout
from dfactor.solvers.nmf.weighted.rules import (
    MOST_SHRINKAGE,
    LeastSquares,
    Multiplicative,
    Newton,
    UpdateRule,
    first_losses,
    row_losses,
    warmed,
)
from dfactor.solvers.nmf.weighted.tensor import Tensor

_WARM_UP = 8


@dataclass(frozen=True, eq=False)
class Setting:
    """What every pass of one descent is told."""

    layout: CellLayout
    divergence: Divergence
    rule: UpdateRule
    rank: int
    scale: float
    """Of the entries of the start."""
    seed: int
    holdout: int | None = None
    """The seed that picks the cells to leave out, if any are."""
    fits_first: bool = False
    """Whether the other factors start well, so the first is fitted to them before they move."""

    def tiles(self, block: Block) -> Iterator[tuple[slice, Cells]]:
        index = block.index
        for rows, cells in self.layout.tiles(block):
            kept = None if self.holdout is None else ~cells.held_out(index[rows], self.holdout)
            yield rows, cells if kept is None else cells.only(kept)

    def start(self, index: Array, mode: int) -> Array:
        entries = index[:, None] * self.rank + np.arange(self.rank)
        return self.scale * (0.5 + uniform(self.seed * 64 + 2 + mode, entries))

    def ahead(self, now: Array, before: Array, momentum: float) -> Array:
        """Further along the last step: in logarithms, for a rule that multiplies."""
        if not momentum:
            return now
        if isinstance(self.rule, LeastSquares | Newton):
            least = MOST_SHRINKAGE * now if isinstance(self.rule, Newton) else 0
            return np.asarray(np.maximum(now + momentum * (now - before), least))
        floor = self.rule.floor
        return np.where(now > 0, np.maximum(pushed(now, before, momentum, floor), floor), 0)


@dataclass(frozen=True)
class FirstFactors:
    """A block's rows of the first factor."""

    present: Array
    scored: Array
    """Where the last pass took the loss."""
    updated: Array
    before: Array
    """What `updated` was an iteration ago."""


@dataclass(frozen=True)
class CPPoint:
    state: RowState
    """The first factor is `FirstFactors.scored`."""
    others: tuple[Array, ...]
    sizes: tuple[Size, ...]
    misfit: float
    """The loss without its penalties."""
    change: float
    """The largest move of an entry, in the iteration that led here."""


def descend(
    tensor: Tensor,
    setting: Setting,
    penalty: Penalty,
    *,
    accelerate: bool,
    start: tuple[Array, ...] | None = None,
) -> Iterator[tuple[CPPoint, float]]:
    """The point and its loss after each iteration. Momentum restarts where the loss would rise.

    An accelerated multiplicative rule also takes the whole ratio, for as long as that descends.
    """
    data, masks, rule = tensor.data, [mask[:, None] for mask in tensor.present], setting.rule
    if start is None:
        start = tuple(setting.start(np.arange(len(m)), mode) for mode, m in enumerate(masks, 1))
    elif not isinstance(rule, LeastSquares):
        start = tuple(np.maximum(factor, 1e-12 * factor.max()) for factor in start)
    now = before = [factor * mask for factor, mask in zip(start, masks, strict=True)]
    constant = tensor.energy / 2 if isinstance(rule, LeastSquares) else 0.0
    first = Size.of(np.full((1, setting.rank), setting.scale * np.sqrt(tensor.rows)))
    state, last, streak, change = None, np.inf, 0, np.inf
    careful, repeating = setting, True
    shares = [None if data.transposed else setting.layout.penalty_shares] * len(masks)
    if tensor.share < 1:
        pairs = zip(masks, shares, strict=True)
        shares = [tensor.share * (mask if part is None else part) for mask, part in pairs]
    undo: tuple[Any, ...] | None = None
    if accelerate and isinstance(rule, Multiplicative) and rule.exponent < 1:
        setting = replace(setting, rule=replace(rule, exponent=1.0))

    def sizes(first_size: Size, others: list[Array]) -> tuple[Size, ...]:
        known = zip(others, tensor.present, shares, strict=True)
        return first_size, *(
            Size.of(f[at], None if part is None else part[at]) for f, at, part in known
        )

    while True:
        momentum = momentum_after(max(streak - 1, 0)) if accelerate else 0.0
        others = [setting.ahead(*pair, momentum) for pair in zip(now, before, strict=True)]
        terms = penalty.terms(sizes(first, others), 0)
        model = setting, tuple(others), terms, momentum
        after, (misfit, scored, updated, moves, sums) = data.update(
            "iterate", _update_first, state, *model
        )
        misfit, measured = max(misfit + constant, 0.0), sizes(scored, others)
        loss = misfit + penalty.value(measured)
        if state is None and not np.isfinite(loss):
            raise ValueError("The start predicts values outside the domain of the loss")
        if momentum and not loss <= last:
            streak = 0
            continue
        if undo and not loss <= last:
            (state, now, before, first, streak), undo = undo, None
            setting, last, repeating = careful, np.inf, True
            continue
        if not repeating:
            yield CPPoint(after, tuple(others), measured, misfit, change), loss
        undo = None if setting is careful else (state, now, before, first, streak)
        repeating = False
        state, last, streak, first, change = after, loss, streak + 1, updated, max(moves)
        for mode, mask in enumerate(masks, 1):
            if mode > 1:
                sums = data.reduce_with_state(
                    "mode", _mode_sums, state, setting, tuple(others), mode
                )
            terms = penalty.terms(sizes(first, others), mode).borne(shares[mode - 1])
            losses = partial(_trial_pass, tensor, state, setting, others, mode)
            others[mode - 1] = setting.rule.step(others[mode - 1], sums, terms, losses) * mask
            change = max(change, float(np.abs(others[mode - 1] - now[mode - 1]).max()))
        now, before = others, now


def _update_first(
    block: Block,
    held: FirstFactors | None,
    setting: Setting,
    others: tuple[Array, ...],
    terms: Terms,
    momentum: float,
) -> tuple[FirstFactors, Any]:
    shares = setting.layout.penalty_shares if block.transposed else None
    shares = None if shares is None else shares[block.index]

    def terms_of(rows: Any) -> Terms:
        return terms.borne(None if shares is None else shares[rows])

    held = held or _begin(block, setting, others, terms_of)
    scored = setting.ahead(held.updated, held.before, momentum)
    updated, misfit, sums = np.zeros_like(scored), 0.0, None
    for rows, cells in setting.tiles(block):
        mode_sums = setting.rule.sums(cells, (scored[rows], *others), 0)
        losses = partial(first_losses, setting.divergence, cells, others)
        updated[rows] = setting.rule.step(scored[rows], mode_sums, terms_of(rows), losses)
        updated[rows] *= held.present[rows, None]
        misfit += float(mode_sums[2].sum())
        sums = merge(sums, setting.rule.sums(cells, (updated[rows], *others), 1))
    moves = [float(np.abs(updated - held.updated).max(initial=0))]
    borne = None if shares is None else shares[held.present]
    measured = Size.of(scored[held.present], borne), Size.of(updated[held.present], borne)
    return FirstFactors(held.present, scored, updated, held.updated), (
        misfit,
        *measured,
        moves,
        sums,
    )


def _begin(
    block: Block, setting: Setting, others: tuple[Array, ...], terms: Callable[[slice], Terms]
) -> FirstFactors:
    present = np.ones(block.x.shape[0], bool)
    for rows, cells in setting.layout.tiles(block):
        present[rows] = cells.has_cells
    if "start" in block.aux:
        start = np.array(block.aux["start"], np.float64)
        np.maximum(start, 1e-12 * setting.scale, out=start)
    else:
        start = setting.start(block.index, 0)
    for rows, cells in setting.tiles(block) if setting.fits_first else ():
        start[rows] = warmed(setting.rule, cells, (start[rows], *others), terms(rows), _WARM_UP)
    start *= present[:, None]
    return FirstFactors(present, start, start, start)


def _mode_sums(
    block: Block, held: FirstFactors, setting: Setting, others: tuple[Array, ...], mode: int
) -> Any:
    sums = None
    for rows, cells in setting.tiles(block):
        sums = merge(sums, setting.rule.sums(cells, (held.updated[rows], *others), mode))
    return sums


def _trial_pass(
    tensor: Tensor, state: RowState, setting: Setting, others: list[Array], mode: int, trial: Array
) -> Array:
    tried = (*others[: mode - 1], trial, *others[mode:])
    return tensor.data.reduce_with_state("backtrack", _mode_losses, state, setting, tried, mode)


def _mode_losses(
    block: Block, held: FirstFactors, setting: Setting, others: tuple[Array, ...], mode: int
) -> Array:
    losses = np.zeros(len(others[mode - 1]))
    for rows, cells in setting.tiles(block):
        losses += row_losses(setting.divergence, cells, (held.updated[rows], *others), mode)
    return losses
