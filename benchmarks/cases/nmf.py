from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import numpy as np
import scipy.sparse as sp
from sklearn import decomposition

import dfactor
from benchmarks import inputs
from benchmarks.case import Case
from dfactor.ops import nnls


def relative_error(x, model):
    """Of the model's components with the best scores for them, so that all are judged alike."""
    x, h = x.astype(np.float64), np.asarray(model.components_, np.float64)
    cross, gram = np.asarray(x @ h.T), h @ h.T
    w = nnls.exact(gram, cross)
    energy = (x.data**2).sum() if sp.issparse(x) else (x**2).sum()
    return np.sqrt(1 - np.vdot(w, 2 * cross - w @ gram) / energy)


def nmf_torch(x, k):
    import nmf

    return SimpleNamespace(components_=nmf.run_nmf(x, k, mode="online", n_jobs=-1)[1])


def iterations_to_match(name, k, load):
    """How many, in fives, bring scikit-learn within 1.0005 of dfactor's error."""

    def write(path):
        x, model, done = load(), decomposition.NMF(k, random_state=0, max_iter=5, tol=0), 5
        goal, w = 1.0005 * relative_error(x, dfactor.NMF(k).fit(x)), model.fit_transform(x)
        while done < 200 and relative_error(x, model) > goal:
            w = model.set_params(init="custom").fit_transform(x, W=w, H=model.components_)
            done += 5
        path.write_text(str(done))

    return int(inputs.made_once(f"nmf-{name}-iterations.txt", write).read_text())


def case(name, title, load, k, target, **peers):
    matching = partial(iterations_to_match, name, k, load)
    contestants = {
        "dfactor": lambda x: dfactor.NMF(k).fit(x),
        "dfactor, with scores": lambda x: with_scores(dfactor.NMF(k), x),
        "scikit-learn": lambda x: decomposition.NMF(k, random_state=0).fit(x),
        "scikit-learn, stopped at our error": lambda x: decomposition.NMF(
            k, random_state=0, max_iter=matching(), tol=0
        ).fit(x),
        **{peer.replace("_", "-"): partial(run, k=k) for peer, run in peers.items()},
    }
    title = f"NMF, {title}, k={k}"
    settings = {"scikit-learn, stopped at our error": lambda: nullcontext(matching())}
    score = "relative error", relative_error
    return Case(f"nmf-{name}", title, load, contestants, *score, target, settings)


def with_scores(model, x):
    model.fit_transform(x)
    return model


CASES = [
    case(
        "dense",
        "dense 100,000 x 500",
        partial(inputs.dense, 100_000, 500),
        20,
        "25x scikit-learn, 12x the fastest peer",
        nmf_torch=nmf_torch,
    ),
    case(
        "sparse",
        "CSR 100,000 x 2,000",
        partial(inputs.counts, 100_000, 2000, 400),
        20,
        "25x scikit-learn",
    ),
    case("mnist", "MNIST 5,000 x 784", inputs.mnist, 20, "3x"),
    case("cells", "real cells, CSR 559 x 32,786", inputs.real_cells, 10, "3x"),
    case("small", "dense 1,000 x 50", partial(inputs.dense, 1000, 50), 5, "no slower"),
]
