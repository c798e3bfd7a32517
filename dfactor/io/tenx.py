"""Cell Ranger's count matrices, as a folder or an h5 file, opened as scanpy opens them."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, TextIO

import anndata as ad
import dask.array as da
import numpy as np
import pandas as pd
import scipy.io
import scipy.sparse as sp

from dfactor.engine.plan import row_bytes
from dfactor.io import hdf5
from dfactor.io.anndata_reading import quietly
from dfactor.io.lazy_arrays import (
    Scratch,
    chunk_bytes,
    declare_row_bytes,
    even,
    from_reader,
    lazy_compressed,
)
from dfactor.io.text import reading
from dfactor.ops.arrays import Array, Rows
from dfactor.store import Location

_GENES = "Gene Expression"
_ENTRY = np.dtype([("gene", "i4"), ("cell", "i4"), ("value", "f4")])
_PIECE_ENTRIES = 2**17
# The columns of ``var``, by their names in the h5 files of Cell Ranger 3 and 2.
_COLUMNS = {
    "name": ("features/name", "gene_names"),
    "gene_ids": ("features/id", "genes"),
    "feature_types": ("features/feature_type",),
    "genome": ("features/genome",),
}


def open_10x(place: Location, name: str | None) -> Any:
    """`name` is a feature type, or "all". By default, gene expression if there is any."""
    if place.fs.isfile(place.path) and "matrix.mtx" not in place.path.rpartition("/")[2]:
        with hdf5.reading(place) as file:
            return _open_h5(file, place, name)
    return _open_folder(place, name)


def _open_h5(file: Any, place: Location, name: str | None) -> Any:
    """Cell Ranger 2 wrote a group for each genome; then `name` picks that."""
    groups = [key for key in file if f"{key}/barcodes" in file]
    if groups != ["matrix"]:
        if name not in groups and (name or len(groups) > 1):
            raise ValueError(f"{place} has the genomes {groups}. Choose one with name=")
        groups, name = [name or groups[0]], None
    group = file[groups[0]]
    var = {
        column: group[key].asstr("utf-8")[...]
        for column, keys in _COLUMNS.items()
        for key in keys
        if key in group
    }
    genes, cells = map(int, group["shape"])
    data, indices = (hdf5.StoredArray.of(group[key], place) for key in ("data", "indices"))
    # Stored as CSC of genes by cells, which is CSR of cells by genes.
    x = lazy_compressed(data, indices, group["indptr"][...], (cells, genes), place, dtype="f4")
    return _annotated(x, group["barcodes"].asstr("utf-8")[...], pd.DataFrame(var), place, name)


def _open_folder(place: Location, name: str | None) -> Any:
    """`place` is the folder, or its matrix if several with different prefixes share it."""
    if not place.fs.isfile(place.path):
        names = [path.rpartition("/")[2] for path in place.fs.ls(place.path, detail=False)]
        names = [name for name in names if name.removesuffix(".gz").endswith("matrix.mtx")]
        if len({name.removesuffix(".gz") for name in names}) > 1:
            raise ValueError(f"{place} holds several matrices: {sorted(names)}. Open one of them")
        place = place / min(names)
    barcodes = _names(_beside(place, "barcodes"), "\t")[0]
    var = _features(_beside(place, "features", "genes"))
    return _annotated(_open_matrix_market(place), barcodes.to_numpy(), var, place, name)


def _beside(matrix: Location, *stems: str) -> Location:
    prefix = matrix.path.rpartition("matrix.mtx")[0]
    for path in (f"{prefix}{stem}.tsv{end}" for stem in stems for end in (".gz", "")):
        if (place := Location(matrix.fs, path)).exists():
            return place
    raise FileNotFoundError(f"{matrix} has no {stems[0]}.tsv beside it")


def _names(place: Location, separators: str) -> pd.DataFrame:
    """Split at the first of `separators` that its first line has."""
    with reading(place) as file:
        text = file.read()
    first = text.strip().partition("\n")[0]
    separator = next((separator for separator in separators if separator in first), "\t")
    try:
        table = pd.read_csv(
            io.StringIO(text), sep=separator, header=None, dtype=object, na_filter=False
        )
    except ValueError as error:
        raise ValueError(f"{place} must have a line for each name, and no other: {error}") from None
    table = table.map(str.strip).astype(object)
    return table[(table != "").any(axis=1)].reset_index(drop=True)


def _features(place: Location) -> pd.DataFrame:
    var = _names(place, "\t;,")
    is_gene = var.map(lambda kind: kind.casefold().split() == _GENES.casefold().split())
    if is_gene.iloc[:, :2].any(axis=None):
        raise ValueError(f"The columns of {place} must be the id, the name and the type, in order")
    var = var.mask(is_gene, _GENES).rename(columns={0: "gene_ids", 1: "name", 2: "feature_types"})
    return var.filter(list(_COLUMNS)).assign(name=var.get("name", var["gene_ids"]))


def _annotated(
    x: da.Array, barcodes: Array, var: pd.DataFrame, place: Location, kind: str | None
) -> Any:
    if x.shape != (len(barcodes), len(var)):
        raise ValueError(
            f"{place} has {x.shape[0]} cells and {x.shape[1]} features, but comes with "
            f"{len(barcodes)} barcodes and {len(var)} names"
        )
    kinds = var.get("feature_types", pd.Series(_GENES, var.index))
    if kind not in (None, "all", *kinds.unique()):
        known = [*kinds.unique(), "all"]
        raise ValueError(f"{place} has no features of the type {kind!r}; it has {known}")
    kept = np.flatnonzero(kinds == (kind or _GENES))
    if 0 < len(kept) < len(var):
        select, chunks = itemgetter((slice(None), kept)), (x.chunks[0], (len(kept),))
        part = x.map_blocks(select, chunks=chunks, meta=x._meta, token="dfactor-select")
        x, var = declare_row_bytes(part, row_bytes(x)), var.iloc[kept]
    with quietly():
        adata = ad.AnnData(x, pd.DataFrame(index=barcodes), var.set_index("name").rename_axis(None))
        adata.var_names_make_unique()
    return adata


@dataclass(frozen=True)
class _MatrixMarket:
    """A list of entries in any order, which are sorted once into a file for each chunk of cells."""

    place: Location
    shape: tuple[int, int]
    count: int
    scratch: Scratch

    def entries(self) -> Iterator[Array]:
        seen = 0
        with self._pieces() as pieces:
            for piece in pieces:
                records = np.empty(len(piece), _ENTRY)
                for field, size in zip(("cell", "gene"), self.shape, strict=True):
                    if not piece[field].between(1, size).all():
                        raise ValueError(f"it has a {field} beyond its shape")
                    records[field] = piece[field] - 1
                if piece["value"].hasnans:
                    raise ValueError("it has an entry without a value")
                records["value"], seen = piece["value"], seen + len(piece)
                yield records
            if seen != self.count:
                raise ValueError(f"it has {seen} entries, where its header gives {self.count}")

    def read(self, where: tuple[slice, ...]) -> Rows:
        start, stop = where[0].start, where[0].stop
        try:
            records = np.fromfile(self.scratch.folder / str(start), _ENTRY)
        except FileNotFoundError:
            records = np.concatenate(
                [e[(start <= e["cell"]) & (e["cell"] < stop)] for e in self.entries()]
            )
        shape = stop - start, self.shape[1]
        return sp.csr_matrix((records["value"], (records["cell"] - start, records["gene"])), shape)

    @contextmanager
    def _pieces(self) -> Iterator[Any]:
        with reading(self.place) as file:
            _header(file)
            try:
                yield pd.read_csv(
                    file, sep=r"\s+", names=_ENTRY.names, dtype=float, chunksize=_PIECE_ENTRIES
                )
            except ValueError as error:
                raise ValueError(f"{self.place} is damaged: {error}") from None


def _header(file: TextIO) -> str:
    """The comments, and the line of sizes that ends them."""
    lines = []
    for line in file:
        lines.append(line)
        if line.strip() and not line.startswith("%"):
            break
    return "".join(lines)


def _open_matrix_market(place: Location) -> da.Array:
    with reading(place) as file:
        header = _header(file)
    try:
        genes, cells, count, *kind = scipy.io.mminfo(io.BytesIO(header.encode()))
    except ValueError as error:
        raise ValueError(f"{place} is damaged: {error}") from None
    if kind not in (["coordinate", field, "general"] for field in ("integer", "real")):
        raise ValueError(f"{place} holds a matrix of the kind {' '.join(kind)!r}, not 10x counts")
    matrix, size = _MatrixMarket(place, (cells, genes), count, Scratch()), count / max(cells, 1)
    heights = even(cells, chunk_bytes() / (2 * _ENTRY.itemsize * size + 4))
    for start in range(0, cells, heights[0] or 1):
        matrix.scratch.append(str(start), np.empty(0))
    for entries in matrix.entries():
        starts = entries["cell"] // heights[0] * heights[0]
        for start, rows in pd.Series(starts).groupby(starts).indices.items():
            matrix.scratch.append(str(start), entries[rows])
    meta = sp.csr_matrix((0, 0), dtype=np.float32)
    return from_reader(matrix.read, (heights, (genes,)), meta, place, 8 * size + 4)
