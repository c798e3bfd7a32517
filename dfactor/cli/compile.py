"""``dfactor compile``"""

import warnings
from typing import Any

import click
import numpy as np
import pandas as pd
import scipy.sparse as sp

import dfactor


@click.command()
def compile() -> None:
    """Compile the loops that fits use most, so that no first fit has to wait for that.

    They go to NUMBA_CACHE_DIR if it is set, else beside the package, else to the user's cache.
    They serve every process that sees that folder and has this kind of CPU.
    """
    counts = np.random.default_rng(0).poisson(np.geomspace(0.02, 5, 80), (24 * 28, 80))
    with warnings.catch_warnings(action="ignore"):
        for values in (counts.astype(np.float32), counts.astype(np.float64)):
            _on_matrix(values)
            _on_matrix(sp.csr_array(values * (values > 4)))
            holed = np.where(counts == 3, np.nan, values)
            for model in (dfactor.PCA(2), dfactor.NMF(2), dfactor.NMF(2, loss=1, ridge=1)):
                model.fit(holed).impute(holed)
        hours = pd.date_range("2025-03-03", periods=len(counts), freq="h")
        flows = pd.DataFrame(counts[:, -9:], hours)
        dfactor.FlowForecaster(2).fit(flows[:-170]).update(flows[-170:]).predict(level=0.8)
        dfactor.UncoupledNMF(2, alpha=1).fit(*dfactor.uncouple(counts[:20]))
    click.echo("Compiled")


def _on_matrix(x: Any) -> None:
    for model in (
        dfactor.PCA(2, preprocess=dfactor.Preprocess(n_top_features=20)),
        dfactor.PCA(2, solver="randomized"),
        dfactor.PCA(2, solver="covariance"),
        dfactor.NMF(2),
        dfactor.NMF(2, loss="kullback-leibler"),
        dfactor.KernelPCA(2, n_landmarks=10),
    ):
        model.fit_transform(x)
    dfactor.LinearDiscriminantAnalysis().fit(x, np.arange(x.shape[0]) % 2)
    dfactor.NMFRegressor(2).fit(x, x)
