from functools import partial

import numpy as np
from sklearn import decomposition

import dfactor
from benchmarks import inputs
from benchmarks.case import Case

KL = "kullback-leibler"


def divergence(x, model):
    """The root of twice the loss that the fit reached, as both libraries report it."""
    return model.reconstruction_err_


def tensor(shape, rank):
    """Overlapping gamma parts whose weight falls as i^-0.7, under 32% multiplicative noise."""

    def write(path):
        rng = np.random.default_rng(inputs.SEED)
        factors = [rng.gamma(0.5, size=(size, rank)).astype("f4") for size in shape]
        weights = (np.arange(1, rank + 1) ** -0.7).astype("f4")
        x = np.einsum("r,ir,jr,kr->ijk", weights, *factors, optimize=True)
        np.save(path, np.ascontiguousarray(x * rng.standard_gamma(10, shape, "f4") / 10))

    return np.load(inputs.made_once(f"tensor-{'x'.join(map(str, shape))}-{rank}.npy", write))


def ours(x, rank):
    return dfactor.NTF(rank).fit(x)


def tensorly_hals(x, rank):
    from tensorly.decomposition import non_negative_parafac_hals

    # The random start spares it an SVD of each unfolding.
    return non_negative_parafac_hals(x, rank, init="random", random_state=0)


def relative_error(x, model):
    weights, factors = (model.weights_, model.factors_) if hasattr(model, "factors_") else model
    rebuilt = np.einsum("r,ir,jr,kr->ijk", np.asarray(weights, "f8"), *factors, optimize=True)
    return np.linalg.norm(x - rebuilt) / np.linalg.norm(x.astype("f8"))


CASES = [
    Case(
        "nmf-kl",
        "KL NMF, CSR 10,000 x 2,000, k=20",
        partial(inputs.counts, 10_000, 2000, 400),
        {
            "dfactor": lambda x: dfactor.NMF(20, loss=KL).fit(x),
            "scikit-learn": lambda x: decomposition.NMF(
                20, beta_loss=KL, solver="mu", random_state=0
            ).fit(x),
        },
        "root of twice the divergence",
        divergence,
        "15x",
    ),
    *(
        Case(
            name,
            f"NTF, dense 2,000 x 100 x 100 with {planted} planted parts, rank 10",
            partial(tensor, (2000, 100, 100), planted),
            {"dfactor": partial(ours, rank=10), "tensorly HALS": partial(tensorly_hals, rank=10)},
            "relative error",
            relative_error,
            "3x",
        )
        for name, planted in [("ntf", 10), ("ntf-beyond-rank", 20)]
    ),
]
