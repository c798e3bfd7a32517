"""Why a target is missed."""

from fnmatch import fnmatch

from benchmarks.places import CLUSTER, SHELL

_CALL = "Checks and planning, about 0.1 ms a call"
# Each pattern is matched against "case: wanted: measured". The first that matches gives the cause.
_CAUSES = {
    "*: a result: *": "",
    "pca-tall: *x *": "Decoding and X'X, which its table shows as the floor",
    "pca-square: *x *": "Reaching 0.001 takes four passes, its floor, and proving it a fifth",
    "*regression*: * error of *": "PLS is another model, with signs",
    "regression: *x *": "X'X and X'Y, which its table shows as the floor",
    "*-is-*-fit: 1x *": "It works in float64, and goes on to a lower divergence",
    "small-ica-*-fit: 1x *": "More iterations, each mostly fixed cost, to a lower Amari distance",
    "small-kernel-pca-*-fit: 1x *": "An exact solve in float64, on one thread",
    "small-kl-*-apply: *": "Each sample is solved to a tolerance of its own",
    "small-*-apply: *": _CALL,
    "small-*-inverse: *": _CALL,
    "small-pca-*-fit: 1x *": _CALL,
    "real-digits-pca-*: 1x *": _CALL,
    "file-export-parquet: *": "Both spend their time in pyarrow's writer",
    "file-*": "A task graph that streams the file, where the peer loads it whole",
    "start-*": "Importing Dask, xarray and Numba",
    f"* for {SHELL}": "A new process starts Python and imports",
    f"store-nmf: * for {CLUSTER}": "The workers cannot hold the store, so each pass reads it again",
    f"layout-3-* for {CLUSTER}": "The workers exchange the columns to make rows",
    f"* for {CLUSTER}": "Scheduling each pass, and fetching results",
}


def cause_of(case, finding):
    miss = f"{case.name}: {finding.wanted}: {finding.measured}"
    return next((text for pattern, text in _CAUSES.items() if fnmatch(miss, pattern)), "")
