"""The benchmark page, in Markdown."""

from collections import defaultdict
from itertools import compress

from benchmarks import inputs, machine
from benchmarks.causes import cause_of
from benchmarks.places import SHELL
from benchmarks.targets import findings, first

_HEAD = """# Benchmarks

`make bench` runs every case and writes this page. `make bench ARGS="'nmf-*'"` runs some cases
again, and `ARGS=--list` names them.

{machine}
- **Inputs** are float32 unless a case says otherwise, from seed {seed} (`DFACTOR_BENCH_SEED`).
  In the tables that have a row for each case, the seed also moves the shapes.
- **Warm** is the median of the calls after the first, over 2 s or more; one over 10 s runs once.
  Each contestant has a process of its own, and its default accuracy.
- **First call** includes lazy imports and loading compiled code. **Peak** is the most that any one
  process grew in that call. For dfactor about 45 MB of that is code.
- Tables with a row for each case give warm times: the best of up to three rounds, in which the
  contestants take turns in one process. Where two metrics stand, the first is dfactor's.
- A **floor** does only what cannot be avoided, such as decoding the store or one matrix product.
- A ratio counts only at equal quality: every variance within 0.001, or an error within
  1.0005 times the peer's. Lower is better in every metric.
"""


def whole(sections, results, rates):
    parts = [_HEAD.format(machine=machine.description(rates), seed=inputs.SEED)]
    parts += ["## Targets that are missed\n", _misses(sections, results)]
    for section in sections:
        if cases := [case for case in section.cases if case.name in results]:
            text = section.text(results) if callable(section.text) else section.text
            parts += [f"\n## {section.title}\n", *[f"{text}\n"] * bool(text)]
            parts.append(tables(section, cases, results))
    return "\n".join(parts) + "\n"


def tables(section, cases, results):
    if section.brief:
        return _brief(cases, results)
    return "\n\n".join(_full(case, results[case.name]) for case in cases)


def _misses(sections, results):
    judged = [
        (finding, section, case)
        for section in sections
        for case in section.cases
        if case.name in results
        for finding in findings(case, results[case.name])
    ]
    missed = sorted(
        (own for own in judged if own[0].distance > 1), key=lambda own: -own[0].distance
    )
    alike = defaultdict(list)
    for own, section, case in missed:
        title = f"{section.title}: {case.title}" if section.brief else case.title
        cause = cause_of(case, own)
        alike[section.title, own.wanted, cause or title].append(
            [title, own.wanted, own.measured, cause]
        )
    rows = [
        [title + f", and {len(more)} more" * bool(more), *rest]
        for (title, *rest), *more in alike.values()
    ]
    count = f"{len(judged) - len(missed)} of {len(judged)} targets are met."
    if not missed:
        return count
    table = _table(["Case", "Target", "Measured", "Cause"], rows, left=4)
    return (
        f"{count} These are the others, worst first. Cases that share a section and a cause\n"
        f"share a row, which gives the worst.\n\n{table}"
    )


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
