"""Keeps the tokens that URLs may hold out of everything that is printed."""

import re

_USER = re.compile(r"(?<=://)[^/\s]*@")
_QUERY = re.compile(r"""(://[^\s?'"]*)\?[^\s'"]*""")


def redacted(text: str) -> str:
    """Without the user and the query of any URL in it."""
    return _QUERY.sub(r"\1", _USER.sub("", text))
