"""An owner releases comparisons in place of ratings, and an analyst recommends films from them.

Run ``python examples/uncoupled_ratings.py FOLDER``. The ratings are simulated.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

import dfactor


def simulate(viewers=600, films=300):
    """Whole stars from three tastes, for a fifth of the films."""
    rng = np.random.default_rng(0)
    liking = rng.dirichlet([0.5] * 3, viewers) @ rng.uniform(0.5, 5.5, (3, films))
    i, j = np.nonzero(rng.random(liking.shape) < 0.2)
    stars = np.clip(np.round(liking[i, j] + rng.normal(0, 0.4, len(i))), 1, 5)
    names = {"row": [f"viewer {own}" for own in i], "column": [f"film {own}" for own in j]}
    return pd.DataFrame(names).assign(value=stars)


def main(folder):
    # The owner keeps some ratings back, to see how much the release gives away.
    ratings = simulate()
    kept = ratings.sample(frac=0.2, random_state=0)
    released = ratings.drop(kept.index)
    store = folder / "release.zarr"
    dfactor.uncouple(released, comparisons=5).save(store, overwrite=True)

    # The analyst has the store alone.
    model = dfactor.UncoupledNMF().fit(store)
    model.save(folder / "uncoupled.zarr", overwrite=True)
    print(model.top_columns(3, rows=["viewer 0", "viewer 1"], exclude=store / "index"))

    guesses = {
        "row mean": kept.row.map(released.groupby("row").value.mean()),
        "uncoupled": model.predict(kept),
    }
    errors = {name: np.sqrt(((own - kept.value) ** 2).mean()) for name, own in guesses.items()}
    for name, error in errors.items():
        print(f"RMSE on the ratings kept back, {name}: {error:.2f} stars")
    return errors


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "."))
