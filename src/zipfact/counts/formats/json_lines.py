"""JSON lines, with an object for each row; or one JSON array of such objects."""

import json
import re

import pandas as pd

from zipfact.counts.columns import Table
from zipfact.counts.files import File
from zipfact.errors import InputError

START = re.compile(r"""\s*(\[\s*)?\{\s*["'][^\n]*?["']\s*:""")


def table(file: File) -> Table:
    text = file.text.strip()
    lines = [text] if text.startswith("[") else file.text.split("\n")
    rows: dict[int, dict[str, object]] = {}
    for number, line in enumerate(lines, start=1):
        try:
            found = json.loads(line) if line.strip() else []
            rows |= {at: {**row} for at, row in enumerate(found if isinstance(found, list) else [found], start=number)}
        except (ValueError, TypeError, RecursionError) as error:
            raise InputError(
                f"Line {number} of {file.path} is not a JSON object ({error}). JSON lines have one on each line."
            ) from None
    # As objects, so that a null does not turn long ids into rounded floats.
    frame = pd.DataFrame(list(rows.values()), index=list(rows), dtype=object)
    for name in frame:
        cells = [cell.strip() if isinstance(cell, str) else cell for cell in frame[name]]
        column = pd.Series(cells, frame.index, dtype=object)
        frame[name] = column if column.hasnans else column.infer_objects()
    return Table(frame, str(file.path))
