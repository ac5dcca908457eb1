"""The commands that judge saved fits."""

from pathlib import Path
from typing import Annotated

import zipfact as zf
from zipfact.cli import options as o
from zipfact.cli.flags import Argument, Option
from zipfact.cli.inputs import load_fit, require_output
from zipfact.cli.output import print_result
from zipfact.cli.pictures import Report, write_report


def audit(
    saved: o.Saved,
    budget: Annotated[float, Option(metavar="SECONDS", help="About the most time for the sampler, on one core.")] = 60,
    threads: o.Threads = None,
    seed: o.Seed = 0,
    report: Report = None,
    as_json: o.AsJson = False,
) -> None:
    """Say whether a fit's means, intervals, lists and factors can be trusted, and what to do where they cannot."""
    require_output(report, saved)
    found = zf.audit(load_fit(saved, report), budget=budget, threads=threads, seed=seed)
    print_result(found, as_json)
    write_report(found, report, seed)


def compare_regressions(
    saved: Annotated[list[Path], Argument(metavar="MODEL...", help="Two or more saved regressions of the same rows.")],
    as_json: o.AsJson = False,
) -> None:
    """Test each regression against the one before: by likelihood ratio if they are nested, or else by Vuong's test."""
    print_result(zf.compare_regressions({str(path): load_fit(path) for path in saved}), as_json)
