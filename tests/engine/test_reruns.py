"""What may be run again, and what stops when nobody waits for it."""

import signal
import threading
import time
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import pytest
import xarray as xr

from dfactor.engine import Blocks, Run
from dfactor.engine.recipes import make_recipes
from tests.containers import stored


def costly(array):
    return make_recipes([array], (), [0, *np.cumsum(array.chunks[0])])[0][0].costly


def clip(block):
    return block


def test_only_known_functions_are_run_again(tmp_path):
    x = da.from_zarr(stored(np.ones((90, 4)), tmp_path))
    labelled = xr.DataArray(x, dims=("a", "b"))
    assert not costly(np.log1p(x.clip(0, 2) * 3).astype("f4")[:, [2, 0]])
    assert not costly(labelled.where(labelled > 0).fillna(0).data)
    for theirs in (
        x.map_blocks(clip),
        x.map_blocks(clip, dtype=float, name="from-zarr-1"),
        x.map_blocks(np.vectorize(abs, [float]), dtype=float),
        x.map_blocks(np.frompyfunc(abs, 1, 1), dtype=object),
        xr.apply_ufunc(clip, labelled, dask="parallelized", output_dtypes=[float]).data,
        da.apply_along_axis(clip, 1, x, shape=(4,), dtype=float),
        x + da.random.default_rng(0).random(x.shape, chunks=x.chunks),
    ):
        assert costly(theirs)


def slow(block, folder):
    Path(folder, str(block.start)).touch()
    time.sleep(0.1)
    return 1


@pytest.mark.parametrize("lazy", [False, True])
def test_ctrl_c_stops_each_task_within_a_block(lazy, scheduler, tmp_path, monkeypatch):
    monkeypatch.setattr("dfactor.engine.plan._BLOCK_BYTES", 1)
    monkeypatch.setattr("dfactor.engine.plan._VIEW_BYTES", 40_000)
    x = np.ones((100_000, 10))

    def interrupt():
        while len(list(tmp_path.iterdir())) < 4:
            time.sleep(0.01)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with dask.config.set(num_workers=2), Run("test") as run:
        data = Blocks(run, da.from_array(x, (500, -1)) if lazy else x)
        threading.Thread(target=interrupt).start()
        with pytest.raises(KeyboardInterrupt):
            data.reduce("slow", slow, tmp_path)
    begun = 0
    while begun < (begun := len(list(tmp_path.iterdir()))):
        time.sleep(0.5)
    assert begun < 50  # Each task has as many blocks.
