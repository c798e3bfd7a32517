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
OTHERS = [
    Case(
        f"ntf-{len(shape)}-{rank}",
        f"{' x '.join(f'{size:,}' for size in shape)}, rank {rank}",
        partial(inputs.tensor, shape, 2 * rank),
        {"dfactor": dfactor.NTF(rank).fit, "peer: tensorly": partial(tensorly_hals, rank=rank)},
        "error",
        tensor_error,
        (Faster(), Accurate(1.0005, "peer: tensorly")),
    )
    for sizes, rank in [
        ((100, 25, 20), 3),
        ((150, 150, 150), 2),
        ((400, 80, 60), 30),
        ((300, 40, 24, 7), 8),
    ]
    for shape in [tuple(map(inputs.about, sizes))]
]
SECTIONS = [Section("NTF", CASES), Section("NTF of other shapes", OTHERS, brief=True)]
