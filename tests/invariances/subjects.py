"""Every estimator in `METHODS` with each of its solvers, as a function from a matrix to a result.

Nothing here names a method. What one takes and gives is read from its signature and its tags.
"""

import inspect
from dataclasses import dataclass, field
from typing import Literal, get_args, get_origin, get_type_hints

import numpy as np
import pandas as pd
from sklearn.base import is_classifier, is_regressor
from sklearn.utils import get_tags

import dfactor
from dfactor.models import METHODS
from tests.containers import values

N, P, RANK = 336, 24, 3
CHOICES = ("solver", "algorithm", "loss", "objective", "criterion", "targets", "kernel")


def _planted():
    """Shares of three parts, each with features of its own, so that every method finds them."""
    rng = np.random.default_rng(0)
    w = rng.gamma(0.5, size=(N, RANK)) * [3, 2, 1] * (rng.random((N, RANK)) < 0.7) + 0.02
    h = (np.arange(P) % RANK == np.arange(RANK)[:, None]) * rng.uniform(0.5, 1.5, P) + 0.03
    scale = 0.8 / (w @ h).max()
    x = (w @ h) * scale * rng.uniform(0.98, 1.02, (N, P))
    targets = w @ rng.gamma(1, size=(RANK, 6)) + 1
    classes = np.argmax(w / w.mean(axis=0) + rng.normal(size=w.shape), axis=1)
    return x, w @ h * scale, w, targets * rng.uniform(0.98, 1.02, targets.shape), classes


X, TRUTH, SOURCES, TARGETS, CLASSES = _planted()


@dataclass(frozen=True)
class Subject:
    name: str
    options: dict = field(default_factory=dict)

    def __str__(self):
        return "-".join([self.name, *map(str, self.options.values())])

    @property
    def kind(self):
        return METHODS[self.name].estimator()

    @property
    def parameters(self):
        return inspect.signature(self.kind).parameters

    @property
    def takes(self):
        """The name of fit's first argument: X, Y for flows, or index for comparisons."""
        return list(inspect.signature(self.kind.fit).parameters)[1]

    @property
    def supervised(self):
        return is_classifier(self.model()) or is_regressor(self.model())

    @property
    def centres(self):
        """Whether it has no use for the zero of a feature."""
        signed = (
            not get_tags(self.model()).input_tags.positive_only and "loss" not in self.parameters
        )
        return self.takes == "X" and (is_regressor(self.model()) or signed)

    @property
    def tolerance(self):
        """Of a result's spread. Plain gradient and multiplicative steps stop further off."""
        slow = {"mu", "pg", "infomax", "logistic", "reconstruction"} & set(self.options.values())
        return 0.05 if slow else 0.01

    def model(self, **more):
        rank = {"n_components": RANK} if "n_components" in self.parameters else {}
        model = self.kind(**rank | self.options | more)
        return model.set_params(n_components=None) if rank and is_classifier(model) else model

    def targets(self, rows=slice(None)):
        if not is_regressor(self.model()):
            return CLASSES[rows] if self.supervised else None
        return (TARGETS / TARGETS.max() if "logistic" in self.options.values() else TARGETS)[rows]

    def result(self, x, rows=slice(None), **more):
        """A row for each row of `x`, which has the samples `rows`."""
        model = self.model(**more)
        if self.takes == "index":
            return self._from_comparisons(model, x)
        if self.takes == "Y":
            return self._forecast(model, x)
        return answer(model.fit(x, self.targets(rows)), x)

    def _from_comparisons(self, model, x):
        shape = (len(x), 4, -1) if model._tensor else x.shape
        release = dfactor.uncouple(x.reshape(shape), 10, random_state=0)
        return model.fit(*release).predict(release.index).to_numpy().reshape(x.shape)

    def _forecast(self, model, x):
        hours = pd.date_range("2025-03-03", periods=2 * len(x), freq="h")
        return model.fit(pd.DataFrame(np.vstack([x, x]), hours)).predict().to_numpy()


def answer(model, x):
    """All that a fitted model makes of `x`, in a form that signs and order do not change."""
    for method in ("predict_proba", "predict" if is_regressor(model) else ""):
        if hasattr(model, method):
            return values(getattr(model, method)(x))
    scores = values(model.transform(x))
    # Each column is signed by its skew, and all are in the order of their correlation with a part.
    scores = scores * np.sign(((scores - scores.mean(axis=0)) ** 3).sum(axis=0))
    return scores[:, np.argsort(-((scores / scores.std(axis=0)) ** 4).mean(axis=0))]


def _choices(annotation):
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [own for part in get_args(annotation) for own in _choices(part)]


def _subjects():
    for name, method in METHODS.items():
        hints, default = get_type_hints(method.estimator()), method.estimator()()
        yield Subject(name)
        for parameter in (own for own in CHOICES if own in hints):
            others = set(_choices(hints[parameter])) - {getattr(default, parameter)}
            yield from (Subject(name, {parameter: choice}) for choice in sorted(others))


SUBJECTS = list(_subjects())
