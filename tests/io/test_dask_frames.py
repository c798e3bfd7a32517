"""Values, index, targets and weights of a Dask DataFrame come from one run of each partition."""

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import dfactor
from dfactor import NMF, PCA, LinearDiscriminantAnalysis, NMFRegressor

RNG, FEATURES = np.random.default_rng(0), ["a", "b", "c"]
TABLE = pd.DataFrame(RNG.random((4000, 3)), columns=FEATURES).assign(
    key=RNG.permutation(4000),
    kind=lambda t: np.where(t.a + 0.2 * RNG.random(4000) > 0.6, "high", "low"),
    y=lambda t: 3 * t.a + t.c,
)


def lazy(table=TABLE, parts=5):
    return dd.from_pandas(table, npartitions=parts, sort=False)


def reordered(frame):
    """Like a shuffle, but sure to differ from run to run."""
    return frame.map_partitions(lambda part: part.sample(frac=1).reset_index(drop=True))


STEPS = {
    "merge": lambda: lazy(TABLE[["key", *FEATURES]]).merge(
        lazy(TABLE[["key", "kind", "y"]][::-1], 4)
    ),
    "shuffle": lambda: lazy().shuffle("key", ignore_index=True),
    "set_index": lambda: lazy().set_index("key"),
    "filter": lambda: (joined := STEPS["merge"]())[joined.key >= 0],
    "repartition": lambda: STEPS["shuffle"]().repartition(npartitions=7),
    "random": lambda: reordered(lazy()),
}


@pytest.mark.parametrize("step", STEPS)
def test_targets_stay_with_their_rows(step, scheduler):
    frame = STEPS[step]()
    wanted = LinearDiscriminantAnalysis().fit(TABLE[FEATURES], TABLE.kind)
    lda = LinearDiscriminantAnalysis().fit(frame[FEATURES], frame.kind)
    assert_allclose(lda.means_, wanted.means_)
    assert lda.score(frame[FEATURES], frame.kind) == wanted.score(TABLE[FEATURES], TABLE.kind)
    for y in (frame.y, frame[["y"]] + 0):
        model = NMFRegressor(alpha=0).partial_fit(frame[FEATURES], y)
        assert model.score(frame[FEATURES], y) > 0.9999


def test_weights_and_joint_tables_stay_with_their_rows():
    spoiled = RNG.random((4000, 3)) < 0.3
    x = np.outer(TABLE.a + 1, [1, 2, 3])
    wide = pd.DataFrame(np.hstack([np.where(spoiled, 99, x), ~spoiled]), columns=list("abcdef"))
    frame = reordered(lazy(wide))
    weights = frame[list("def")].rename(columns=dict(zip("def", "abc", strict=True)))
    nmf = NMF(1, ridge=0).fit(frame[FEATURES], weights=weights)
    assert_allclose(nmf.components_.iloc[0], np.array([1, 2, 3]) / 14**0.5, atol=1e-4)
    assert nmf.transform(frame[FEATURES], weights=weights).max().compute().item() < 8
    frame = reordered(lazy(pd.DataFrame(x, columns=FEATURES)))
    joint = dfactor.JointNMF(1).fit({"one": frame[["a"]], "other": frame[["b", "c"]]})
    assert joint.reconstruction_err_ < 1e-3


@pytest.mark.parametrize("x", [lambda t: t, lazy, lambda t: dd.from_pandas(t, npartitions=3)])
@pytest.mark.parametrize("y", [lambda t: t, lambda t: lazy(t, 2)])
def test_tables_of_their_own_are_matched_by_label(x, y):
    table = TABLE.set_index("key")
    model = NMFRegressor(alpha=0).fit(x(table[FEATURES]), y(table.y.sample(frac=1, random_state=0)))
    assert_allclose(model.predict(table[FEATURES]), table.y, atol=1e-3)


def test_what_cannot_be_paired_is_refused():
    joined = STEPS["merge"]()
    for y in (joined.y.compute(), joined.y.compute().to_numpy()):
        with pytest.raises(ValueError, match="no fixed order"):
            NMFRegressor().fit(joined[FEATURES], y)


@pytest.mark.parametrize("save", ["parquet", "csv"])
def test_files_without_an_index_are_paired_by_position(save, tmp_path):
    options = {"write_index": False} if save == "parquet" else {"index": False}
    getattr(lazy(), f"to_{save}")(tmp_path / "t", **options)
    frame = getattr(dd, f"read_{save}")(tmp_path / "t" / "*" if save == "csv" else tmp_path / "t")
    for y in (TABLE.y, TABLE.y.to_numpy(), frame.y):
        assert NMFRegressor(alpha=0).fit(frame[FEATURES], y).score(TABLE, TABLE.y) > 0.9999


