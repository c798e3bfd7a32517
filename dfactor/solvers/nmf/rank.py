"""How well NMF of each rank predicts cells that it has not seen.

This is bi-cross-validation (Owen and Perry, 2009). H is fitted to most of the rows. Each other
row has its scores solved from all but one fold of its features, and is judged on that fold. A
component that only fits noise then raises the error, as it would not on the rows' own cells.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from dfactor.engine import Block, Blocks
from dfactor.ops import grams, nnls
from dfactor.ops.arrays import Array, Rows, tiles
from dfactor.ops.cells import row_energy
from dfactor.ops.gaps import fill_gaps, gap_grams, locate_gaps
from dfactor.ops.products import times
from dfactor.ops.sampling import uniform
from dfactor.solvers.loop import Stop
from dfactor.solvers.nmf.restarts import Restarts, consensus
from dfactor.solvers.screening import clean, screen

_FOLDS = 5
_SWEEPS = 30
# Or a component that lies mostly in a row's gaps would take any size.
_DAMPING = 0.01
_TILE_ROWS = 2048
# Differences in squared error below these shares, of itself and of the data's energy, are
# those of where a descent happened to stop.
_OF_ERROR = 1e-3
_OF_ENERGY = 1e-6
_STABLE = 0.8
_NEARLY = 1.05**2


@dataclass(frozen=True)
class Scan:
    """For each rank. Errors are squared, and relative to the energy of their rows."""

    held_out: Array
    margin: Array
    """The standard error of the difference between `held_out` and its least value."""
    training: Array
    stability: Array
    """That of the least stable component."""

    @property
    def choice(self) -> int:
        """The first rank that the held-out rows cannot tell from the best. If its restarts
        disagree, a lower one that is stable and nearly as good is worth more."""
        first = self._first_of(np.ones(len(self.held_out), bool))
        trusted = (self.stability >= _STABLE) & (self.held_out <= _NEARLY * self.held_out.min())
        trusted[first + 1 :] = False
        return self._first_of(trusted) if trusted.any() and not trusted[first] else first

    def _first_of(self, allowed: Array) -> int:
        least = self.held_out[allowed].min()
        slack = np.maximum(self.margin, max(_OF_ERROR * least, _OF_ENERGY))
        return int(np.argmax(allowed & (self.held_out <= least + slack)))


def scan(
    data: Blocks, ranks: list[int], restarts: int, share: float, stop: Stop, seed: int
) -> Scan:
    width = data.shape[1]
    size = 16 * width * max(sum(ranks), ranks[-1] * restarts)
    data.require(size, "the components of all the ranks", "Keep fewer features, or try fewer ranks")
    split = partial(_split, share=share, seed=seed)
    shared = Restarts.open(data.with_step(partial(split, held=False)), ranks[-1], stop, seed)
    leaders, stability = [], []
    for k in ranks:
        descents = shared.on_sample(k, restarts)[0]
        leaders.append(min(descents, key=lambda descent: descent.error))
        stability.append(consensus(descents)[1].min())
    leaders = shared.on_all_rows(leaders)[0]

    present = shared.first.survey.present
    order = np.random.default_rng(seed).permutation(np.flatnonzero(present))
    folds = [np.sort(fold) for fold in np.array_split(order, min(_FOLDS, len(order)))]
    model = [descent.best.h for descent in leaders], folds, present, shared.first.unit
    held = data.with_step(partial(split, held=True))
    rows, energy, sums, products = held.reduce("held out", _held_out, *model, last=True)
    if rows < 2 or not energy:
        raise ValueError("Too few samples were held out to judge the ranks. Raise holdout")
    best = sums.argmin()
    scatter = np.diag(products) - 2 * products[best] + products[best, best]
    scatter -= (sums - sums[best]) ** 2 / rows
    return Scan(
        sums / energy,
        np.sqrt(np.maximum(scatter, 0) * rows / (rows - 1)) / energy,
        np.array([descent.error / descent.objective.energy for descent in leaders]),
        np.array(stability),
    )


def _split(block: Block, share: float, seed: int, held: bool) -> Block:
    # The sample's draws use `seed` itself, and must not depend on these.
    return block.select((uniform(seed + 2, block.index) <= share) == held)


def _held_out(
    block: Block, factors: list[Array], folds: list[Array], present: Array, unit: float
) -> tuple[int, float, Array, Array]:
    """The rows, their energy, and the sums and products of their errors at each rank."""
    screen(block, non_negative=True)
    x = clean(block, present, drop=True).x
    energy, sums, products = 0.0, np.zeros(len(factors)), np.zeros((len(factors),) * 2)
    for tile in tiles(x, _TILE_ROWS):
        squares, errors = _errors([tile[:, fold] / unit for fold in folds], factors, folds)
        energy, sums, products = (
            energy + squares,
            sums + errors.sum(1),
            products + errors @ errors.T,
        )
    return x.shape[0], energy, sums, products


def _errors(pieces: list[Rows], factors: list[Array], folds: list[Array]) -> tuple[float, Array]:
    """The energy of the rows, and the squared error of each under each H, (ranks, rows)."""
    gaps = [locate_gaps(piece) for piece in pieces]
    pieces = [fill_gaps(piece, fold_gaps, 0) for piece, fold_gaps in zip(pieces, gaps, strict=True)]
    holed = np.flatnonzero(sum(np.diff(gap.indptr) for gap in gaps))
    energy = sum(row_energy(piece)[0] for piece in pieces)
    errors = np.tile(energy, (len(factors), 1))
    for h, error in zip(factors, errors, strict=True):
        crosses = [times(x, h[:, fold].T) for x, fold in zip(pieces, folds, strict=True)]
        whole = [h[:, fold] @ h[:, fold].T for fold in folds]
        lost = [
            gap_grams(fold_gaps[holed], h[:, fold].T)
            for fold_gaps, fold in zip(gaps, folds, strict=True)
        ]
        all_cross, all_gram, all_lost = sum(crosses), sum(whole), sum(lost)
        for cross, gram, missing in zip(crosses, whole, lost, strict=True):
            w = nnls.approximate(all_gram - gram, rhs := all_cross - cross, _SWEEPS)
            if len(holed):
                rest = grams.packed(all_gram * (1 + 1e-10 * np.eye(len(h))) - gram) - (
                    all_lost - missing
                ) * grams.packed(1 - _DAMPING * np.eye(len(h)))
                w[holed] = grams.sweep_each(rest, rhs[holed], w[holed], _SWEEPS)
                error[holed] -= np.vecdot(w[holed], grams.times_each(missing, w[holed]))
            error -= np.einsum("ij,ij->i", w, 2 * cross - w @ gram)
    return float(np.sum(energy)), np.maximum(errors, 0)
