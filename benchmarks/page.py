"""The benchmark page in Markdown, the CSV file beside it, and the tables that a run prints."""

import csv
from itertools import compress

from benchmarks import inputs, machine
from benchmarks.places import SHELL
from benchmarks.targets import findings, first, rival

_HEAD = """# Benchmarks

`make bench` runs the cases and writes this page, and [benchmarks.csv](benchmarks.csv), which has
each contestant's times, error, passes and memory. `ARGS="'nmf-*'"` runs some cases again, and
`ARGS=--list` names them. `store-30gb` runs only when it is named.

{machine}
- **Inputs** are float32 unless a case says otherwise, from seed {seed} (`DFACTOR_BENCH_SEED`). The
  real ones are MNIST (LeCun, Cortes and Burges), the UCI digits (Alpaydin and Kaynak),
  CellTypist's sample of cells, the blood cells of Kang et al. (2018), scikit-learn's two
  photographs (danielbuechele), and the docstrings of the installed packages.
- **Times** are warm: the median of the calls after the first, over 2 s or more; a call of over 10
  s runs once. Each contestant has its defaults. In the main cases it also has a process of its
  own; in the others the contestants take turns in one, and the best of up to three rounds counts.
- **Peak** is the most that any one process grew in the first call. For dfactor about 45 MB of that
  is code.

## Main cases

The peer is the fastest at equal error: every variance within 0.001, or an error within 1.0005
times dfactor's. scikit-learn's NMF is also stopped as soon as it gets there. If no peer does, the
row gives the first peer's default fit, and its error as a multiple of dfactor's.
"""
_COLUMNS = ("warm", "first", "score", "passes", "peak", "skipped")


def write(path, sections, results, rates):
    absent = [name for own in sections for name in _not_measured(own, results)]
    sections = [(own, [case for case in own.cases if case.name in results]) for own in sections]
    main = [case for section, cases in sections for case in cases if not section.brief]
    header = ["Case", "Peer", "dfactor", "Peer's time", "Ratio", "Passes", "Peak, MB"]
    texts = (
        (own.title, own.text(results) if callable(own.text) else own.text) for own, _ in sections
    )
    parts = [
        _HEAD.format(machine=machine.description(rates), seed=inputs.SEED),
        _table(header, [_main_row(case, results[case.name]) for case in main], left=2),
        "\n## Targets\n",
        _table(["Section", "Met", "Worst miss"], [_met(*own, results) for own in sections], left=3),
        "\n## Notes\n",
        *(f"- **{title}.** {' '.join(text.split())}" for title, text in texts if text),
        *([f"- **Not measured:** {', '.join(absent)}."] if absent else []),
    ]
    path.write_text("\n".join(parts) + "\n")
    with path.with_suffix(".csv").open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(_records(sections, results))


def _not_measured(section, results):
    names = [f"`{case.name}`" for case in section.cases if case.name not in results]
    return [f'the section "{section.title}"'] if len(names) == len(section.cases) else names


def _main_row(case, results):
    ours, (peer, is_equal) = first(results), rival(case, results)
    if "skipped" in ours:
        return [case.title, ours["skipped"], *[""] * 5]
    cells = ["", _time(ours["warm"]), "", ""]
    if peer:
        theirs = results[peer]
        name = peer if is_equal else f"{peer}, at {theirs['score'] / ours['score']:,.5g}x the error"
        cells = [name, cells[1], _time(theirs["warm"]), f"{theirs['warm'] / ours['warm']:.1f}x"]
    return [case.title, *cells, str(ours["passes"] or ""), f"{ours['peak'] / 1e6:.0f}"]


def _met(section, cases, results):
    judged = [(own, case) for case in cases for own in findings(case, results[case.name])]
    missed = [(own, case) for own, case in judged if own.distance > 1]
    worst = ""
    if missed:
        finding, case = max(missed, key=lambda pair: pair[0].distance)
        worst = f"`{case.name}`: {finding.measured}; wanted {finding.wanted}"
    return [section.title, f"{len(judged) - len(missed)} of {len(judged)}" * bool(judged), worst]


def _records(sections, results):
    yield (
        "section",
        "case",
        "title",
        "metric",
        "contestant",
        "warm_s",
        "first_s",
        "score",
        "passes",
        "peak_bytes",
        "skipped",
        "targets",
    )
    for section, cases in sections:
        for case in cases:
            judged = findings(case, results[case.name])
            targets = "; ".join(
                f"{own.wanted}: {own.measured}{' (missed)' * (own.distance > 1)}" for own in judged
            )
            for name, measured in results[case.name].items():
                values = (measured.get(column) for column in _COLUMNS)
                rounded = (f"{own:.6g}" if isinstance(own, float) else own for own in values)
                yield section.title, case.name, case.title, case.metric, name, *rounded, targets
                targets = ""


def tables(section, cases, results):
    if section.brief:
        return _brief(cases, results)
    return "\n\n".join(_full(case, results[case.name]) for case in cases)


def _full(case, results):
    ours, rows = first(results).get("warm"), []
    for name, found in results.items():
        if "skipped" in found:
            rows.append([f"{name} ({found['skipped']})", *[""] * 6])
            continue
        relative = f"{found['warm'] / ours:.1f}x" if ours else ""
        rows.append(
            [
                name,
                _time(found["warm"]),
                relative,
                _time(found["first"]),
                _score(found),
                str(found["passes"] or ""),
                f"{found['peak'] / 1e6:.0f}" * (name != SHELL),
            ]
        )
    header = ["", "warm", "relative", "first call", case.metric, "passes", "peak, MB"]
    targets = "; ".join(f"{own.wanted}: {_measured(own)}" for own in findings(case, results))
    return f"**{case.title}.**{f' Targets: {targets}.' * bool(targets)}\n\n{_table(header, rows)}"


def _brief(cases, results):
    names = list(dict.fromkeys(name for case in cases for name in results[case.name]))
    rows = []
    for case in cases:
        own = results[case.name]
        times = [_time(own[name]["warm"]) if "warm" in own.get(name, ()) else "" for name in names]
        scores = dict.fromkeys(filter(None, map(_score, own.values())))
        quality = f"{case.metric} {' / '.join(scores)}" if scores else ""
        rows.append([case.title, *times, "; ".join(map(_measured, findings(case, own))), quality])
    return _table(["", *names, "against the target", "quality"], rows)


def _measured(finding):
    return f"**{finding.measured}**" if finding.distance > 1 else finding.measured


def _time(seconds):
    return f"{seconds * 1000:.3g} ms" if seconds < 0.9995 else f"{seconds:.3g} s"


def _score(found):
    score = found.get("score")
    return "" if score is None else f"{score:.5g}" if score > 0.01 else f"{score:.2g}"


def _table(header, rows, left=1):
    rule = ["---"] * left + ["--:"] * (len(header) - left)
    filled = [any(column) for column in zip(*rows, strict=True)]
    return "\n".join(f"| {' | '.join(compress(row, filled))} |" for row in [header, rule, *rows])
