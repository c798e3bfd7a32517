from functools import partial
from types import SimpleNamespace

import numpy as np
from sklearn.cross_decomposition import PLSRegression

import dfactor
from benchmarks import inputs
from benchmarks.case import Case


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


def held_out_error(data, model):
    return np.linalg.norm(model.predict(data.new_x) - data.new_y) / np.linalg.norm(data.new_y)


def case(name, rows, features, targets, k, target):
    contestants = {
        "dfactor": lambda data: dfactor.NMFRegressor(k).fit(data.x, data.y),
        "scikit-learn": lambda data: PLSRegression(k, scale=False).fit(data.x, data.y),
        "ikpls": partial(ikpls, k=k),
    }
    title = f"NMF regression, {rows:,} x {targets:,} targets, {features} inputs, rank {k}"
    data = partial(load, rows, features, targets)
    return Case(name, title, data, contestants, "held-out relative error", held_out_error, target)


CASES = [case("regression", 20_000, 200, 3000, 10, "2x ikpls")]
