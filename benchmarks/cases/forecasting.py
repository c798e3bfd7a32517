"""A year of hours from Zarr, at a horizon of 24. No peer fits such a model."""

import shutil
import tempfile
from functools import partial
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr

import dfactor
from benchmarks import inputs
from benchmarks.case import Case, Section
from benchmarks.targets import Under
from dfactor.forecast.job import Job
from dfactor.forecast.running import run_job

YEAR, WEEK = 8760, 168
TIMES = pd.date_range("2025-01-01", periods=YEAR + WEEK, freq="h")
LIMIT = {"dfactor.memory-limit": "3GB"}


def _hours(block_info, locations):
    """Poisson counts around six daily shapes, whose strengths drift from day to day."""
    start, stop = block_info[None]["array-location"][0]
    fixed, times = np.random.default_rng(inputs.SEED), TIMES[start:stop]
    mix = fixed.gamma(0.5, size=(6, locations)) * fixed.lognormal(3, 1, locations)
    drift = np.exp(np.cumsum(fixed.normal(0, 0.04, (len(TIMES) // 24, 6)), axis=0) / 2)
    shapes = np.exp(-((times.hour.to_numpy()[:, None] - [8, 12, 18, 11, 15, 21]) ** 2) / 8)
    shapes *= np.repeat(np.c_[times.day_of_week < 5, times.day_of_week >= 5], 3, axis=1) + 0.1
    mean = (shapes * drift[np.arange(start, stop) // 24]) @ mix
    return np.random.default_rng([inputs.SEED, start]).poisson(mean).astype("f4")


def store(locations):
    """Chunked by time, as a feed that is appended to would be."""

    def write(path):
        chunks = da.core.normalize_chunks((72, -1), (len(TIMES), locations))
        values = da.map_blocks(
            _hours, locations=locations, chunks=chunks, dtype="f4", meta=np.empty((0, 0), "f4")
        )
        coords = {"time": TIMES, "location": np.arange(locations)}
        xr.DataArray(values, coords, name="counts").to_zarr(path, mode="w", consolidated=False)

    return str(inputs.made_once(f"flows-{locations}.zarr", write))


def fit(path):
    with dask.config.set(LIMIT):
        return dfactor.FlowForecaster(24).fit(dfactor.open(path)[:YEAR])


def error(path, forecast):
    """RMSE of the next day, over that of the same day a week before."""
    counts, times = dfactor.open(path), forecast["time"].to_numpy()
    actual, before = (counts.sel(time=times - np.timedelta64(d, "D")).to_numpy() for d in (0, 7))
    return np.linalg.norm(forecast.to_numpy() - actual) / np.linalg.norm(before - actual)


def job_in(folder, source):
    text = f'[input]\npath = "{source}"\n[output]\nforecasts = "forecasts.zarr"\nstate = "state"\n'
    folder.mkdir(exist_ok=True)
    (folder / "job.toml").write_text(text)
    return Job.read(folder / "job.toml")


def fitted_job(locations):
    """A fresh copy of a job that has had its first run, and the hours still to come."""
    source = store(locations)

    def write(path):
        with dask.config.set(LIMIT):
            run_job(job_in(path, source), now=TIMES[YEAR - 1])

    folder = tempfile.TemporaryDirectory(dir=inputs.FOLDER)
    shutil.copytree(inputs.made_once(f"job-{locations}", write), folder.name, dirs_exist_ok=True)
    return job_in(Path(folder.name), source), iter(TIMES[YEAR:-24]), folder


def next_hour(prepared):
    job, hours, _ = prepared
    with dask.config.set(LIMIT):
        return run_job(job, now=next(hours))


def error_of_job(prepared, _):
    job = prepared[0]
    return error(job.input.path, xr.open_zarr(job.output.forecasts)["forecast"][-1])


def cases(locations, target):
    title, metric = f"8,760 hours x {locations:,} locations", "RMSE / seasonal naive"
    return [
        Case(
            f"forecast-fit-{locations}",
            f"Fit the forecaster: {title}",
            partial(store, locations),
            {"dfactor": fit},
            metric,
            lambda path, model: error(path, model.predict()),
            (target,),
        ),
        Case(
            f"forecast-hourly-{locations}",
            f"An hourly run of a job: {title}",
            partial(fitted_job, locations),
            {"dfactor": next_hour},
            metric,
            error_of_job,
            (Under(20, 4000),),
        ),
    ]


SECTIONS = [Section("Forecasts", [*cases(3000, Under(20)), *cases(100_000, Under(600, 4000))])]
