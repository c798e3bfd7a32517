"""The weights, the targets and the gradient, against slow and plain references."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, stats

from dfactor.engine import Block
from dfactor.ops.divergence import divergence_of
from dfactor.records.release import sum_release
from dfactor.solvers.nmf.weighted import CellLayout
from dfactor.solvers.nmf.weighted.rules import split_gradient
from dfactor.solvers.uncoupled import distributions
from dfactor.solvers.uncoupled.distributions import Distributions
from dfactor.solvers.uncoupled.targets import Targets

LEVELS = (np.arange(1000) + 0.5) / 1000


def one(values, counts=None):
    counts = np.ones(len(values)) if counts is None else np.asarray(counts)
    return Distributions.of_counts(np.unique([0, len(values)]), np.asarray(values), counts)


def mid_cdf(p):
    return np.cumsum(p) - p / 2


def deviation(w, v, p):
    return p @ np.abs(v - 2 * w[0] * mid_cdf(p) - 2 * w[1] * (1 - mid_cdf(p)))


def least_deviation(v, p):
    design, slack = 2 * np.column_stack([mid_cdf(p), 1 - mid_cdf(p)]), np.eye(len(v))
    bounds = [(None, None)] * 2 + [(0, None)] * 2 * len(v)
    cost, equations = np.r_[0, 0, p, p], np.hstack([design, slack, -slack])
    return optimize.linprog(cost, A_eq=equations, b_eq=v, bounds=bounds).fun


def weights_and_sums(index, comparisons, values, kind, **options):
    sums = sum_release(index, comparisons, values, tensor=False, ties=True)
    return Targets(kind, one([]), **options)(sums.tallies, sums.histograms)[1::-1]


def every_pair(values, *, ties="kept", flip_rate=0.0):
    """One row, with each ordered pair of cells drawn once: the comparisons are their own mean."""
    records = []
    for i, j in product(range(len(values)), repeat=2):
        if values[i] != values[j] or ties == "kept":
            i, j = (i, j) if values[i] >= values[j] else (j, i)
            tie = values[i] == values[j]
            records += [(0, i, j, tie, 1 - flip_rate), (0, j, i, tie, flip_rate)]
    pairs = pd.DataFrame(records, columns=["row", "winner", "loser", "tie", "count"])
    return {"row": 0, "column": range(len(values))}, pairs, {"row": 0, "value": values}


@pytest.mark.parametrize(
    ("solver", "tolerance"), [(distributions.exact, 1e-3), (distributions.subgradient, 0.02)]
)
def test_closed_forms(solver, tolerance):
    known = one(2 + 8 * LEVELS) + one(stats.expon.ppf(LEVELS))
    known += one([1, 2, 3, 4, 5], [1, 2, 5, 8, 4]) + one([3])
    expected = [(5, 1), (0.967, -0.130), (2.667, 1), (1.5, 1.5)]
    np.testing.assert_allclose(solver(known), expected, atol=tolerance)


@pytest.mark.parametrize("size", [4, 40, 1000])
def test_rounding_does_not_choose_among_equally_good_lines(size):
    values, rng = stats.expon.ppf((np.arange(size) + 0.5) / size), np.random.default_rng(0)
    found = [distributions.exact(one(values, 1 + 1e-14 * rng.random(size))) for _ in range(20)]
    np.testing.assert_allclose(found, [found[0]] * 20, atol=1e-9)


@given(st.lists(st.dictionaries(st.integers(0, 12), st.integers(1, 3), min_size=1), max_size=15))
def test_the_exact_line_is_that_of_linprog(histograms):
    # Small whole numbers put many points on one line, where a search by anchors can stop early.
    rows = [np.array(sorted(own.items()), float).T for own in histograms]
    found = distributions.exact(sum((one(*own) for own in rows), one([])))
    for w, (v, counts) in zip(found, rows, strict=True):
        p = counts / counts.sum()
        assert deviation(w, v, p) == pytest.approx(least_deviation(v, p), abs=1e-9)


@pytest.mark.parametrize("scale", [1e-20, 1, 1e20])
def test_the_line_of_continuous_values_in_any_unit(scale):
    v = np.sort(np.random.default_rng(0).lognormal(size=200))
    p, (w,) = np.full(200, 1 / 200), distributions.exact(one(v * scale))
    assert deviation(w / scale, v, p) == pytest.approx(least_deviation(v, p))


@pytest.mark.parametrize(
    ("lam", "ties", "flip_rate"),
    [
        ("sum", "kept", 0),
        ("mean", "kept", 0),
        (-3.0, "kept", 0),
        ("sum", "dropped", 0),
        ("sum", "kept", 0.2),
    ],
)
def test_linear_targets_are_unbiased_where_the_line_is_exact(lam, ties, flip_rate):
    values = np.array([1.0, 7, 4, 4, 7, 1])
    options = {"lam": lam, "ties_dropped": ties == "dropped", "flip_rate": flip_rate}
    a, b = weights_and_sums(
        *every_pair(values, ties=ties, flip_rate=flip_rate), "linear", **options
    )
    np.testing.assert_allclose(b.data / a.data, values)


@pytest.mark.parametrize("ties", ["kept", "dropped"])
@pytest.mark.parametrize(("distinct", "tolerance"), [(6, 1e-9), (3000, 2e-3)])
def test_posterior_targets_follow_the_formula_and_binning_barely_moves_them(
    ties, distinct, tolerance
):
    rng = np.random.default_rng(0)
    v, counts = np.sort(rng.exponential(size=distinct)), rng.integers(1, 5, distinct)
    won, lost = np.array([0, 1, 3, 40, 2, 0.5]), np.array([4, 1, 0, 0, 30, 0.5])
    cells, other = np.arange(6), np.full(6, 6)
    pairs = {"winner": np.r_[cells, other], "loser": np.r_[other, cells], "count": np.r_[won, lost]}
    a, b = weights_and_sums(
        {"row": 0, "column": range(8)},
        {"row": 0, **pairs},
        {"row": 0, "value": v, "count": counts},
        "posterior",
        ties_dropped=ties == "dropped",
    )
    p = counts / counts.sum()
    f = mid_cdf(p) if ties == "kept" else np.clip((np.cumsum(p) - p) / (1 - p), 0.001, 0.999)
    q, k = p * f ** won[:, None] * (1 - f) ** lost[:, None], won + lost
    t = p @ v + (q @ v / q.sum(axis=1) - p @ v) * (k + 2) / k
    assert a.indices.tolist() == list(range(7))  # The last cell was never compared.
    np.testing.assert_allclose(a.data[:6], k / (k + 4))
    np.testing.assert_allclose(b.data[:6] / a.data[:6], t, atol=tolerance)


GENERATORS = {
    "frobenius": (lambda y: y**2 / 2, lambda y: y),
    "kullback-leibler": (lambda y: y * np.log(y) - y, np.log),
    "itakura-saito": (lambda y: -np.log(y), lambda y: -1 / y),
    "logistic": (lambda y: y * np.log(y) + (1 - y) * np.log(1 - y), lambda y: np.log(y / (1 - y))),
}


@pytest.mark.parametrize("loss", GENERATORS)
def test_the_gradient_is_that_of_the_risk_written_over_the_records(loss):
    rng, (phi, slope), lam = np.random.default_rng(0), GENERATORS[loss], 0.5
    index = pd.DataFrame([*product(range(3), range(5)), (1, 2)], columns=["row", "column"])
    pairs = pd.DataFrame(rng.integers(0, [3, 5, 5], (40, 3)), columns=["row", "winner", "loser"])
    values = pd.DataFrame({"row": np.arange(30) % 3, "value": rng.uniform(0.45, 0.55, 30)})
    a, b = weights_and_sums(index, pairs, values, "linear", lam=lam)
    ws = [distributions.exact(one(np.sort(own)))[0] for _, own in values.groupby("row").value]

    def risk(entries):
        w, h = entries[:6].reshape(3, 2), entries[6:].reshape(5, 2)
        total = 0
        for i, (y, (w1, w2)) in enumerate(zip(w @ h.T, ws, strict=True)):
            own, seen = pairs[pairs.row == i], y[index.column[index.row == i]]
            compared = (w1 - lam / 2) * slope(y[own.winner]) + (w2 - lam / 2) * slope(y[own.loser])
            total += len(seen) * (((seen - lam) * slope(seen) - phi(seen)).mean() - compared.mean())
        return total

    entries = rng.uniform(0.3, 0.6, 16)
    ((_, cells),) = CellLayout((5,), listed=True).tiles(Block(0, b, {"weights": a}))
    factors, gradient = [entries[:6].reshape(3, 2), entries[6:].reshape(5, 2)], []
    for mode in range(2):
        down, up, _ = split_gradient(divergence_of(loss), cells, factors, mode, False)
        gradient.extend((up - down).ravel())
    expected = [(risk(entries + step) - risk(entries - step)) / 2e-6 for step in 1e-6 * np.eye(16)]
    np.testing.assert_allclose(gradient, expected, atol=1e-6)
