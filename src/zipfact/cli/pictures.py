"""The reports and plots that commands write beside their printed result."""

import sys
from pathlib import Path
from typing import Annotated, Any

import zipfact as zf
from zipfact.cli.flags import Option
from zipfact.cli.inputs import require_output
from zipfact.writing import atomic_write

Report = Annotated[
    Path | None, Option(metavar="FILE.html", help="Also check the result, and write a page with a verdict and plots.")
]
Plot = Annotated[Path | None, Option(help="Also draw the result, in a .png, .svg or .pdf file.")]

_ENDINGS = (".png", ".svg", ".pdf")


def write_report(subject: "zf.Fit | zf.Comparison | zf.Audit", path: Path | None, seed: int) -> None:
    if path is not None:
        sys.stdout.flush()
        zf.diagnostics.report(subject, path, seed=seed)
        print(f"The report is in {path}.", file=sys.stderr)


def require_plot(path: Path | None, *inputs: Path | None) -> None:
    """As `require_output`, and the ending must name a format."""
    require_output(path, *inputs)
    if path is not None and path.suffix.lower() not in _ENDINGS:
        raise zf.InputError(f"Cannot draw to {path}. End its name with {', '.join(_ENDINGS)}.")


def write_plot(result: Any, path: Path | None) -> None:
    """`result.plot()`, in the format that the ending names."""
    if path is not None:
        with atomic_write(path) as stream:
            result.plot().savefig(stream, format=path.suffix[1:].lower(), dpi=110)
