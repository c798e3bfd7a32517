import dask.array as da
import numcodecs
import numpy as np
import pytest
import xarray as xr
import zarr
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import dfactor
from dfactor.inputs.containers import as_matrix
from dfactor.io.zarr_reads import in_batches, with_checked_reads
from tests.containers import stored
from tests.planted import ocean

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")
COUNTS = np.random.default_rng(0).poisson(0.7, (50, 9)).astype("i2")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"compressors": None},
        {"compressors": zarr.codecs.BloscCodec()},
        {"compressors": zarr.codecs.GzipCodec()},
        {"zarr_format": 2, "compressors": numcodecs.Zlib()},
        {"zarr_format": 2, "order": "F"},
        {"zarr_format": 2, "order": "F", "compressors": None},
        {"zarr_format": 2, "order": "F", "compressors": numcodecs.Zlib()},
        {"shards": (14, 8)},
        {"filters": [zarr.codecs.TransposeCodec(order=(1, 0))]},
        {"serializer": zarr.codecs.BytesCodec(endian="big")},
    ],
)
def test_reads_in_batches_equal_the_data(tmp_path, options):
    x = COUNTS.copy()
    x[:7] = 0  # These chunks are not stored at all.
    path = stored(x, tmp_path, (7, 4), **options)

    @given(chunks=st.tuples(st.integers(5, 50), st.integers(2, 9)))
    def check(chunks):
        array, places = with_checked_reads(da.from_array(zarr.open_array(path), chunks))
        assert (in_batches(array).npartitions, places) == (1, (str(path),))
        assert_array_equal(in_batches(array).compute(), x)
        assert_array_equal(in_batches(array + 1).compute(), x + 1)

    check()


def test_xarrays_own_selection_and_decoding_are_respected(tmp_path):
    sst = ocean().fillna(0)
    sst.chunk(time=7).to_zarr(tmp_path / "a.zarr")
    assert (
        in_batches(with_checked_reads(xr.open_zarr(tmp_path / "a.zarr").sst.data)[0]).npartitions
        == 1
    )
    backwards = xr.open_zarr(tmp_path / "a.zarr", chunks=None).sst[::-1].chunk(time=9)
    assert_array_equal(in_batches(with_checked_reads(backwards.data)[0]), sst[::-1])


@pytest.mark.parametrize("opener", [str, xr.open_zarr, lambda path: zarr.open_array(path / "x")])
def test_zeros_of_format_2_stay_zeros(tmp_path, opener):
    group = zarr.open_group(tmp_path / "c.zarr", zarr_format=2)
    group.create_array("x", data=COUNTS, fill_value=0, attributes={"_ARRAY_DIMENSIONS": ["c", "g"]})
    zarr.consolidate_metadata(group.store)
    found = dfactor.PCA(3).fit(opener(tmp_path / "c.zarr")).explained_variance_
    assert_allclose(found, dfactor.PCA(3).fit(COUNTS).explained_variance_, rtol=1e-5)


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("opener", [str, lambda p: p / "sst", lambda p: zarr.open_array(p / "sst")])
def test_packed_integers_are_decoded(tmp_path, opener, zarr_format):
    sst = ocean().stack(cell=["lat", "lon"]).reset_index("cell")
    packing = {"dtype": "i2", "scale_factor": 0.001, "add_offset": 5.0, "_FillValue": -32768}
    sst.to_zarr(tmp_path / "p.zarr", encoding={"sst": packing}, zarr_format=zarr_format)
    found = dfactor.PCA(3).fit(opener(tmp_path / "p.zarr")).explained_variance_
    assert_allclose(found, dfactor.PCA(3).fit(sst).explained_variance_, rtol=1e-3)


def test_open_names_what_is_there(tmp_path):
    xr.Dataset({"a": ocean(), "b": ocean(1)}).to_zarr(tmp_path / "d.zarr")
    assert isinstance(dfactor.open(tmp_path / "d.zarr"), xr.Dataset)
    assert dfactor.open(tmp_path / "d.zarr", "b").chunks
    assert dfactor.open(stored(COUNTS, tmp_path)).dims == ("row", "column")
    with pytest.raises(ValueError, match="no variable 'c'.*'a', 'b'"):
        dfactor.open(tmp_path / "d.zarr", "c")
    with pytest.raises(FileNotFoundError, match="nothing at"):
        dfactor.open(tmp_path / "absent.zarr")


@pytest.mark.parametrize(
    "codec", [None, *(getattr(zarr.codecs, f"{name}Codec")() for name in ("Zstd", "Blosc", "Gzip"))]
)
@pytest.mark.parametrize("damage", ["rubbish", "too few values"])
def test_a_damaged_chunk_is_named(tmp_path, codec, damage):
    path, short = (stored(COUNTS, tmp_path, (rows, 9), compressors=codec) for rows in (37, 5))
    (path / "c/1/0").write_bytes(
        b"rubbish" if damage == "rubbish" else (short / "c/0/0").read_bytes()
    )
    with pytest.raises(ValueError, match="c/1/0 is damaged"):
        dfactor.PCA(2).fit(path)


@pytest.mark.parametrize("encoding", [{}, {"scale_factor": 0.5}, {"shards": (14, 9)}])
def test_a_store_that_is_gone_does_not_read_as_fill_values(tmp_path, encoding):
    path = tmp_path / "x.zarr"
    data = xr.Dataset({"x": (("a", "b"), COUNTS.astype("f4"))})
    data.to_zarr(path, encoding={"x": {"chunks": (7, 9), **encoding}})
    values = as_matrix(xr.open_zarr(path).x).values
    assert_array_equal(values, COUNTS)
    path.rename(tmp_path / "moved")
    with pytest.raises(FileNotFoundError, match="x is not visible"):
        values.compute()
