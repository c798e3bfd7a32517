"""Keeps Dask from hashing what the engine puts in a graph."""

from uuid import uuid4


class Unique:
    """Dask names each graph by pickling and hashing all that is in it, several times over. Our
    keys are unique already, so the model and the recipes need no more than a name each."""

    def __dask_tokenize__(self) -> str:
        return str(vars(self).setdefault("_token", uuid4().hex))
