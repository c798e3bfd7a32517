"""From an AnnData of counts on disk to gene programs that scanpy can read, out of core.

Run ``python examples/cells_anndata.py FOLDER [COUNTS]``. COUNTS is any file that dfactor opens,
and is left as it is. By default it is the 700 blood cells that scanpy ships (10x Genomics; Zheng
et al., 2017).
"""

import sys
from pathlib import Path

import anndata
import scanpy as sc

import dfactor


def blood_cells():
    """Their counts, with scanpy's normalisation undone."""
    cells = sc.datasets.pbmc68k_reduced()
    x = cells.raw.X.expm1().multiply(cells.obs.n_counts.to_numpy()[:, None] / 1e4).rint().tocsr()
    return anndata.AnnData(x.astype("f4"), cells.obs[["bulk_labels"]], cells.var[[]])


def main(folder, source=None):
    store = folder / "cells.zarr"
    dfactor.convert(source or blood_cells(), store, overwrite=True)
    steps = dfactor.Preprocess(n_top_features=2000 if source else 300, scale=True, max_value=10)

    pca = dfactor.PCA(30, preprocess=steps).fit(store)
    choice = dfactor.select_rank(store, range(2, 17, 2), preprocess=steps)
    programs = dfactor.ConsensusNMF(choice.rank, preprocess=steps).fit(store)
    programs.save(folder / "programs.zarr", overwrite=True)
    dfactor.write_back(pca, store, overwrite=True)
    dfactor.write_back(programs, store, key="programs", overwrite=True)

    print(choice)
    for number, genes in programs.top_features(6, distinctive=True).gene.groupby("component"):
        print(f"program {number}, stability {programs.stability_[number]:.2f}:", *genes)
    pictures = {
        "scree": dfactor.plot.scree(pca),
        "scores": dfactor.plot.scores(pca.transform(store), None if source else "bulk_labels"),
        "ranks": dfactor.plot.ranks(choice),
        "programs": dfactor.plot.components(programs),
    }
    for name, figure in pictures.items():
        dfactor.plot.save(figure, folder / f"{name}.png", overwrite=True)
    print(dfactor.open(store))


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "cells"), *sys.argv[2:3])
