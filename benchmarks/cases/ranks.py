"""PCA and NMF from rank 2 to 100, and each method that suits it on real data."""

from functools import partial
from types import SimpleNamespace

import numpy as np
from sklearn.datasets import load_digits

from benchmarks import inputs
from benchmarks.case import Section
from benchmarks.cases.methods import applying, fitting
from benchmarks.methods import METHODS

DENSE = {
    "pca": (inputs.about(10_000), inputs.about(3000)),
    "nmf": (inputs.about(8000), inputs.about(400)),
}
SPARSE = inputs.about(10_000, 1000), inputs.about(3000)


def given(load, k):
    return SimpleNamespace(x=load(), k=k)


def case(method, name, title, load, k):
    own = METHODS[method]
    return fitting(
        f"{name}-{method}-{k}", f"{own.title}, {title}, k={k}", own, partial(given, load, k)
    )


RANKS = [
    case(method, f"rank-{kind}", f"{kind} {shape[0]:,} x {shape[1]:,}", load, k)
    for method, dense in DENSE.items()
    for kind, shape, load in [
        ("dense", dense, partial(inputs.dense_rows, 0, *dense)),
        ("CSR", SPARSE, partial(inputs.counts, *SPARSE, 300)),
    ]
    for k in (2, 8, 30, 100)
]
RANKS += [applying("rank-nmf-apply", "NMF, k=80", METHODS["nmf"], (5000, 300, 80), "transform")]
REAL = [
    *(
        case(own, "real-mnist", "MNIST", inputs.mnist, k)
        for own, k in [("pca", 40), ("nmf", 7), ("nmf", 80)]
    ),
    case("nmf", "real-mnist", "MNIST as uint8", lambda: inputs.mnist().astype(np.uint8), 35),
    *(case(own, "real-mnist", "MNIST", inputs.mnist, 12) for own in ("kl", "kernel-pca")),
    *(
        case(own, "real-cells", "559 cells", inputs.real_cells, k)
        for own, k in [("pca", 30), ("nmf", 4), ("nmf", 25), ("kl", 6)]
    ),
    *(
        case(own, "real-digits", "digits", lambda: load_digits().data, 16)
        for own in ("pca", "nmf", "kl", "kernel-pca")
    ),
]
SECTIONS = [
    Section("Ranks", RANKS, brief=True),
    Section(
        "Real data",
        REAL,
        brief=True,
    ),
]
