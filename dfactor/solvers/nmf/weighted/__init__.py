"""Non-negative CP of weighted cells: any order (a matrix is order 2), any divergence.

    minimise  sum over cells of  a d(b / a | y)  +  ridge / 2  sum over factors of  |F - c|^2
    y = sum over components of the product of the cell's row in each factor

c = (M / rank)^(1 / order), where M = sum b / sum a. Up to a constant, a cell's term is
(a y - b) phi'(y) - a phi(y).

The data is a `Blocks` of the tensor unfolded along its first mode, with the other modes flattened
in C order. A `CellLayout` gives the sizes of those modes, and says how a block is to be read:

- ``listed=True``: CSR rows of b, with a as auxiliary `weights` of the same pattern, or else 1.
  Only stored cells exist, stored zeros too. Nothing of the flattened width is allocated.
- otherwise: values, dense or CSR, in which NaN is a gap, with optional auxiliary `weights`.

    data, layout = Blocks(run, b, {"weights": a}), CellLayout(shape[1:], listed=True)
    fit = solve(Tensor.of(data, layout, divergence, clip=True), NMFProblem(10, ridge="auto"))
    factors = fit.factors(fill=fit.centre)       # rows without a cell get `fill`
    values = predict(factors, codes)             # codes: an integer array for each mode

`Tensor.of` is one pass. It refuses a target outside the loss's domain, or with `clip` moves it
inside (the squared loss then takes negative b as it is). An iteration takes a pass for each mode
but the first, whose factor stays with the blocks until `factors` collects it.
"""

from dfactor.solvers.nmf.weighted.cells import predict
from dfactor.solvers.nmf.weighted.fitting import Guess, require_room
from dfactor.solvers.nmf.weighted.layout import CellLayout
from dfactor.solvers.nmf.weighted.solving import solve
from dfactor.solvers.nmf.weighted.tensor import Tensor

__all__ = ["CellLayout", "Guess", "Tensor", "predict", "require_room", "solve"]
