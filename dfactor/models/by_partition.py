"""A fitted model's methods on a Dask DataFrame: lazily, on each partition as on a pandas one."""

from collections.abc import Callable
from copy import copy
from functools import wraps
from typing import Any

from dfactor.engine.recipes import Unique
from dfactor.engine.threads import one_thread
from dfactor.io.dask_frames import are_aligned, is_dask_frame, with_text_names

ROW_BY_ROW = (
    *("transform", "inverse_transform", "impute"),
    *("predict", "predict_proba", "predict_log_proba", "decision_function"),
)


def by_partition(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def wrapped(self: Any, X: Any, **options: Any) -> Any:
        if not is_dask_frame(X):
            return method(self, X, **options)
        given = {name: value for name, value in options.items() if value is not None}
        records = set(getattr(self.learned.values, "table_columns", None) or ()) & set(X.columns)
        if records or not all(are_aligned(X, value) for value in given.values()):
            return method(self, X, **options)
        work = _Work(copy(self), method.__name__, list(given))
        work.meta = work(*(frame._meta_nonempty.iloc[:1] for frame in (X, *given.values()))).iloc[
            :0
        ]
        settings = {"enforce_metadata": False, "transform_divisions": False}
        return X.map_partitions(work, *given.values(), meta=work.meta, **settings)

    return wrapped


class _Work(Unique):
    def __init__(self, model: Any, method: str, options: list[str]) -> None:
        self.model, self.method, self.options = model, method, options
        self.meta: Any = None

    def __call__(self, x: Any, *values: Any) -> Any:
        if not len(x):
            return self.meta.set_axis(x.index)
        with one_thread():
            result = getattr(self.model, self.method)(
                x, **dict(zip(self.options, values, strict=True))
            )
        return with_text_names(result).set_axis(x.index)
