import tempfile

import numcodecs
import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st
from zarr.codecs import BloscCodec, BytesCodec, TransposeCodec

from dfactor.io.zarr_chunks import is_usual, read_usual
from dfactor.io.zarr_reads import checked

X = np.random.default_rng(0).integers(1, 20, (13, 7, 3))
LAYOUTS = [
    {},
    {"compressors": [BloscCodec()]},
    {"zarr_format": 2},
    {"zarr_format": 2, "compressors": numcodecs.Blosc()},
]


@given(
    layout=st.sampled_from(LAYOUTS),
    dtype=st.sampled_from(["u1", "i2", "f4", "f8"]),
    chunks=st.tuples(st.integers(2, 14), st.sampled_from([3, 7]), st.sampled_from([2, 3])),
    rows=st.tuples(st.integers(0, 15), st.integers(0, 15)),
    first=st.sampled_from([None, 2]),
)
def test_any_box_is_what_zarr_reads(layout, dtype, chunks, rows, first):
    key = slice(*rows), slice(first, None), slice(None)
    with tempfile.TemporaryDirectory() as folder:
        array = zarr.create_array(folder, data=X.astype(dtype), chunks=chunks, **layout)
        assert is_usual(array)
        np.testing.assert_array_equal(
            read_usual(array, folder, key), X.astype(dtype)[key], strict=True
        )


@pytest.mark.parametrize(
    "layout",
    [
        {"serializer": BytesCodec(endian="big")},
        {"filters": [TransposeCodec(order=(2, 1, 0))]},
        {"zarr_format": 2, "order": "F"},
        {"shards": (8, 7, 3)},
        {"compressors": None},
    ],
)
def test_what_is_unusual_is_left_to_zarr(tmp_path, layout):
    array = zarr.create_array(tmp_path, data=X, chunks=(4, 7, 3), **layout)
    assert not is_usual(array)
    np.testing.assert_array_equal(checked(array)[:, :, :], X)


@pytest.mark.parametrize("missing", [1, 8, 400])
@pytest.mark.parametrize("layout", LAYOUTS[2:])
def test_a_short_chunk_is_an_error(tmp_path, layout, missing):
    array = zarr.create_array(tmp_path, data=X, chunks=(4, 7, 3), **layout)
    (tmp_path / "1.0.0").write_bytes(array.compressors[0].encode(X[4:8].tobytes()[:-missing]))
    with pytest.raises(ValueError, match=r"1\.0\.0 is damaged"):
        checked(array)[:, :, :]
