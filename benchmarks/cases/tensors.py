from functools import partial

import dfactor
from benchmarks import inputs
from benchmarks.case import Case, Section
from benchmarks.scores import tensor_error
from benchmarks.targets import Accurate, Faster


def tensorly_hals(x, rank):
    from tensorly.decomposition import non_negative_parafac_hals

    # The random start spares it an SVD of each unfolding.
    return non_negative_parafac_hals(x, rank, init="random", random_state=0)


CASES = [
    Case(
        name,
        f"NTF, dense 2,000 x 100 x 100 with {planted} planted parts, rank 10",
        partial(inputs.tensor, (2000, 100, 100), planted),
        {"dfactor": dfactor.NTF(10).fit, "tensorly HALS": partial(tensorly_hals, rank=10)},
        "relative error",
        tensor_error,
        (Faster(3), Accurate(1.0005, "tensorly HALS")),
    )
    for name, planted in [("ntf", 10), ("ntf-beyond-rank", 20)]
]
SECTIONS = [Section("NTF", CASES)]
