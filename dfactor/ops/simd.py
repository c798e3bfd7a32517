"""A vector of `WIDTH` floats that Numba keeps in registers.

Numba vectorises a loop over memory, but stores its running sums back to memory at every step.
A `Vector` value is a sum that stays in registers across a loop, on any CPU that LLVM knows.
"""

from collections.abc import Callable
from math import prod
from typing import Any, cast

import numpy as np
import numpy.typing as npt
from llvmlite import ir
from numba.core import codegen, types
from numba.extending import intrinsic, models, register_model

from dfactor.ops.arrays import Array

WIDTH = 32
_CACHE_LINE = 64
# Half of the vector registers. Running sums of more than that would spill to memory.
_SUM_BITS = 8192 if "+avx512f" in codegen.get_host_cpu_features() else 2048
_LONGEST_RUN = 4


def aligned_zeros(shape: tuple[int, ...], dtype: npt.DTypeLike) -> Array:
    """Zeros that start on a cache line, so that no vector straddles two."""
    size = prod(shape) * np.dtype(dtype).itemsize
    buffer = np.zeros(size + _CACHE_LINE, np.uint8)
    start = -buffer.__array_interface__["data"][0] % _CACHE_LINE
    return buffer[start : start + size].view(dtype).reshape(shape)


class Vector(types.Type):
    def __init__(self, dtype: Any, rows: int = 1) -> None:
        self.dtype, self.width = dtype, rows * WIDTH
        super().__init__(name=f"Vector({dtype}, {rows})")


class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.width))


register_model(Vector)(_VectorModel)


def _operation(definition: Callable[..., Any]) -> Callable[..., Any]:
    return cast(Callable[..., Any], intrinsic(definition))


def _address(context: Any, builder: Any, signature: Any, args: Any, vector: Any) -> Any:
    """Where row ``args[1]`` of the (rows, WIDTH) array ``args[0]`` starts."""
    array, row = signature.args[:2]
    data = context.make_array(array)(context, builder, args[0]).data
    vectors = builder.bitcast(data, context.get_value_type(Vector(array.dtype)).as_pointer())
    start = builder.gep(vectors, [context.cast(builder, args[1], row, types.intp)])
    return builder.bitcast(start, vector.as_pointer())


@_operation
def zero(_: Any, like: Any) -> Any:
    """Zeros of the array's float type."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return ir.Constant(context.get_value_type(signature.return_type), None)

    return Vector(like.dtype)(like), build


def _build_load(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    vector = context.get_value_type(signature.return_type)
    return builder.load(_address(context, builder, signature, args, vector), align=4, typ=vector)


def run_rows(bits: int) -> int:
    """How many rows of floats of that size this CPU can sum in registers."""
    return min(_SUM_BITS // (WIDTH * bits), _LONGEST_RUN)


@_operation
def load(_: Any, array: Any, row: Any) -> Any:
    """``array.reshape(-1, WIDTH)[row]``, of a C-ordered array."""
    return Vector(array.dtype)(array, row), _build_load


@_operation
def run_length(_: Any, array: Any) -> Any:
    """`run_rows` of the array's float type, as a constant."""
    return types.intp(array), lambda context, *_: context.get_constant(
        types.intp, run_rows(array.dtype.bitwidth)
    )


@_operation
def load_run(_: Any, array: Any, row: Any) -> Any:
    """``array[row : row + run_length(array)]``, as one vector."""
    return Vector(array.dtype, run_rows(array.dtype.bitwidth))(array, row), _build_load


@_operation
def store(_: Any, array: Any, row: Any, value: Any) -> Any:
    """``array[row] = value``."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.store(args[2], _address(context, builder, signature, args, args[2].type), align=4)

    return types.void(array, row, value), build


@_operation
def add_scaled(_: Any, total: Any, scalar: Any, value: Any) -> Any:
    """``total + scalar * value``. The scalar may be a vector too, with one for each lane."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if isinstance(scalar, Vector):
            return builder.fadd(args[0], builder.fmul(args[1], args[2]))
        factor = context.cast(builder, args[1], scalar, total.dtype)
        first = builder.insert_element(args[0], factor, ir.IntType(32)(0))
        every = ir.Constant(ir.VectorType(ir.IntType(32), total.width), None)
        product = builder.fmul(builder.shuffle_vector(first, first, every), args[2])
        return builder.fadd(args[0], product)

    return total(total, scalar, value), build


@_operation
def quotient(_: Any, a: Any, b: Any) -> Any:
    """``a / b``."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.fdiv(*args)

    return a(a, b), build


@_operation
def non_negative(_: Any, value: Any) -> Any:
    """``maximum(value, 0)``."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        zeros = ir.Constant(args[0].type, None)
        return builder.select(builder.fcmp_ordered(">", args[0], zeros), args[0], zeros)

    return value(value), build


@_operation
def dot(_: Any, a: Any, b: Any) -> Any:
    """The inner product, by halving."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        terms, size = builder.fmul(*args), a.width // 2
        while size:
            picks = ir.VectorType(ir.IntType(32), size)
            low, high = (ir.Constant(picks, list(range(at, at + size))) for at in (0, size))
            halves = (builder.shuffle_vector(terms, terms, half) for half in (low, high))
            terms, size = builder.fadd(*halves), size // 2
        return builder.extract_element(terms, ir.IntType(32)(0))

    return a.dtype(a, b), build
