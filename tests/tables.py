"""A DataFrame in each form that a table may take. Each gets the frame and a free path."""

import dask.dataframe as dd
import xarray as xr


def dataset(frame):
    return xr.Dataset({name: ("record", own.to_numpy()) for name, own in frame.items()})


def zarr_store(frame, path):
    encoding = {name: {"chunks": (700,)} for name in frame}
    dataset(frame).to_zarr(path.with_suffix(".zarr"), consolidated=False, encoding=encoding)
    return path.with_suffix(".zarr")


def parquet(frame, path):
    frame.to_parquet(path.with_suffix(".parquet"))
    return str(path.with_suffix(".parquet"))


def csv(frame, path):
    frame.to_csv(path.with_suffix(".csv"), index=False)
    return path.with_suffix(".csv")


TABLE_FORMS = {
    "pandas": lambda frame, _: frame,
    "indexed": lambda frame, _: frame.set_index(list(frame.columns[:2])),
    "dask": lambda frame, _: dd.from_pandas(frame, 3),
    "dataset": lambda frame, _: dataset(frame),
    "lazy dataset": lambda frame, _: dataset(frame).chunk(900),
    "zarr": zarr_store,
    "parquet": parquet,
    "csv": csv,
}
