import runpy
from functools import cache
from pathlib import Path

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import stats
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning, NotFittedError

import dfactor
from dfactor import UncoupledNMF, UncoupledNTF
from dfactor.records.release import TABLES
from dfactor.records.uncouple import Release
from dfactor.solvers.nmf.weighted import sample
from tests.memory import peak_growth
from tests.tables import TABLE_FORMS, dataset

QUICK = {"alpha": 0.1, "tol": 0, "max_iter": 8}


@cache
def ratings(shape=(60, 40), draw="uniform"):
    """Training and held-out cells of a product of rank 3, with text for the rows' ids."""
    rng = np.random.default_rng(0)
    codes = np.nonzero(rng.random(shape) < 0.5)
    terms = [getattr(rng, draw)(size=(n, 3))[own] for n, own in zip(shape, codes, strict=True)]
    frame = pd.DataFrame(dict(zip(["row", "column", "day"], codes, strict=False)))
    frame = frame.assign(row=frame.row.map("{:03}".format), value=np.prod(terms, 0).sum(axis=1))
    held_out = rng.random(len(frame)) < 0.2
    return frame[~held_out], frame[held_out]


@cache
def release(**options):
    return dfactor.uncouple(ratings()[0], 10, random_state=0, **options)


@cache
def fitted():
    return UncoupledNMF(3, **QUICK).fit(*release())


def gain(model, train, test):
    """The held-out RMSE as a share of that of the rows' means."""
    means = test.row.map(train.groupby("row").value.mean())
    return np.linalg.norm(model.predict(test) - test.value) / np.linalg.norm(means - test.value)


def assert_same(model, other, tolerance=1e-7):
    cells = ratings()[1]
    np.testing.assert_allclose(model.predict(cells), other.predict(cells), atol=tolerance)


def test_the_defaults_recover_planted_values_and_beat_the_line_on_skewed_ones():
    train, test = ratings((300, 200), "exponential")
    tables = dfactor.uncouple(train, 20)
    posterior, linear = (UncoupledNMF(targets=own).fit(*tables) for own in ("posterior", "linear"))
    assert gain(posterior, train, test) < 0.3
    assert 0.3 < gain(linear, train, test) < 0.65


@pytest.mark.parametrize("targets", ["posterior", "linear"])
@pytest.mark.parametrize("loss", ["frobenius", "kullback-leibler", "itakura-saito", "logistic"])
def test_every_loss_falls_and_beats_the_row_mean(loss, targets):
    train, test = (own.assign(value=own.value / 2.2) for own in ratings())
    model = UncoupledNMF(3, loss=loss, targets=targets).fit(*dfactor.uncouple(train, 20))
    assert (np.diff(model.loss_curve_) <= 1e-9).all()
    assert gain(model, train, test) < (0.7 if loss == "itakura-saito" else 0.5)


def test_the_solvers_agree_and_least_squares_needs_far_fewer_iterations():
    options = {"targets": "linear", "scale_rows": False, "alpha": 0.5, "tol": 0, "max_iter": 600}
    losses = {
        solver: UncoupledNMF(3, solver=solver, **options).fit(*release()).loss_curve_.to_numpy()
        for solver in ("auto", "als", "mu", "pg")
    }
    goal = 1.002 * losses["als"][-1]
    assert all(own[-1] < goal for own in losses.values())
    assert 10 * (losses["auto"] > goal).sum() < (losses["mu"] > goal).sum()


def test_flipped_comparisons_still_beat_the_row_mean_and_knowing_the_rate_helps():
    unaware, aware = (
        gain(UncoupledNMF(3, flip_rate=own).fit(*release(flip_rate=0.1)), *ratings())
        for own in (0.0, 0.1)
    )
    assert aware < unaware < 0.6


@pytest.mark.parametrize("kind", TABLE_FORMS)
def test_any_form_and_order_of_records_gives_the_same_fit(kind, scheduler, tmp_path):
    tables = [
        TABLE_FORMS[kind](own.sample(frac=1, random_state=0), tmp_path / name)
        for name, own in zip(TABLES, release(), strict=True)
    ]
    with dask.config.set({"dfactor.memory-limit": "1MB"}):
        assert_same(UncoupledNMF(3, **QUICK).fit(*tables), fitted())


