import json
import signal
import subprocess
import sys
from itertools import count
from uuid import uuid4

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from click.testing import CliRunner
from fsspec.implementations.memory import MemoryFileSystem

from dfactor import FlowForecaster
from dfactor.cli import main
from dfactor.forecast.job import Job
from dfactor.forecast.running import run_job
from dfactor.forecast.state import JobState
from dfactor.store import Location
from dfactor.store.locking import BusyError, locked
from tests.forecast.city import city

COUNTS, START = city(28, 3), 400
JOB = """
[input]
path = "{source}"
{layout}
[model]
horizon = 2
n_components = 1
[output]
forecasts = "{root}forecasts.zarr"
state = "{root}state"
"""
LONG = 'time = "time"\nlocation = "place"\nvalue = "n"'


class Site:
    def __init__(self, folder, root="", source="counts.csv", layout=""):
        self.source, self.file, self.long = folder / source, folder / "job.toml", bool(layout)
        self.file.write_text(JOB.format(source=source, layout=layout, root=root))
        output = Job.read(self.file).output
        self.forecasts, self.state = Location.of(output.forecasts), Location.of(output.state)

    def feed(self, counts):
        self.now = counts.index.max()
        if self.source.suffix == ".zarr":
            xr.DataArray(counts, dims=("time", "place"), name="n").to_zarr(self.source, mode="w")
            return self
        table = counts.rename_axis(columns="place").stack().to_frame("n") if self.long else counts
        (table.to_csv if self.source.suffix == ".csv" else table.to_parquet)(self.source)
        return self

    def run(self, *options, code=0):
        done = CliRunner().invoke(main, ["forecast", str(self.file), f"--now={self.now}", *options])
        assert done.exit_code == code, done.output
        (line,) = done.stdout.splitlines()
        return json.loads(line)

    def read(self):
        return xr.open_zarr(self.forecasts.store(), chunks=None).load()

    def stored(self):
        places = (self.forecasts, self.state)
        return {(place / n).path: (place / n).read() for place in places for n in place.files()}

    def restore(self, files):
        self.forecasts.remove(), self.state.remove()
        for path, content in files.items():
            Location(self.state.fs, path).write(content)


@pytest.fixture
def in_memory():
    root = f"memory://{uuid4().hex}/"
    yield root
    Location.of(root).remove()


@pytest.fixture(params=["disk", "object storage"])
def site(request, tmp_path, in_memory):
    site = Site(tmp_path, "" if request.param == "disk" else in_memory)
    site.feed(COUNTS[:START]).run()
    return site


@pytest.mark.parametrize(
    ("source", "layout"),
    [("y.csv", ""), ("y.csv", LONG), ("y.parquet", ""), ("y.parquet", LONG), ("y.zarr", "")],
)
def test_runs_give_what_the_model_does(tmp_path, source, layout):
    site, model = Site(tmp_path, "", source, layout), FlowForecaster(2, 1).fit(COUNTS[:START])
    assert site.feed(COUNTS[:START]).run()["fitted"]
    for before, stop in [(START, START + 1), (START + 1, START + 200)]:
        assert site.feed(COUNTS[:stop]).run()["new_steps"] == stop - before
        expected = model.update(COUNTS[before:stop]).predict(level=0.8)
        found = site.read().isel(issue_time=-1)
        assert (found.time == expected.index).all()
        for band in ("forecast", "lower", "upper"):
            np.testing.assert_allclose(found[band], expected[band], rtol=1e-5)
    assert (site.read().issue_time == COUNTS.index[[START - 1, START, START + 199]]).all()


def test_running_twice_changes_nothing(site):
    for stop in (START, START + 1):
        site.feed(COUNTS[:stop]).run()
        before = site.stored()
        assert site.run()["status"] == "unchanged"
        assert site.stored() == before


def test_an_hourly_run_leaves_the_large_state_alone(site):
    before = {path: own for path, own in site.stored().items() if "model-" in path}
    site.feed(COUNTS[START : START + 1]).run()
    assert before.items() <= site.stored().items()


def test_corrections_count_even_once_the_feed_has_dropped_them(site):
    wrong = COUNTS[START : START + 5].copy()
    wrong.iloc[-1] = 5000
    site.feed(wrong).run()
    issued = site.read()
    assert site.feed(COUNTS[START : START + 5]).run()["state_changed"]
    site.feed(COUNTS[START + 5 : START + 6]).run()
    expected = FlowForecaster(2, 1).fit(COUNTS[:START]).update(COUNTS[START : START + 6]).predict()
    np.testing.assert_allclose(site.read().forecast[-1], expected, rtol=1e-5)
    xr.testing.assert_identical(site.read().isel(issue_time=slice(2)), issued)


def test_a_new_location_joins_the_store(site):
    site.feed(COUNTS[START : START + 30].assign(a=7.0)).run()
    found = site.read().forecast.sel(location="a")
    assert found[0].isnull().all()
    assert (found[1] > 0).all()


def test_stale_input_gives_no_forecast(site):
    site.feed(COUNTS[: START + 2]).now += pd.Timedelta("4h")
    assert site.run(code=3)["steps_behind"] == 4
    assert site.read().sizes["issue_time"] == 1
    site.file.write_text(site.file.read_text().replace("[model]", 'stale_after = "1D"\n[model]'))
    assert site.run()["status"] == "issued"


def test_rows_from_the_future_wait(site):
    site.feed(COUNTS).now = COUNTS.index[START]
    assert site.run()["future_rows"] == len(COUNTS) - START - 1


