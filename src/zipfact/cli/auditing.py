"""The commands that judge saved fits."""

from pathlib import Path
from typing import Annotated

from typer import Argument

import zipfact as zf
from zipfact.cli import options as o
from zipfact.cli.inputs import load_fit
from zipfact.cli.output import print_result


def compare_regressions(
    saved: Annotated[list[Path], Argument(metavar="MODEL...", help="Two or more saved regressions of the same rows.")],
    as_json: o.AsJson = False,
) -> None:
    """Test each regression against the one before: by likelihood ratio if they are nested, or else by Vuong's test."""
    print_result(zf.compare_regressions({str(path): load_fit(path) for path in saved}), as_json)