def test_counts_and_marked_ties_stand_for_their_records():
    index, pairs, values = dfactor.uncouple(ratings()[0].round(1), 5)
    ties, wins = pairs[pairs.tie].assign(count=0.5), pairs[~pairs.tie].value_counts().reset_index()
    halves = pd.concat([wins, ties, ties.rename(columns={"winner": "loser", "loser": "winner"})])
    raw = values.loc[values.index.repeat(values["count"]), ["row", "value"]]
    words = pairs.assign(tie=pairs.tie.map({True: "TRUE", False: None}))
    assert_same(
        UncoupledNMF(3, **QUICK).fit(index, words, values),
        UncoupledNMF(3, **QUICK).fit(index, halves.drop(columns="tie"), raw),
    )


def test_compared_cells_that_the_index_lacks_are_added():
    index, pairs, values = release()
    model = UncoupledNMF(3, targets="linear", **QUICK)
    lacking = index[(index.row != "005") & (index.column != 7)]
    assert_same(clone(model).fit(lacking, pairs, values), model.fit(index, pairs, values))


def test_a_row_without_comparisons_is_left_out_and_then_gets_its_mean():
    index, pairs, values = release()
    pairs = pairs[pairs.row != "059"]
    model = UncoupledNMF(3, clip=False, **QUICK).fit(index, pairs, values)
    without = clone(model).fit(index[index.row != "059"], pairs, values[values.row != "059"])
    np.testing.assert_allclose(model.components_, without.components_, atol=1e-7)
    own = ratings()[0].query("row == '059'")
    assert model.predict(own).mean() == pytest.approx(own.value.mean())
    assert np.ptp(model.row_factors_.loc["059"]) == 0


def test_a_row_without_values_gets_the_pooled_distribution():
    index, pairs, values = dfactor.uncouple(ratings()[0].round(1), 5)
    others = values[values.row != "003"]
    none = values.assign(count=values["count"] * (values.row != "003"))
    assert_same(
        UncoupledNMF(3, **QUICK).fit(index, pairs, none),
        UncoupledNMF(3, **QUICK).fit(index, pairs, pd.concat([others, others.assign(row="003")])),
    )


def test_known_distributions():
    index, pairs, _ = release()
    model = UncoupledNMF(3, **QUICK).fit(index, pairs, stats.uniform(2, 8))
    np.testing.assert_allclose(model.w_, [[5, 1]] * 60)
    stars = stats.rv_discrete(values=([1, 2, 3, 4, 5], np.array([1, 2, 5, 8, 4]) / 20))
    known = {"000": stats.expon(), "001": stars, "002": stats.Uniform(a=2, b=10)}
    found = model.fit(index, pairs, known).w_
    np.testing.assert_allclose(found[:3], [(0.967, -0.13), (2.667, 1), (5, 1)], atol=1e-3)
    assert list(found.columns) == ["w1", "w2"]


@pytest.mark.parametrize("unit", [1e-20, 1e20])
def test_units_do_not_matter(unit):
    (index, pairs, values), cells = release(), ratings()[1]
    scaled = UncoupledNMF(3).fit(index, pairs, values.assign(value=values.value * unit))
    plain = UncoupledNMF(3).fit(index, pairs, values)
    np.testing.assert_allclose(scaled.predict(cells) / unit, plain.predict(cells), atol=1e-6)


def test_a_ridge_chosen_on_a_sample_is_as_good_and_takes_few_passes(monkeypatch):
    train, test = ratings((1500, 40))
    tables = dfactor.uncouple(train, 2)
    copied = UncoupledNMF(3).fit(*tables)
    monkeypatch.setattr(sample, "_SMALL_CELLS", 0)
    whole = UncoupledNMF(3).fit(*tables)
    assert copied.alpha_ == pytest.approx(whole.alpha_)
    assert copied.n_passes_ < whole.n_passes_ / 2
    monkeypatch.setattr(sample, "_CELLS", 8000)
    monkeypatch.setattr(sample, "_ROWS", 100)
    sampled = UncoupledNMF(3).fit(*tables)
    assert gain(sampled, train, test) < 1.03 * gain(whole, train, test)
    assert sampled.n_passes_ <= sampled.n_iter_ + 10 < whole.n_passes_ / 2


