"""Every method and operation on NumPy arrays, small and large, in each type of number."""

import itertools
import tempfile
from functools import cache, partial
from types import SimpleNamespace

import joblib
import numpy as np

import dfactor
from benchmarks import floors, inputs
from benchmarks.case import Case, Section
from benchmarks.methods import METHODS
from benchmarks.targets import Accurate, Faster

PEER = "scikit-learn"
ROWS, COLUMNS, RANK = inputs.about(60_000), inputs.about(300), 10
TYPES = {"f4": "float32", "f8": "float64", "i2": "int16"}


def makers(method):
    return {"dfactor": method.ours} | ({PEER: method.peer} if method.peer else {})


def fitting(name, title, method, load):
    contestants = {own: partial(method.fit, make) for own, make in makers(method).items()}
    accurate = Accurate(1e-3) if method.name == "pca" else Accurate(1.0005, PEER)
    return Case(name, title, load, contestants, method.metric, method.score, (Faster(), accurate))


@cache
def fitted(name, *shape):
    method = METHODS[name]
    data = method.load(*shape)
    data.models = {own: method.fit(make, data) for own, make in makers(method).items()}
    return data


def applying(name, title, method, shape, operation, rows=None):
    def load():
        data = fitted(method.name, *shape)
        x = data.x[:rows]
        if operation == "inverse_transform":
            x = data.models["dfactor"].transform(x)
        return SimpleNamespace(x=x, models=data.models)

    contestants = {
        own: lambda data, own=own: getattr(data.models[own], operation)(data.x)
        for own in makers(method)
    }
    if operation != "inverse_transform" and shape[0] > 1000 and rows is None:
        contestants["floor: one read"] = lambda data: floors.over_tiles(data.x, np.max)
    return Case(name, f"{title}: {operation}", load, contestants, targets=(Faster(),))


def of_size(size, method, rows, columns, k, types):
    for dtype in types:
        title, shape = f"{method.title}, {TYPES[dtype]}", (rows, columns, k, dtype)
        title += f", {rows:,} rows" * (size == "large")
        name = f"{size}-{method.name}-{dtype}"
        yield fitting(f"{name}-fit", f"{title}: fit", method, partial(method.load, *shape))
        yield applying(f"{name}-apply", title, method, shape, method.applies)
    if method.name in ("pca", "nmf"):
        yield applying(f"{name}-inverse", title, method, shape, "inverse_transform")


def types_of(method, usual):
    """The dearer solvers work in one type, whatever they are given."""
    plain = method.name in ("pca", "nmf", "kernel-pca", "lda", "ica", "regression")
    return usual if plain else usual[:1]


def storing(method):
    """The peer is joblib, whose pickles have no checksums and run code when they are loaded."""
    numbers = itertools.count()

    def load():
        data = fitted(method.name, 6000, COLUMNS, RANK)
        folder = tempfile.TemporaryDirectory()
        data.models["dfactor"].save(f"{folder.name}/ours")
        joblib.dump(data.models.get(PEER), f"{folder.name}/peer")
        return SimpleNamespace(models=data.models, folder=folder)

    def new(data):
        return f"{data.folder.name}/{next(numbers)}"

    contestants = {
        "save": lambda data: data.models["dfactor"].save(new(data)),
        "load": lambda data: dfactor.load(f"{data.folder.name}/ours"),
    }
    if method.peer:
        contestants["joblib.dump"] = lambda data: joblib.dump(data.models[PEER], new(data))
        contestants["joblib.load"] = lambda data: joblib.load(f"{data.folder.name}/peer")
    return Case(f"stored-{method.name}", method.title, load, contestants)


SMALL = [
    case
    for method in METHODS.values()
    for case in of_size("small", method, 1000, 50, 5, types_of(method, ["f4", "f8"]))
]
LARGE = [
    case
    for method in METHODS.values()
    for case in of_size(
        "large", method, ROWS // method.cost, COLUMNS, RANK, types_of(method, list(TYPES))
    )
]
STORED = [storing(method) for name, method in METHODS.items() if "gaps" not in name]
SECTIONS = [
    Section("1,000 x 50, k=5", SMALL, "The target is to be no slower than the peer.", brief=True),
    Section(f"{COLUMNS} features, k={RANK}", LARGE, brief=True),
    Section(
        "Saving and loading",
        STORED,
        f"Models of {COLUMNS} features. A model is a Zarr store with "
        "checksums, which xarray opens. "
        "joblib's pickles of\nthe scikit-learn models are quicker, but loading one runs code.",
        brief=True,
    ),
]
