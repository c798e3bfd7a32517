from functools import reduce
from operator import add

import numpy as np
import pytest
import scipy.optimize
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from dfactor.ops import grams, nnls
from dfactor.ops.arrays import as_rows, tiles
from dfactor.ops.moments import Moments
from dfactor.ops.pivoting import pivot
from dfactor.ops.products import times, transposed_times
from dfactor.ops.sampling import Sample

seeds = st.integers(0, 2**16)


@given(seed=seeds, k=st.integers(1, 70), dtype=st.sampled_from(["f4", "f8"]))
def test_sparse_products(seed, k, dtype):
    x = as_rows(sp.random_array((60, 45), density=0.1, rng=seed, dtype=dtype))
    b = np.random.default_rng(seed).random((45, k)).astype(dtype)
    y = times(x, b)
    assert_allclose(y, x.toarray() @ b, rtol=1e-5)
    assert_allclose(transposed_times(x, y), x.toarray().T @ y, rtol=1e-5)


@given(seed=seeds, height=st.integers(1, 90), density=st.sampled_from([0.03, 0.5, None]))
def test_moments_merge(seed, height, density):
    x = sp.random_array((90, 12), density=density or 1, rng=seed).toarray()
    blocks = tiles(sp.csr_array(x) if density else x, height)
    moments = reduce(add, map(Moments.of, blocks))
    assert_allclose(moments.mean, x.mean(axis=0), atol=1e-14)
    assert_allclose(moments.scatter / 89, np.cov(x.T), atol=1e-14)


def test_large_counts_merge_exactly():
    low, high = (Moments.of(np.full((60_000, 1), value, "f4")) for value in (0, 2))
    assert (low + high).scatter == 120_000


@given(seed=seeds, k=st.integers(1, 12), offset=st.sampled_from([0, 30]))
def test_pivots_alone_agree_with_scipy_from_any_start(seed, k, offset):
    rng = np.random.default_rng(seed)
    h, x = rng.random((k, 20)) + offset / 10, rng.random((50, 20)) + offset / 10
    w = pivot(h @ h.T, x @ h.T, rng.random((50, k)) < rng.random((50, 1)))
    assert_allclose(w, [scipy.optimize.nnls(h.T, row)[0] for row in x], atol=1e-7)


@given(seed=seeds, k=st.integers(1, 12), offset=st.sampled_from([0, 30]))
def test_nnls_agrees_with_scipy(seed, k, offset):
    rng = np.random.default_rng(seed)
    h, x = rng.random((k, 20)) + offset, rng.random((150, 20)) + offset
    w = nnls.exact(h @ h.T, x @ h.T)
    best = [scipy.optimize.nnls(h.T, row)[1] for row in x]
    assert (w >= 0).all()
    assert_allclose(np.linalg.norm(x - w @ h, axis=1), best, rtol=1e-6)


@pytest.mark.parametrize("height", [7, 333, 5000])
def test_a_sample_is_the_same_from_any_blocks_and_unbiased(height):
    x = np.random.default_rng(0).lognormal(size=(5000, 3))
    mass, index = (x**2).sum(axis=1), np.arange(5000)
    blocks = zip(*(tiles(array, height) for array in (x, index, mass)), strict=True)
    sample = reduce(add, (Sample.draw(*block, 500, 1) for block in blocks))
    assert_array_equal(sample.index, Sample.draw(x, index, mass, 500, 1).index)
    assert len(sample.index) == 500
    assert mass.argmax() in sample.index
    assert_allclose(sample.x.T * sample.weights @ sample.x, x.T @ x, rtol=0.15)


@given(seed=seeds, k=st.integers(1, 9), rows=st.integers(1, 100))
def test_rows_with_a_gram_matrix_each(seed, k, rows):
    rng = np.random.default_rng(seed)
    h, x = rng.standard_normal((rows, k, 20)), rng.standard_normal((rows, 20))
    full, rhs = h @ h.swapaxes(1, 2), np.einsum("irj,ij->ir", h, x)
    packed = grams.packed(full)
    best = [scipy.optimize.nnls(own.T, row)[0] for own, row in zip(h, x, strict=True)]
    assert_allclose(found := grams.solve_each(packed, rhs), best, atol=1e-8)
    assert_array_equal(grams.solve_each(packed[-1:], rhs[-1:]), found[-1:])
    assert_allclose(grams.times_each(packed, rhs), np.einsum("irs,is->ir", full, rhs), atol=1e-9)
    inverse, volume = grams.inverse_each(packed)
    assert_allclose(grams.unpacked(inverse), np.linalg.inv(full), atol=1e-10)
    assert_allclose(volume, np.linalg.slogdet(full)[1].sum())