def test_stopping():
    loose, tight = (
        UncoupledNMF(3, alpha=0.1, tol=0, change_tol=own).fit(*release()) for own in (0.05, 0.005)
    )
    assert loose.n_iter_ < tight.n_iter_ < 500
    with pytest.warns(ConvergenceWarning, match="max_iter=2"):
        UncoupledNMF(3, alpha=0.1, max_iter=2).fit(*release())


def test_predictions_keep_the_order_and_kind_of_the_cells(tmp_path):
    model, cells = fitted(), ratings()[1].sample(frac=1, random_state=0)
    matrix = (model.row_factors_ @ model.components_).clip(*ratings()[0].value.agg(["min", "max"]))
    expected = matrix.stack().loc[pd.MultiIndex.from_frame(cells[["row", "column"]])]
    for kind, form in TABLE_FORMS.items():
        table = form(cells.reset_index(drop=True), tmp_path / "cells")
        np.testing.assert_allclose(np.asarray(model.predict(table)), expected, err_msg=kind)
    assert model.predict(cells).index.equals(cells.index)
    assert isinstance(model.predict(dd.from_pandas(cells, 2)), dd.Series)
    assert model.predict(dataset(cells).chunk(100)).chunks
    assert model.predict(cells.iloc[:0]).empty


def test_top_columns():
    model, index = UncoupledNMF(3, clip=False, **QUICK).fit(*release()), release().index
    scores = (model.row_factors_ @ model.components_).stack()
    unseen = scores.drop(pd.MultiIndex.from_frame(index))
    top = model.top_columns(3, exclude=index)
    expected = unseen.groupby("row", group_keys=False).nlargest(3)
    assert list(zip(top.row, top.column, strict=True)) == expected.index.tolist()
    np.testing.assert_allclose(top.prediction, expected)
    everything = model.top_columns(99, rows="007", exclude=index)
    assert everything["rank"].tolist() == list(range(1, len(unseen["007"]) + 1))
    assert model.top_columns(1, rows=["009", "002"]).column.tolist() == [
        scores[own].idxmax() for own in ("009", "002")
    ]


def test_a_tensor_is_recovered_the_same_from_a_store(scheduler, tmp_path):
    train, test = ratings((30, 20, 10))
    tables = dfactor.uncouple(train, 20, column=["column", "day"])
    tables.save(tmp_path / "release.zarr")
    model = UncoupledNTF(3, alpha=0.05, tol=0, max_iter=20).fit(tmp_path / "release.zarr")
    assert gain(model, train, test) < 0.2
    np.testing.assert_allclose(model.predict(test), clone(model).fit(*tables).predict(test))
    assert [own.dims[0] for own in model.factors_] == ["row", "column", "day"]
    best = xr.dot(*model.factors_, dim="component").sel(row="004").argmax(...)
    top = model.top_columns(1, rows=["004"])
    assert (top.column[0], top.day[0]) == (best["column"], best["day"])


@pytest.mark.parametrize("tensor", [False, True])
def test_save_and_load(tensor, tmp_path):
    train, test = ratings((10, 8, 6))
    days = pd.to_datetime(np.arange(6), unit="D")
    train, test = (own.assign(day=days[own.day]) for own in (train, test))
    tables = dfactor.uncouple(train, column=["day", "column"] if tensor else "column")
    model = (UncoupledNTF if tensor else UncoupledNMF)(2, **QUICK).fit(*tables)
    model.save(tmp_path / "model.zarr")
    loaded = dfactor.load(tmp_path / "model.zarr")
    assert loaded.get_params() == model.get_params()
    pd.testing.assert_series_equal(loaded.predict(test), model.predict(test))
    pd.testing.assert_frame_equal(loaded.top_columns(2), model.top_columns(2))
    xr.testing.assert_identical(loaded.to_dataset(), model.to_dataset())


def test_a_checkpoint_is_replayed(tmp_path):
    release().save(tmp_path / "release.zarr")
    for _ in range(2):
        model = UncoupledNMF(3, **QUICK).fit(tmp_path / "release.zarr", checkpoint=tmp_path / "at")
        assert_same(model, fitted())


