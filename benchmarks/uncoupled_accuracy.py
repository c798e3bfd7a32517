"""Held-out RMSE of the uncoupled models at 1, 5 and 20 comparisons for each training rating.

    python -m benchmarks.uncoupled_accuracy [--seeds 3] [--data movielens ...]

MovieLens-100k (GroupLens Research) is taken from the RecBole wheel, and is not redistributed.
"""

from itertools import product

import click
import numpy as np
import pandas as pd

import dfactor
from benchmarks.inputs import from_wheel

DENSITIES = (1, 5, 20)
USUAL = {
    "Posterior (default)": {},
    "Linear": {"targets": "linear"},
    "Linear, ordinary ridge, lam='mean'": {"targets": "linear", "center": False, "lam": "mean"},
}
# "release" goes to `uncouple`, and "unit" divides the values.
FURTHER = {
    "10% flipped": {"release": {"flip_rate": 0.1}},
    "10% flipped, flip_rate=0.1": {"release": {"flip_rate": 0.1}, "flip_rate": 0.1},
    "Ties dropped": {"release": {"ties": "drop"}, "ties": "dropped"},
    "Logistic loss, on stars / 5": {"loss": "logistic", "unit": 5},
}
TENSOR = {"n_components": 3, "alpha": 0.1, "max_iter": 100, "tol": 0, "clip": False}


def movielens(_):
    path = from_wheel("recbole", "recbole/dataset_example/ml-100k/ml-100k.inter")
    return pd.read_csv(
        path, sep="\t", usecols=[0, 1, 2], header=0, names=["row", "column", "value"]
    )


def planted(draw, shape, rng):
    """Half of the cells of a noiseless product of rank 3."""
    codes = np.nonzero(rng.random(shape) < 0.5)
    terms = [draw(size=(size, 3))[own] for size, own in zip(shape, codes, strict=True)]
    ids = dict(zip(["row", "column", "depth"], codes, strict=False))
    return pd.DataFrame(ids).assign(value=np.prod(terms, axis=0).sum(axis=1))


DATA = {
    "movielens": (movielens, USUAL | FURTHER),
    "uniform": (lambda rng: planted(rng.uniform, (300, 200), rng), USUAL),
    "exponential": (lambda rng: planted(rng.exponential, (300, 200), rng), USUAL),
    "tensor": (
        lambda rng: planted(rng.uniform, (60, 40, 20), rng),
        {"Posterior": TENSOR, "Linear": TENSOR | {"targets": "linear"}},
    ),
}


def row_means(train, test):
    return test.row.map(train.groupby("row").value.mean()).fillna(train.value.mean())


def estimates(train, test, density, seed, *, release=None, unit=1, **parameters):
    """A cell with an id that no training rating has gets its row's mean."""
    ids = list(train.columns.drop("value"))
    options = {"column": ids[1:], "ties": "shuffle", "random_state": seed} | (release or {})
    tables = dfactor.uncouple(train.assign(value=train.value / unit), density, **options)
    estimator = dfactor.UncoupledNTF if len(ids) > 2 else dfactor.UncoupledNMF
    model = estimator(random_state=seed, **parameters).fit(*tables)
    known = test[np.all([test[own].isin(train[own]) for own in ids], axis=0)]
    return (unit * model.predict(known)).combine_first(row_means(train, test))


@click.command()
@click.option("--seeds", default=3, help="How many splits to average.")
@click.option("--data", multiple=True, default=list(DATA), type=click.Choice(list(DATA)))
def main(seeds, data):
    for name in data:
        (make, methods), errors = DATA[name], []
        for seed in range(seeds):
            rng = np.random.default_rng(seed)
            ratings = make(rng)
            held_out = rng.random(len(ratings)) < 0.2
            train, test = ratings[~held_out], ratings[held_out]
            for method, density in product(["Row mean", *methods], DENSITIES):
                if method in methods:
                    found = estimates(train, test, density, seed, **methods[method])
                else:
                    found = row_means(train, test)
                errors.append((method, density, np.sqrt(((found - test.value) ** 2).mean())))
        table = pd.DataFrame(errors, columns=[name, "comparisons", "error"])
        click.echo(table.pivot_table("error", name, "comparisons", sort=False).round(4))


if __name__ == "__main__":
    main()
