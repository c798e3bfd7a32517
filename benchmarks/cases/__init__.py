"""Each module here lists its benchmarks in ``SECTIONS``. Peers are imported only when they run."""

from importlib import import_module

_MODULES = (
    *("nmf", "pca", "tensors", "toolbox", "regression", "forecasting", "uncoupled", "omics"),
    *("out_of_core", "methods", "ranks", "interfaces", "other_interfaces", "layouts", "files"),
    *("remote", "start_up", "scheduling"),
)


def all_sections():
    return [own for name in _MODULES for own in import_module(f"{__name__}.{name}").SECTIONS]
