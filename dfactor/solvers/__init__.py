"""Each algorithm as passes over blocks. Nothing here knows of Dask, labels or storage."""
