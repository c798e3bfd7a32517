"""Writes api.md from the docstrings: ``python docs/make_api.py``. A test keeps it current."""

import inspect
import re
from pathlib import Path

import dfactor
import dfactor.plot

PAGE = Path(__file__).with_name("api.md")
HEAD = """# API reference

Made from the docstrings by `docs/make_api.py`. Every estimator also has `save`, `to_dataset` and
`n_passes_`, and those of a matrix take [`preprocess=`](omics.md).
"""
INTERNAL = {
    "declared",
    "learn",
    "loadings",
    "named_features",
    "outputs",
    "result",
    "grid_of",
    "ahead",
}


def signature(name, function):
    found = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in found.parameters.values() if p.name != "self"]
    return name + str(found.replace(parameters=bare, return_annotation=found.empty))


def text(owner):
    """Without the examples, which the other pages have, and the rules under headings."""
    described = re.split(r"\n\nExamples\n-+\n", inspect.getdoc(owner) or "")[0]
    return re.sub(r"\n-{3,}", ":", described)


def methods(owner):
    for name in sorted(set(dir(owner)) - INTERNAL - {"save", "to_dataset"}):
        member = getattr(owner, name, None)
        member = inspect.unwrap(member) if inspect.isfunction(member) else None
        if member and name[0] != "_" and member.__module__.startswith("dfactor."):
            indented = "\n".join(f"    {line}".rstrip() for line in text(member).splitlines())
            yield f"{signature('.' + name, member)}\n{indented}".rstrip()


def page():
    members = {name: getattr(dfactor, name) for name in dfactor.__all__}
    members |= {f"plot.{name}": getattr(dfactor.plot, name) for name in dfactor.plot.__all__}
    sections = [HEAD]
    for name, member in members.items():
        parts = [signature(name, member), text(member)]
        parts += methods(member) if inspect.isclass(member) else []
        sections.append(f"## {name}\n\n```text\n" + "\n\n".join(parts) + "\n```\n")
    return "\n".join(sections)


if __name__ == "__main__":
    PAGE.write_text(page())
