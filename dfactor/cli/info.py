"""``dfactor info PATH``"""

from typing import Any

import click

import dfactor
from dfactor.cli.shared import name_option
from dfactor.engine.plan import holds_sparse
from dfactor.io.opening import is_anndata
from dfactor.labels.matching import some
from dfactor.store import Location, kind_of
from dfactor.store.writing import latest


@click.command()
@click.argument("path")
@name_option
def info(path: str, name: str | None) -> None:
    """Describe the saved model or the data at PATH."""
    if kind_of(latest(Location.of(path))) == "model" and name is None:
        click.echo(_describe(dfactor.load(path)))
    else:
        data = dfactor.open(path, name)
        click.echo(_describe_anndata(data) if is_anndata(data) else repr(data))


def _describe_anndata(adata: Any) -> str:
    lines = [repr(adata)]
    if adata.raw is not None:
        lines.append(f"    raw: {adata.raw.n_vars} genes")
    if adata.X is not None:
        layout = adata.X._meta.format.upper() if holds_sparse(adata.X) else "dense"
        lines.append(f"    X: {layout} {adata.X.dtype}")
    names = f"    obs_names: {some(adata.obs_names)}", f"    var_names: {some(adata.var_names)}"
    return "\n".join([*lines, *names])


def _describe(model: Any) -> str:
    parameters = ", ".join(f"{name}={value!r}" for name, value in model.get_params(False).items())
    lines = [f"{type(model).__name__}({parameters})"]
    for name, fitted in model.declared().items():
        if name.endswith("_") and not fitted.dims and getattr(model, name) is not None:
            lines.append(f"{name[:-1]}: {getattr(model, name)}")
    return "\n".join([*lines, repr(model.to_dataset())])
