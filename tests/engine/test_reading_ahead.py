"""Requests to a remote store are in flight together, each is made once, and memory bounds them."""

import asyncio
from collections import Counter

import dask
import dask.array as da
import numpy as np
import pytest
import xarray as xr
import zarr
from numpy.testing import assert_allclose
from zarr.storage import MemoryStore, WrapperStore

import dfactor

X = np.random.default_rng(0).random((40_000, 50))


class Distant(WrapperStore):
    def watch(self):
        Distant.requests, Distant.waiting, Distant.most = Counter(), 0, 0
        return self

    async def get(self, key, *arguments, **options):
        if "c/" in key:
            Distant.requests[key] += 1
            Distant.waiting += 1
            Distant.most = max(Distant.most, Distant.waiting)
            await asyncio.sleep(0.05)
            Distant.waiting -= 1
        return await super().get(key, *arguments, **options)


@pytest.fixture
def store():
    xr.Dataset({"v": (("t", "x"), X)}).chunk(t=200).to_zarr(
        kept := MemoryStore(), consolidated=False
    )
    with dask.config.set(scheduler="threads", num_workers=2):
        yield Distant(kept).watch()


@pytest.mark.parametrize(
    "opened",
    [
        lambda store: zarr.open_array(store, path="v"),
        lambda store: xr.open_zarr(store, consolidated=False)["v"],
        lambda store: da.from_zarr(zarr.open_array(store, path="v")) + 0,
    ],
    ids=["zarr", "xarray", "arithmetic"],
)
def test_each_chunk_is_fetched_once_and_many_at_a_time(store, opened):
    model, expected = dfactor.PCA(3).fit(data := opened(store)), dfactor.PCA(3).fit(X)
    assert_allclose(model.components_, expected.components_, atol=1e-8)
    assert list(Distant.requests.values()) == [1] * 200
    assert Distant.most > 20  # Two threads have ten each without reading ahead.
    assert_allclose(model.transform(data), expected.transform(X), atol=1e-8)


def test_what_is_in_flight_fits_the_memory_limit(store):
    with dask.config.set({"dfactor.memory-limit": "4MB"}):
        dfactor.PCA(3).fit(zarr.open_array(store, path="v"))
    assert Distant.most * X[:200].nbytes <= 2e6
