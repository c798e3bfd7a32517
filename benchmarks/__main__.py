"""Prints a Markdown table for each case, and can write them into the benchmark page."""

import json
import os
import re
import subprocess
import sys
import tempfile
from fnmatch import fnmatch
from pathlib import Path

import click

from benchmarks.cases import all_cases


def run(case, contestant, cold):
    with tempfile.TemporaryDirectory() as empty:
        done = subprocess.run(
            [sys.executable, "-m", "benchmarks.measure", case.name, contestant],
            env=os.environ | ({"NUMBA_CACHE_DIR": empty} if cold else {}),
            capture_output=True,
            text=True,
        )
    if done.returncode:
        return {"skipped": f"failed: {(done.stderr.strip() or 'killed').splitlines()[-1][:80]}"}
    return json.loads(done.stdout.splitlines()[-1])


def table(case, results):
    ours = next(iter(results.values())).get("warm")
    lines = [
        f"**{case.title}**" + (f". Target: {case.target}." if case.target else ""),
        "",
        f"| | warm, s | relative | first call, s | {case.metric} | passes | peak, MB |",
        "|---|--:|--:|--:|--:|--:|--:|",
    ]
    for name, found in results.items():
        if "skipped" in found:
            lines.append(f"| {name} ({found['skipped']}) | | | | | | |")
            continue
        relative = f"{found['warm'] / ours:.1f}x" if ours else ""
        lines.append(
            f"| {name} | {found['warm']:.3g} | {relative} | {found['first']:.3g} "
            f"| {found['score']:.5g} | {found['passes'] or ''} | {found['peak'] / 1e6:.0f} |"
        )
    return "\n".join(lines)


@click.command()
@click.argument("patterns", nargs=-1)
@click.option("--only", default="*", help="Run only the contestants that match.")
@click.option("--cold", is_flag=True, help="Empty Numba's cache, so that first calls compile.")
@click.option("--page", type=Path, help="Put each table between its markers in this page.")
@click.option("--list", "listing", is_flag=True, help="List the cases.")
def main(patterns, only, cold, page, listing):
    """Run the cases whose names match PATTERNS, such as 'nmf-*'; by default all."""
    for case in all_cases().values():
        if patterns and not any(fnmatch(case.name, pattern) for pattern in patterns):
            continue
        if listing:
            click.echo(f"{case.name:24} {case.title}")
            continue
        if case.on_request and case.name not in patterns:
            continue
        names = [name for name in case.contestants if fnmatch(name, only)]
        text = table(case, {name: run(case, name, cold) for name in names})
        click.echo(text + "\n")
        if page:
            block = f"<!-- {case.name} -->\n{text}\n<!-- end -->"
            place = re.compile(f"<!-- {re.escape(case.name)} -->.*?<!-- end -->", re.S)
            updated, found = place.subn(block.replace("\\", "\\\\"), page.read_text())
            page.write_text(updated if found else f"{updated}\n{block}\n")


main()