def test_memory_stays_under_the_limit_on_records_that_are_larger(tmp_path):
    rng, pieces, length = np.random.default_rng(0), 16, 2**19
    pairs = rng.integers(0, [2000, 100, 100], (length, 3))
    frame = pd.DataFrame(pairs, columns=["row", "winner", "loser"])
    index = frame[:1000].rename(columns={"winner": "column"})
    tables = Release(index, iter([frame] * pieces), index.assign(value=1))
    tables.save(tmp_path / "large.zarr")
    release().save(tmp_path / "small.zarr")
    fit = "dfactor.UncoupledNMF(2, alpha=1, tol=0, max_iter=2).fit('{}')"
    growth = peak_growth(
        "import dask, dfactor; dask.config.set({'dfactor.memory-limit': '100MB'}); "
        + fit.format(tmp_path / "small.zarr"),
        fit.format(tmp_path / "large.zarr"),
    )
    assert growth < 100e6 < pieces * pairs.nbytes / 2


@pytest.mark.parametrize(
    ("parameters", "change", "message"),
    [
        (
            {},
            lambda i, c, v: (i, c.drop(columns="loser"), v),
            "comparisons lacks the column 'loser'",
        ),
        ({}, lambda i, c, v: (i.drop(columns="column"), c, v), "index lacks the column 'column'"),
        ({}, lambda i, c, v: (i, c, v.assign(value=-2)), "negative value.*row=000, value=-2"),
        ({}, lambda i, c, v: (i, c, v.assign(value=np.inf)), "finite numbers"),
        ({}, lambda i, c, v: (i, c.assign(count=-1), v), "'count' has a negative value"),
        ({}, lambda i, c, v: (i, c.assign(tie="maybe"), v), "true or false.*tie=maybe"),
        ({}, lambda i, c, v: (i, c.iloc[:0], v), "no comparisons"),
        ({}, lambda i, c, v: (i, c.assign(count=0), v), "no comparisons"),
        ({}, lambda i, c, v: (i, c, v.iloc[:0]), "no values"),
        ({}, lambda i, c, v: (i, c, v.assign(value=0)), "Every value of the data is zero"),
        ({}, lambda i, c, v: (i, c, v.assign(row="u" + v.row)), "No row of .* values, such as 'u0"),
        ({}, lambda i, c, v: (i.assign(column=-1), c, v), "No column of the comparisons"),
        ({}, lambda i, c, v: (i, c), "Give the values"),
        ({}, lambda i, c, v: (i, c, stats.norm()), "reaches a negative value"),
        ({}, lambda i, c, v: (i, c, stats.expon([1, 2])), "arrays as parameters"),
        ({}, lambda i, c, v: (i, c, {"000": stats.expon(), "001": 3}), "row '001' must be"),
        ({}, lambda i, c, v: (i, c.assign(winner_day=1, loser_day=1), v), "use UncoupledNTF"),
        ({"loss": "logistic"}, lambda *same: same, "from 0 to 1, not .*see row=0"),
        ({"loss": "itakura-saito"}, lambda i, c, v: (i, c, v.round()), "above 0, not 0; see row"),
        ({"ties": "dropped"}, lambda *same: same, "said to be dropped"),
        ({"ties": "dropped", "targets": "linear", "lam": 1}, lambda *same: same, "lam='sum'"),
        ({"solver": "als", "loss": 1}, lambda *same: same, "only loss='frobenius'"),
        ({"targets": "true"}, lambda *same: same, "targets cannot be 'true'"),
    ],
)
def test_bad_input_is_named(parameters, change, message):
    with pytest.raises(ValueError, match=message):
        UncoupledNMF(**parameters).fit(*change(*release()))


def test_bad_use_is_named():
    with pytest.raises(ValueError, match="Unknown ids in the column 'column': 99"):
        fitted().predict({"row": ["001"], "column": [99]})
    with pytest.raises(ValueError, match="Unknown ids in the column 'row': 'eve'"):
        fitted().top_columns(rows=["eve"])
    with pytest.raises(ValueError, match="winner_NAME"):
        UncoupledNTF().fit(*release())
    with pytest.raises(NotFittedError):
        UncoupledNMF().predict(release().index)


def test_the_example_beats_the_row_mean(tmp_path):
    example = runpy.run_path(Path(__file__).parents[2] / "examples" / "uncoupled_ratings.py")
    errors = example["main"](tmp_path)
    assert errors["uncoupled"] < 0.8 * errors["row mean"]
