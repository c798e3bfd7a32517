"""The kernels against slow references that follow the equations."""

import numpy as np
import pytest
import scipy.optimize

from dfactor.forecast import factors, lagged
from dfactor.forecast.profiles import DAILY, LAST_WEEK, WEEKLY, Days, carry_size, roll
from dfactor.ops import grams

PER_DAY, ROWS, REACH = 4, 600, 6


@pytest.fixture
def series():
    rng = np.random.default_rng(0)
    y = rng.gamma(2, size=(2, ROWS)).astype("f4")
    y[:, 40:][rng.random((2, ROWS - 40)) < 0.2] = np.nan
    weekday = (np.arange(ROWS + REACH) + 1) // PER_DAY % 7
    return y, Days(weekday, 1 * (weekday > 4), 1, PER_DAY), np.zeros((2, carry_size(PER_DAY)))


@pytest.mark.parametrize("lag", [1, 2])
def test_profiles_are_weighted_means_of_earlier_days(series, lag):
    y, days, blank = series
    ahead = roll(y, blank, days)[0].ahead[0, lag - 1]
    for t in range(60, ROWS + PER_DAY, 7):
        earlier = np.arange(t - lag * PER_DAY, -1, -PER_DAY)
        for profile, kind in ((DAILY, days.off), (WEEKLY, days.weekday)):
            values = y[0, earlier[kind[earlier] == kind[t]]]
            seen, weights = np.isfinite(values), 0.8 ** np.arange(len(values))
            assert ahead[profile, t] == pytest.approx(
                np.average(values[seen], None, weights[seen]), 1e-5
            )
        assert ahead[LAST_WEEK, t] == values[seen][0]


def test_a_carry_continues_exactly(series):
    y, days, blank = series
    whole, carry = roll(y, blank, days, 203)
    later = Days(days.weekday[203:], days.off[203:], 204 % PER_DAY, PER_DAY)
    assert np.array_equal(roll(y[:, 203:], carry, later)[0].now, whole.now[:, :, 203:])


def test_moments_are_products_over_the_observed_targets(series):
    y, days, blank = series
    rng, signals, leads = np.random.default_rng(1), roll(y, blank, days)[0], np.array([1, 6])
    gates, factors = rng.random((2, ROWS + REACH), "f4"), rng.random((2, 3, ROWS), "f4")
    drivers = lagged.Drivers(leads, PER_DAY, gates, factors, 0)
    sums, counts = lagged.moments(signals, drivers, 0, ROWS)
    for k, lead in enumerate(leads):
        rows = lagged.features(signals, drivers, k, ROWS - lead)[1].astype(float)
        assert rows.min() >= 0
        rows[-1] = y[1, lead:]
        rows = rows[:, 7 * PER_DAY :]
        rows = rows[:, np.isfinite(rows[-1])]
        np.testing.assert_allclose(sums[1, k], rows @ rows.T, rtol=1e-5)
        assert counts[1, k] == rows.shape[1]


def test_coefficients_solve_the_penalised_problem():
    rng = np.random.default_rng(2)
    x, pooled = rng.random((80, 6)), rng.random(4)
    rows = np.c_[x, x @ [1, -1, 0.5, 0, 2, -1] + 1]
    found = factors.solve(rows.T @ rows, pooled, np.zeros(6), 500)
    roots = np.linalg.norm(x, axis=0) * np.sqrt([0.1] * 4 + [factors.RIDGE] * 2)
    target = np.r_[rows[:, -1], roots * np.r_[pooled, 0, 0]]
    np.testing.assert_allclose(found, scipy.optimize.nnls(np.r_[x, np.diag(roots)], target)[0])

    small = np.c_[x[:, :4], x[:, 4:] @ [2, 3], rows[:, -1]]
    packed = factors.collapsed(rows.T @ rows, np.array([2.0, 3]))
    np.testing.assert_allclose(grams.unpacked(packed), small.T @ small)
