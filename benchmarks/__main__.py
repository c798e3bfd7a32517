"""Runs the cases, prints their tables, and writes the benchmark page from all results so far."""

import json
import subprocess
import sys
from fnmatch import fnmatch
from pathlib import Path

import click

from benchmarks import inputs, machine, page
from benchmarks.cases import all_sections

RESULTS = inputs.FOLDER / f"seed{inputs.SEED}-results.json"


def measured(pattern, cases):
    """From a process of its own. If that fails, the error goes to the first case without one."""
    command = [sys.executable, "-m", "benchmarks.measure", pattern, *(case.name for case in cases)]
    done, results = subprocess.run(command, capture_output=True, text=True), {}
    for line in done.stdout.splitlines():
        results |= json.loads(line) if line.startswith("{") else {}
    if left := [case for case in cases if case.name not in results]:
        click.echo(done.stderr, err=True)
        error = (done.stderr.strip() or "killed").splitlines()[-1][:80]
        names = (name for name in left[0].contestants if fnmatch(name, pattern))
        results[left[0].name] = {name: {"skipped": f"failed: {error}"} for name in names}
        results |= measured(pattern, left[1:]) if left[1:] else {}
    return results


def run(section, cases, only):
    if section.brief:
        yield cases, measured(only, cases)
        return
    for case in cases:
        names = [name for name in case.contestants if fnmatch(name, only)]
        yield [case], {case.name: {n: measured(n, [case])[case.name][n] for n in names}}


@click.command()
@click.argument("patterns", nargs=-1)
@click.option("--only", default="*", help="Run only the contestants that match, and keep nothing.")
@click.option("--page", "target", type=Path, help="Write the page here, once all cases have run.")
@click.option("--list", "listing", is_flag=True, help="List the cases.")
def main(patterns, only, target, listing):
    """Run the cases whose names match PATTERNS, such as 'nmf-*'; by default all."""

    def wanted(case):
        if not any(fnmatch(name, only) for name in case.contestants):
            return False
        if case.on_request and not listing:
            return case.name in patterns
        return any(fnmatch(case.name, pattern) for pattern in patterns or ["*"])

    kept = json.loads(RESULTS.read_text()) if RESULTS.exists() else {"cases": {}, "rates": []}
    for section in all_sections():
        cases = list(filter(wanted, section.cases))
        if listing:
            click.echo("".join(f"{case.name:40} {case.title}\n" for case in cases), nl=False)
        for done, results in run(section, cases, only) if cases and not listing else ():
            click.echo(page.tables(section, done, results) + "\n")
            if only == "*":
                kept["cases"] |= results
                kept["rates"].append(machine.gigaflops())
                RESULTS.write_text(json.dumps(kept))
    usual = {case.name for own in all_sections() for case in own.cases if not case.on_request}
    if target and usual <= set(kept["cases"]):
        page.write(target, all_sections(), kept["cases"], kept["rates"])
    elif target and not listing:
        click.echo(f"{target} stays as it is until every case has been run.")


main()
