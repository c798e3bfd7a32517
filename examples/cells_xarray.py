"""Gene programs of a (cell, gene) Dataset with sparse chunks, merged back into it.

Run ``python examples/cells_xarray.py FOLDER [COUNTS.h5ad]``. By default the cells are those of
``cells_anndata.py``.
"""

import sys
from pathlib import Path

import anndata
import sparse
import xarray as xr
from cells_anndata import blood_cells

import dfactor


def as_dataset(cells):
    labels = {name: ("cell", column.to_numpy()) for name, column in cells.obs.items()}
    coords = {"cell": cells.obs_names.to_numpy(), "gene": cells.var_names.to_numpy(), **labels}
    counts = ("cell", "gene"), sparse.as_coo(cells.X)
    return xr.Dataset({"counts": counts}, coords).chunk(cell=256)


def main(folder, source=None):
    data = as_dataset(anndata.read_h5ad(source) if source else blood_cells())
    steps = dfactor.Preprocess(n_top_features=2000 if source else 300, scale=True, max_value=10)

    pca = data.counts.dfactor.pca(30, dim="cell", preprocess=steps)
    programs = data.counts.dfactor.consensus_nmf(8, dim="cell", preprocess=steps)
    programs = programs.rename(component="program")
    data = data.assign(pcs=pca.scores, usage=programs.scores, loading=programs.components)
    print(data)

    if "bulk_labels" in data.coords:
        share = (data.usage / data.usage.sum("program")).compute()
        by_type = share.groupby("bulk_labels").mean()
        for kind, number in by_type.idxmax("program").to_series().items():
            genes = data.loading.sel(program=number).to_series().nlargest(5).index
            print(f"{kind}: program {number:.0f},", *genes)
        figure = dfactor.plot.scores(data.pcs, "bulk_labels")
        dfactor.plot.save(figure, folder / "scores.png", overwrite=True)
    dfactor.export(data.usage, folder / "usage.csv", overwrite=True)


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "cells"), *sys.argv[2:3])
