from functools import partial
from types import SimpleNamespace

import numpy as np
from sklearn.cross_decomposition import PLSRegression

import dfactor
from benchmarks import floors, inputs
from benchmarks.case import Case, Section
from benchmarks.scores import relative_error
from benchmarks.targets import Accurate, Faster


def load(rows, features, targets):
    """Inputs and targets are noisy mixtures of the same hidden parts. A tenth more is held out."""
    both = inputs.dense(rows + rows // 10, features + targets)
    x, y = (np.ascontiguousarray(part) for part in np.hsplit(both, [features]))
    return SimpleNamespace(x=x[:rows], y=y[:rows], new_x=x[rows:], new_y=y[rows:])


def ikpls(data, k):
    """At its fastest for this shape: the algorithm that works on X'X, in float32."""
    from ikpls.numpy import PLS

    model = PLS(algorithm=2, scale_X=False, scale_Y=False, dtype=np.float32)
    model.fit(data.x, data.y, k)
    return SimpleNamespace(predict=partial(model.predict, n_components=k))


def products(data):
    x, y = data.x, data.y
    floors.on_all_cores(
        lambda own: [(x[a].T @ x[a], x[a].T @ y[a]) for a in own],
        [slice(10_000), slice(10_000, None)],
    )


CASE = Case(
    "regression",
    "NMF regression, 20,000 x 3,000 targets, 200 inputs, rank 10",
    partial(load, 20_000, 200, 3000),
    {
        "dfactor": lambda data: dfactor.NMFRegressor(10).fit(data.x, data.y),
        "scikit-learn": lambda data: PLSRegression(10, scale=False).fit(data.x, data.y),
        "ikpls": partial(ikpls, k=10),
        "floor: X'X and X'Y": products,
    },
    "held-out relative error",
    lambda data, model: relative_error(model.predict(data.new_x), data.new_y),
    (Faster(2, ("ikpls",)), Accurate(1.0005, "ikpls")),
)
SECTIONS = [Section("Regression", [CASE])]
