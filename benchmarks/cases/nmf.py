import shutil
import subprocess
import tempfile
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import numpy as np
import scipy.sparse as sp
from sklearn import decomposition

import dfactor
from benchmarks import inputs
from benchmarks.case import Case, Section
from benchmarks.scores import factor_error
from benchmarks.targets import Accurate, Faster

KL, SKLEARN = "kullback-leibler", "scikit-learn"
_STOPPED = "scikit-learn, to our error"
_RCPPML = """
sizes <- as.integer(commandArgs(TRUE)[2:5]); file <- file(commandArgs(TRUE)[1], "rb")
x <- if (sizes[4] < 0) matrix(readBin(file, "double", sizes[1] * sizes[2]), sizes[2]) else {
  i <- readBin(file, "integer", sizes[4]); p <- readBin(file, "integer", sizes[1] + 1)
  values <- readBin(file, "double", sizes[4])
  Matrix::sparseMatrix(i = i, p = p, x = values, dims = sizes[2:1], index1 = FALSE)
}
suppressMessages({library(Matrix); library(RcppML)})
seconds <- system.time(fit <- RcppML::nmf(x, sizes[3], verbose = FALSE, seed = 1))[["elapsed"]]
writeBin(c(seconds, fit$w), commandArgs(TRUE)[1])
"""


def rcppml(x, k):
    """In R, if Rscript is on the path. Only the call itself is timed."""
    if not shutil.which("Rscript"):
        raise ImportError(name="R")
    thin = sp.issparse(x)
    parts = [x.indices.astype("i4"), x.indptr.astype("i4"), x.data] if thin else [x]
    with tempfile.NamedTemporaryFile() as file:
        file.writelines(own.astype("f8") if own.dtype.kind == "f" else own for own in parts)
        file.flush()
        sizes = map(str, [*x.shape, k, x.nnz if thin else -1])
        subprocess.run(["Rscript", "-", file.name, *sizes], input=_RCPPML, text=True, check=True)
        found = np.fromfile(file.name)
    return SimpleNamespace(seconds=found[0], components_=found[1:].reshape(k, -1))


def nmf_torch(x, k):
    import nmf

    return SimpleNamespace(components_=nmf.run_nmf(x, k, mode="online", n_jobs=-1)[1])


def iterations_to_match(name, load, ours, peer, error):
    """How many, in fives, bring the `peer` within 1.0005 of dfactor's error; at most 200."""

    def write(path):
        x, model, done = load(), peer(max_iter=5, tol=0), 5
        goal, w = 1.0005 * error(x, ours().fit(x)), model.fit_transform(x)
        while done < 200 and error(x, model) > goal:
            w = model.set_params(init="custom").fit_transform(x, W=w, H=model.components_)
            done += 5
        path.write_text(str(done))

    return int(inputs.made_once(f"nmf-{name}-iterations.txt", write).read_text())


def to_our_error(name, load, ours, peer, error):
    """The contestants that each NMF case has, and the setting that finds when to stop one."""
    matching = partial(iterations_to_match, name, load, ours, peer, error)
    contestants = {
        "dfactor": lambda x: ours().fit(x),
        "dfactor, with scores": lambda x: with_scores(ours(), x),
        SKLEARN: lambda x: peer().fit(x),
        _STOPPED: lambda x: peer(max_iter=matching(), tol=0).fit(x),
    }
    return contestants, {_STOPPED: lambda: nullcontext(matching())}


def mini_batches(x, k):
    return decomposition.MiniBatchNMF(k, random_state=0).fit(x)


def with_scores(model, x):
    model.fit_transform(x)
    return model


def case(name, title, load, k, *targets, **peers):
    models = partial(dfactor.NMF, k), partial(decomposition.NMF, k, random_state=0)
    contestants, settings = to_our_error(name, load, *models, factor_error)
    peers = {"MiniBatchNMF": mini_batches, **peers}
    contestants |= {peer.replace("_", "-"): partial(run, k=k) for peer, run in peers.items()}
    return Case(
        f"nmf-{name}",
        f"NMF, {title}, k={k}",
        *(load, contestants, "relative error", factor_error),
        (*targets, Accurate(1.0005, SKLEARN)),
        settings,
    )


def kl_case(name, title, load, k, *targets):
    def divergence(_, model):
        return model.reconstruction_err_

    peer = partial(decomposition.NMF, k, beta_loss=KL, solver="mu", random_state=0)
    contestants, settings = to_our_error(
        name, load, partial(dfactor.NMF, k, loss=KL), peer, divergence
    )
    return Case(
        f"nmf-{name}",
        f"KL NMF, {title}, k={k}",
        *(load, contestants, "root of twice the divergence", divergence),
        (*targets, Accurate(1.0005, SKLEARN)),
        settings,
    )


CASES = [
    case(
        "dense",
        "dense 100,000 x 500",
        *(partial(inputs.dense, 100_000, 500), 20),
        *(Faster(25, (SKLEARN,)), Faster(12, (SKLEARN, "nmf-torch", "RcppML"))),
        nmf_torch=nmf_torch,
        RcppML=rcppml,
    ),
    case(
        "sparse",
        "CSR 100,000 x 2,000",
        *(partial(inputs.counts, 100_000, 2000, 400), 20, Faster(25, (SKLEARN,))),
        RcppML=rcppml,
    ),
    case("mnist", "real MNIST 5,000 x 784", inputs.mnist, 20, Faster(6, (SKLEARN,))),
    case("cells", "real cells, CSR 559 x 32,786", inputs.real_cells, 10, Faster(3, (SKLEARN,))),
    case(
        "photos",
        "real photo patches 150,000 x 300",
        inputs.photo_patches,
        16,
        Faster(50, (SKLEARN,)),
    ),
    case("text", "real text, CSR 30,000 x 80,000", inputs.docstrings, 50, Faster(4, (SKLEARN,))),
    kl_case(
        "kl",
        "counts, CSR 10,000 x 2,000",
        partial(inputs.counts, 10_000, 2000, 400, False),
        20,
        Faster(15, (SKLEARN,)),
    ),
    kl_case(
        "kl-blood",
        "real blood cells, CSR 13,999 x 1,000",
        partial(inputs.blood_cells, 1000),
        10,
        Faster(15, (SKLEARN,)),
    ),
]
SECTIONS = [Section("NMF", CASES)]
