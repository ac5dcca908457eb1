"""How results are printed."""

import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import zipfact as zf


def print_json(result: Mapping[str, Any]) -> None:
    print(json.dumps(result, allow_nan=False))


def print_facts(facts: Mapping[str, object]) -> None:
    width = max(map(len, facts))
    for name, fact in facts.items():
        print(f"{name:<{width}}  {fact}")


def write_rows(frame: Any, key: str, as_json: bool, output: Path | None) -> None:
    """CSV in which no text can pass for a spreadsheet's formula; or JSON, with the rows under `key`."""
    from zipfact.counts.files import atomic_write
    from zipfact.counts.ids import as_cell

    if as_json:
        text = json.dumps({key: frame.astype(object).where(frame.notna(), None).to_dict("records")}) + "\n"
    else:
        texts = [name for name in frame if frame[name].dtype.kind == "O"]
        spelled = {name: frame[name].map(lambda cell: as_cell(str(cell)), na_action="ignore") for name in texts}
        text = frame.assign(**spelled).to_csv(index=False, float_format="%.8g", lineterminator="\n")
    if output is None:
        sys.stdout.write(text)
    else:
        with atomic_write(output) as stream:
            stream.write(text.encode())


def require_output(output: Path | None, *inputs: Path | None) -> None:
    """Check the destination before the work is done, and never write over an input."""
    from zipfact.counts.files import require_writable

    if output is not None:
        require_writable(output)
        if any(source is not None and source.resolve() == output.resolve() for source in inputs):
            raise zf.InputError(f"{output} is also an input, and would be lost. Give -o another name.")