@pytest.mark.parametrize(
    ("rows", "cause"),
    [(-COUNTS[START:], "Negative"), (COUNTS.iloc[[START, START]], "is repeated")],
)
def test_bad_rows_change_nothing(site, rows, cause):
    before = site.stored()
    assert cause in site.feed(rows).run(code=1)["error"]
    assert site.stored() == before


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("[model]", "[model", "not TOML"),
        ("horizon", "horizn", "model.horizn is not one of"),
        ("= 2", "= -2", "horizon cannot be -2"),
        ("n_components = 1", "n_components = 2", "--refit"),
        ("state =", "stat =", "output.state is missing; output.stat is not a setting"),
        ("[model]", 'stale_after = "3"\n[model]', "input.stale_after: it cannot be '3'"),
        ("[model]", 'time = "when"\n[model]', "no column 'when'"),
        ('"state"', '"."', "must be apart"),
        ('"state"', '"mine"', "'notes.txt', which is no part"),
        ('"forecasts.zarr"', '"mine"', "not a store of forecasts"),
        ('"forecasts.zarr"', '"mine/notes.txt"', "not a store of forecasts"),
        ('"forecasts.zarr"', '"counts.csv"', "overlaps the input"),
        ("[output]", "[output]\nlevel = 0.5", "have level=0.8"),
        ('"state"', '"memory://me:hunter2@bucket/state"', "must not hold a password"),
    ],
)
def test_a_bad_job_is_named(tmp_path, old, new, cause):
    site = Site(tmp_path)
    site.feed(COUNTS[:START]).run()
    before = site.stored()
    Location.of(tmp_path / "mine/notes.txt").write(b"keep")
    site.file.write_text(site.file.read_text().replace(old, new))
    error = site.feed(COUNTS[: START + 1]).run(code=1)["error"]
    assert cause in error
    assert "hunter2" not in error
    assert site.stored() == before


def test_too_short_a_history_stores_nothing(tmp_path):
    site = Site(tmp_path)
    assert "too short" in site.feed(COUNTS[:100]).run(code=1)["error"]
    assert not site.stored()


def test_refit_mends_a_damaged_state(site):
    (site.state / "current.json").write(b"{")
    assert "--refit" in site.feed(COUNTS[: START + 1]).run(code=1)["error"]
    assert site.run("--refit")["status"] == "issued"


def test_overlapping_runs(site):
    before = site.feed(COUNTS[: START + 1]).stored()
    with locked(site.state, 60):
        assert site.run(code=4)["status"] == "busy"
    assert site.stored() == before
    assert site.run()["status"] == "issued"


def test_an_expired_lease_passes_on(in_memory):
    place = Location.of(in_memory + "state")
    with locked(place, -1) as slow, locked(place, 60) as next_:
        with pytest.raises(BusyError, match="outlived"):
            slow()
        next_()


def assert_recovers(site, good, expected):
    if good is not None:
        assert site.read().identical(good) or site.read().identical(expected)
        assert JobState(site.state, None).load().predict().notna().all(axis=None)
    run_job(Job.read(site.file), now=site.now)
    xr.testing.assert_identical(site.read(), expected)
    assert len({name.split("/")[0] for name in site.state.files()}) <= 3


@pytest.mark.parametrize("case", ["first", "hourly", "weekly"])
def test_a_kill_at_any_write_to_object_storage(tmp_path, in_memory, monkeypatch, case):
    """From the kill on, nothing more reaches the store: not even the cleaning up."""
    site, good = Site(tmp_path, in_memory), None
    site.feed(COUNTS[:START])
    if case != "first":
        site.run()
        good = site.read()
        site.feed(COUNTS[: START + 1] if case == "hourly" else COUNTS.assign(new=3.0))
    before, writes, limit = site.stored(), [], [np.inf]

    def fragile(method):
        def call(self, *arguments, **options):
            if "leases" not in arguments[0]:
                if len(writes) >= limit[0]:
                    raise OSError("killed")
                writes.append(arguments[0])
            return method(self, *arguments, **options)

        return call

    for name in ("pipe_file", "cp_file", "rm_file", "_rm"):
        monkeypatch.setattr(MemoryFileSystem, name, fragile(getattr(MemoryFileSystem, name)))
    site.run()
    expected = site.read()
    commits = [i for i, path in enumerate(writes) if "forecasts" in path or "current" in path]
    moments = {*commits[:: 2 if case == "hourly" else 8], commits[0] + 1, commits[-1] + 1}
    for moment in sorted({*moments, *range(1, len(writes), len(writes) // 3)} - {len(writes)}):
        site.restore(before)
        writes.clear()
        limit[0] = moment
        with pytest.raises(OSError, match="killed"):
            run_job(Job.read(site.file), now=site.now)
        limit[0] = np.inf
        assert_recovers(site, good, expected)


# Forks a run for each number on its input, which is killed just before that rename.
KILLER = """
import itertools, os, signal, sys
import pandas as pd
from dfactor.forecast.job import Job
from dfactor.forecast.running import run_job

for line in sys.stdin:
    if not os.fork():
        renames = itertools.count()
        def kill(event, _):
            if event == "os.rename" and next(renames) == int(line):
                os.kill(os.getpid(), signal.SIGKILL)
        sys.addaudithook(kill)
        run_job(Job.read(sys.argv[1]), now=pd.Timestamp(sys.argv[2]))
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="It forks")
def test_real_processes_killed_on_disk(tmp_path):
    site = Site(tmp_path)
    site.feed(COUNTS[:START]).run()
    good, before = site.read(), site.stored()
    site.feed(COUNTS[: START + 1]).run()
    expected, command = site.read(), [sys.executable, "-c", KILLER, site.file, str(site.now)]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as child:
        for moment in count(1, 5):
            site.restore(before)
            print(moment, file=child.stdin, flush=True)
            code = int(child.stdout.readline())
            assert_recovers(site, good, expected)
            if code != -signal.SIGKILL:
                break
    assert (code, moment > 12) == (0, True)
