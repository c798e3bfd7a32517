"""Comparisons in random order in Zarr. No peer exists, so the rival is our multiplicative rule."""

from functools import partial

import numpy as np
import pandas as pd

import dfactor
from benchmarks import inputs
from benchmarks.case import Case, Section
from benchmarks.places import workers
from benchmarks.targets import Faster, Under
from dfactor.io.export import write_tables

PER_ROW, PER_CELL, PIECE = 50, 5, 2**20
ALPHA = 5.0


def truth(rows):
    """Factors of rank 5, with a column for every ten rows."""
    rng = np.random.default_rng(inputs.SEED)
    return rng.uniform(size=(rows, 5)), rng.uniform(size=(max(rows // 10, 2 * PER_ROW), 5))


def release(rows):
    """50 ratings a row, in whole stars, and 5 comparisons for each."""

    def write(path):
        rng, (w, h) = np.random.default_rng([inputs.SEED, 1]), truth(rows)
        seen = np.array([rng.choice(len(h), PER_ROW, replace=False) for _ in w], "i4")
        exact = 2 * np.array([h[own] @ row for own, row in zip(seen, w, strict=True)])
        stars = np.maximum(np.round(exact + rng.normal(0, 0.3, seen.shape)), 0)
        row = np.arange(rows, dtype="i4").repeat(PER_ROW)

        def comparisons():
            for start in range(0, seen.size * PER_CELL, PIECE):
                size = min(PIECE, seen.size * PER_CELL - start)
                i, (a, b) = rng.integers(0, rows, size, "i4"), rng.integers(0, PER_ROW, (2, size))
                a, b = np.where(stars[i, a] >= stars[i, b], [a, b], [b, a])
                yield pd.DataFrame({"row": i, "winner": seen[i, a], "loser": seen[i, b]})

        order = rng.permutation(seen.size)
        tables = {
            "index": pd.DataFrame({"row": row[order], "column": seen.ravel()[order]}),
            "comparisons": comparisons(),
            "values": pd.DataFrame({"row": row, "value": np.sort(stars).ravel()}),
        }
        write_tables(tables, path, overwrite=True)

    return str(inputs.made_once(f"release-{rows}.zarr", write))


def stored(rows):
    return release(rows), rows


def fit(data, **parameters):
    return dfactor.UncoupledNMF(**parameters).fit(data[0])


def with_loss_to_reach(rows):
    """The multiplicative rule runs until within 0.1% of the default's loss, or 1,500 times."""
    data = stored(rows)

    def write(path):
        goal = 1.001 * float(fit(data, alpha=ALPHA).loss_curve_[-1])
        losses = np.asarray(fit(data, alpha=ALPHA, solver="mu", tol=0, max_iter=1500).loss_curve_)
        path.write_text(str(min(np.count_nonzero(losses > goal) + 1, len(losses))))

    return *data, int(inputs.made_once(f"release-{rows}-iterations.txt", write).read_text())


def multiplicative(data):
    return fit(data, alpha=ALPHA, solver="mu", tol=0, max_iter=data[2])


def error(data, model):
    """Against the noiseless values of 100,000 random cells."""
    rng, (w, h) = np.random.default_rng(0), truth(data[1])
    i, j = rng.integers(0, len(w), 100_000), rng.integers(0, len(h), 100_000)
    exact = 2 * (w[i] * h[j]).sum(axis=1)
    return np.sqrt(np.mean((model.predict({"row": i, "column": j}) - exact) ** 2))


def on_cluster(millions):
    return Case(
        f"uncoupled-{millions}m",
        f"Uncoupled NMF from Zarr on two workers of 2 GB: {millions} million cells, "
        f"{PER_CELL * millions} million comparisons",
        partial(stored, millions * 10**6 // PER_ROW),
        {"dfactor": fit},
        "RMSE",
        error,
        (Under(12 * millions, 2000),),
        settings={"dfactor": partial(workers, 2, "2GB")},
    )


CASES = [
    on_cluster(10),
    on_cluster(5),
    Case(
        "uncoupled-solvers",
        "Uncoupled NMF to the same loss at a fixed ridge: 1 million cells, 5 million comparisons",
        partial(with_loss_to_reach, 20_000),
        {"dfactor": partial(fit, alpha=ALPHA), "dfactor, solver='mu'": multiplicative},
        "RMSE",
        error,
        (Faster(10, ("dfactor, solver='mu'",)),),
    ),
]
SECTIONS = [Section("Uncoupled NMF", CASES)]
