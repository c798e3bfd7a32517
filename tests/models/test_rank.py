import numpy as np
import pandas as pd
import pytest
import scipy.optimize
from click.testing import CliRunner

from dfactor import Preprocess, select_rank
from dfactor.cli import main
from dfactor.engine import Block
from dfactor.solvers.nmf.rank import _held_out
from tests.cells import counts, labelled, real_counts
from tests.containers import Counted, sparse_chunks
from tests.planted import ocean, parts


@pytest.mark.parametrize("k", [2, 4, 7])
def test_a_planted_rank_is_found_in_counts(k):
    found = select_rank(counts(600, 120, k, seed=k)[0], range(1, 10), n_init=3)
    assert found.rank == k
    assert found.table.stability[k] > 0.95
    assert found.table.training_error.is_monotonic_decreasing


@pytest.mark.parametrize("noise", [0, 0.2])
def test_a_planted_rank_with_weak_components(noise):
    assert select_rank(parts(300, 60, 5, noise)[0], range(2, 9), n_init=2).rank == 5


def test_on_real_cells_a_stable_rank_beats_one_that_is_barely_better():
    steps = Preprocess(n_top_features=300, scale=True, max_value=10)
    found = select_rank(real_counts(), [4, 8, 14], preprocess=steps, n_init=3)
    assert (found.table.held_out_error.idxmin(), found.rank) == (14, 8)
    assert found.table.stability[8] > 0.9 > found.table.stability[14]


def test_ranks_share_their_passes_whatever_the_chunking(scheduler, tmp_path):
    x = counts(9000, 60, 3)[0]
    source = Counted(x, tmp_path)
    found = select_rank(source.lazy((1000, -1)), range(2, 6), n_init=2)
    assert (found.rank, source.reads) == (3, 1)
    assert found.n_passes_ <= 8
    other = select_rank(sparse_chunks(x, (777, 25)), range(2, 6), n_init=2)
    pd.testing.assert_frame_equal(other.table, found.table, atol=1e-4)


def test_held_out_error_against_a_loop():
    x, h = parts(20, 12, 3, noise=0.5)
    folds, errors = np.arange(12).reshape(3, 4).T, np.zeros(20)
    for i, row in enumerate(x):
        for fold in folds:
            rest = np.setdiff1d(range(12), fold)
            w = scipy.optimize.nnls(h[:, rest].T, row[rest])[0]
            errors[i] += ((row[fold] - w @ h[:, fold]) ** 2).sum()
    _, energy, sums, products = _held_out(Block(0, x), [h], list(folds), np.ones(12, bool), 1.0)
    expected = [(x**2).sum(), errors.sum(), errors @ errors]
    np.testing.assert_allclose([energy, sums[0], products[0, 0]], expected, rtol=1e-4)


def test_land_is_left_out_and_many_gaps_are_named():
    x = np.pad(parts(300, 60, 4)[0], ((0, 9), (2, 0)), constant_values=np.nan)
    assert select_rank(x, range(2, 7), n_init=2).rank == 4
    sst = ocean()
    sst[np.arange(60) % 4 > 0, 4, 4] = np.nan
    with pytest.raises(ValueError, match="scattered gaps.*lat=50.0, lon=180.0"):
        select_rank(sst, [1, 2], n_init=2)


@pytest.mark.parametrize(("ranks", "advice"), [([2, 3], "higher"), ([6, 7], "lower")])
def test_a_choice_at_the_edge_is_flagged(ranks, advice):
    with pytest.warns(UserWarning, match=f"Try {advice} ranks"):
        select_rank(counts(300, 60, 5)[0], ranks, n_init=2)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"ranks": [3]}, "two or more"),
        ({"ranks": [0, 1]}, "ranks cannot be"),
        ({"ranks": [2, 40]}, "40 is more"),
        ({"holdout": 1.0}, "holdout cannot be"),
        ({"holdout": 1e-6, "ranks": [1, 2]}, "Too few samples"),
    ],
)
def test_bad_settings(options, cause):
    with pytest.raises(ValueError, match=cause):
        select_rank(counts(50, 20)[0], **options)


def test_from_the_command_line(tmp_path):
    cells = labelled(counts(300, 80, 3)[0])
    cells.to_zarr(tmp_path / "cells.zarr", zarr_format=2)
    options = ["--ranks", "2-4,6", "--no-preprocess-log1p", "--plot", str(tmp_path / "ranks.png")]
    done = CliRunner().invoke(main, ["rank", str(tmp_path / "cells.zarr"), *options])
    expected = select_rank(cells, [2, 3, 4, 6], preprocess=Preprocess(log1p=False))
    assert (expected.rank, expected.n_passes_) == (3, 3)
    assert repr(expected) in done.output
    assert (tmp_path / "ranks.png").read_bytes().startswith(b"\x89PNG")
    assert "is not like 2-10" in CliRunner().invoke(main, ["rank", "x", "--ranks", "a"]).output