def test_a_users_function_runs_once_for_each_partition():
    calls = []

    def note(part):
        calls.append(1)
        return part

    frame = lazy().map_partitions(note, meta=TABLE.iloc[:0])
    with dask.config.set({"dfactor.memory-limit": "400kB"}):
        NMFRegressor(loss="kullback-leibler", tol=0, max_iter=3).fit(frame[FEATURES], frame.y)
    assert len(calls) == 5


@pytest.mark.parametrize(
    ("model", "y", "method"),
    [
        (PCA(2), None, "transform"),
        (NMF(2), None, "impute"),
        (dfactor.KernelPCA(2, n_landmarks=20), None, "transform"),
        (LinearDiscriminantAnalysis(), TABLE.kind, "predict"),
        (LinearDiscriminantAnalysis(), TABLE.key % 3, "predict_proba"),
        (NMFRegressor(), TABLE.y, "predict"),
    ],
)
def test_results_are_lazy_keep_their_index_and_can_be_stored(model, y, method, tmp_path):
    apply, calls = getattr(model.fit(TABLE[FEATURES], y), method), []

    def note(part):
        calls.append(1)
        return part.sample(frac=1)[lambda own: own.index >= 800]  # The first is left empty.

    wanted = apply(TABLE[800:])
    found = apply(lazy().map_partitions(note, meta=TABLE.iloc[:0]))
    assert not calls
    model.fit(TABLE[FEATURES][:50] * 2, None if y is None else y[:50])
    (found if found.ndim == 2 else found.to_frame("y")).to_parquet(tmp_path)
    stored = pd.read_parquet(tmp_path).sort_index()
    assert stored.index.equals(wanted.index)
    pd.testing.assert_frame_equal(
        pd.DataFrame(stored.to_numpy()), pd.DataFrame(wanted.to_numpy()), check_dtype=False
    )


def test_scores_go_on_into_other_models_and_back():
    pca = PCA(3).fit(TABLE[FEATURES])
    scores = pca.transform(lazy()[FEATURES])
    assert_allclose(pca.inverse_transform(scores).compute(), TABLE[FEATURES], atol=1e-9)
    second = PCA(2).fit(scores)
    assert_allclose(second.transform(pca.transform(TABLE)), second.transform(scores).compute())


@pytest.mark.parametrize(
    "step",
    [
        lambda x: x.sample(frac=1),
        lambda x: x[x.b > 0.3],
        lambda x: x.map_partitions(lambda part: part.sort_values("a")),
        lambda x: (x - x.mean()) / x.std(),
    ],
)
def test_targets_follow_a_step_that_only_x_took(step, scheduler):
    frame = lazy()
    x = step(frame[FEATURES])
    wanted = LinearDiscriminantAnalysis().fit(x.compute()[FEATURES], TABLE.kind)
    assert_allclose(LinearDiscriminantAnalysis().fit(x, frame.kind).means_, wanted.means_)


def test_columns_are_taken_by_name_where_dask_lists_them_in_another_order():
    x = lazy(table := TABLE[["c", "a", "b"]] * [1, 5, 25])
    found, wanted = PCA(2).fit(x - x.mean()), PCA(2).fit(table)
    assert_allclose(found.transform(table - table.mean()), wanted.transform(table), atol=1e-9)


def test_rows_that_cannot_be_paired_are_refused(tmp_path):
    frame, lda = lazy(parts=1), LinearDiscriminantAnalysis()
    with pytest.raises(ValueError, match=f"lacks {(TABLE.a <= 0.1).sum()} samples"):
        lda.fit(frame[FEATURES], frame[frame.a > 0.1].kind)
    with pytest.raises(ValueError, match=f"lacks {(TABLE.a <= 0.1).sum()} samples"):
        dfactor.JointNMF(1).fit({"few": frame[frame.a > 0.1][["a"]], "all": frame[["b", "c"]]})
    with pytest.raises(ValueError, match="A shuffle or a merge"):
        lda.fit(frame.merge(TABLE[["key"]][::-1], how="right")[FEATURES], frame.kind)
    lazy().to_parquet(tmp_path, write_index=False)
    with pytest.raises(ValueError, match="has been reordered"):
        lda.fit(dd.read_parquet(tmp_path)[FEATURES], TABLE.kind.sort_values())


def test_predictions_can_be_written_to_parquet(tmp_path):
    lda = LinearDiscriminantAnalysis().fit(TABLE[FEATURES], TABLE.kind)
    lda.predict(lazy()[FEATURES]).to_frame().to_parquet(tmp_path)
    assert list(pd.read_parquet(tmp_path).prediction) == list(lda.predict(TABLE[FEATURES]))


def test_scores_do_not_replace_the_text_file_that_they_come_from(tmp_path):
    TABLE[FEATURES].to_csv(path := tmp_path / "table.csv", index=False)
    with pytest.raises(FileExistsError, match="overlaps the input"):
        dfactor.export(PCA(2).fit_transform(dd.read_csv(path)), path, overwrite=True)
    assert_allclose(pd.read_csv(path), TABLE[FEATURES])
