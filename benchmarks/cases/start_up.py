"""What a new process costs: imports, loading compiled code, and compiling it on a new install."""

from functools import partial

from benchmarks import inputs
from benchmarks.case import Case, Section
from benchmarks.places import python, shell
from benchmarks.targets import Faster, Under

_DATA = (
    "import numpy as np, scipy.sparse as sp; x = np.random.default_rng(0).random((1000, 50), 'f')"
)
FITS = {
    "PCA": ("PCA(5).fit(x)", "PCA(5).fit(x)"),
    "Sparse PCA": (
        "PCA(5).fit(sp.csr_array(x * (x > 0.9)))",
        "PCA(5).fit(sp.csr_array(x * (x > 0.9)))",
    ),
    "NMF": ("NMF(5).fit(x)", "NMF(5).fit(x)"),
    "KL NMF": ("NMF(5, loss=1).fit(x)", "NMF(5, beta_loss=1, solver='mu').fit(x)"),
}


def fit(title, ours, theirs):
    ours, theirs = (
        f"{_DATA}; import dfactor as own; own.{ours}",
        f"{_DATA}; import sklearn.decomposition as own; own.{theirs}",
    )
    contestants = {
        "dfactor": lambda _: python("-c", ours),
        "dfactor, newly installed": lambda _: python("-c", ours, cold=True),
        "scikit-learn": lambda _: python("-c", theirs),
    }
    name = f"start-{title.lower().replace(' ', '-')}"
    return Case(name, f"{title} in Python", lambda: None, contestants, targets=(Faster(),))


def command(name, line, *targets):
    contestants = {"dfactor": lambda path: shell(*line.replace("INPUT", path).split())}
    return Case(
        f"start-shell-{name}",
        f"`dfactor {line}`",
        partial(inputs.dense_store, 1000, 50),
        contestants,
        targets=targets,
    )


CASES = [
    *(fit(title, *own) for title, own in FITS.items()),
    command("help", "--help", Under(1)),
    command("pca", "fit pca INPUT OUTPUT -k 5"),
    command("nmf", "fit nmf INPUT OUTPUT -k 5"),
    command("convert", "convert INPUT OUTPUT"),
]
SECTIONS = [
    Section(
        "A new process",
        CASES,
        "From starting Python to its exit, on 1,000 x 50. Numba "
        "compiles each loop when it is first used, "
        "and keeps it\non disk. A worker pays the same as the client, once.",
        brief=True,
    )
]
