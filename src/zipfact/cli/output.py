"""How results are printed."""

import csv
import io
import json
import sys
from collections.abc import Mapping
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

import zipfact as zf
from zipfact.writing import atomic_write


def print_json(result: Mapping[str, Any]) -> None:
    print(json.dumps(result, allow_nan=False))


def print_result(result: Any, as_json: bool) -> None:
    print(json.dumps(result.to_dict(), allow_nan=False) if as_json else result)


def print_facts(facts: Mapping[str, object]) -> None:
    from zipfact.counts.ids import printable

    width = max(map(len, facts))
    for name, fact in facts.items():
        print(f"{name:<{width}}  {printable(fact)}")


def print_fit(fitted: "zf.Fit", output: Path | None, as_json: bool) -> None:
    from zipfact.models.core.base import RegressionModel
    from zipfact.serving.dispersion import overdispersion

    facts = {"model": fitted.model.name, "method": fitted.method, "converged": fitted.converged}
    figures = {fitted.objective_name: float(fitted.objective[-1])}
    summary = zf.summarise_regression(fitted) if isinstance(fitted.model, RegressionModel) else None
    figures |= {site: fitted.to_frames()[site].iloc[0, 0] for site, axes in fitted.model.sites.items() if not axes}
    notes = [*map(str, filter(None, [] if summary else [_ending(fitted), overdispersion(fitted)]))]
    if as_json:
        objective = {"objective_name": fitted.objective_name, "objective": fitted.objective.tolist()}
        parts = summary.to_dict() if summary else {"notes": notes}
        print_json({**facts, **parts, **figures, "seconds": fitted.seconds, **objective})
        return
    shown = {name: f"{figure:.8g}" for name, figure in figures.items()}
    print_facts(
        {**facts, **shown, "seconds": f"{fitted.seconds:.1f}", "saved": output or "no: give -o FILE to keep it"}
    )
    if summary or notes:
        print("", summary or "\n".join(notes), sep="\n")


def _ending(fitted: "zf.Fit") -> str | None:
    from zipfact.inference.posterior.kinds import Draws
    from zipfact.inference.posterior.mixing import how_it_ended

    if not (isinstance(fitted.posterior, Draws) and fitted.posterior.statistics and fitted.converged):
        return None  # a warning has said why not
    return f"The fit has converged: {how_it_ended(fitted.model, fitted.counts, fitted.posterior)}."


def write_rows(frame: Any, key: str, as_json: bool, output: Path | None) -> None:
    """CSV in which no text can pass for a spreadsheet's formula; or JSON, with the rows under `key`."""
    if as_json:
        text = json.dumps({key: frame.astype(object).where(frame.notna(), None).to_dict("records")}) + "\n"
    else:
        text = _as_csv(frame, for_terminal=output is None and sys.stdout.isatty())
    if output is None:
        sys.stdout.write(text)
    else:
        with atomic_write(output) as stream:
            stream.write(text.encode())


def _as_csv(frame: Any, for_terminal: bool) -> str:
    import numpy as np

    from zipfact.counts.ids import as_cell, printable

    @cache
    def spell(text: str) -> str:
        return as_cell(printable(text) if for_terminal else text)

    def spelled(column: Any) -> Any:
        """Several times as quick as pandas' own writer."""
        if column.dtype.kind in "iu" and not column.hasnans:
            return column.tolist()
        if column.dtype.kind not in "Of":
            column = column.astype(str).where(column.notna())
        cells = map("{:.8g}".format if column.dtype.kind == "f" else str, column.dropna().tolist())
        texts = np.full(len(column), "", object)
        texts[column.notna()] = list(map(spell, cells) if column.dtype.kind == "O" else cells)
        return texts.tolist()

    header, columns = list(frame.columns), [spelled(column) for _, column in frame.items()]

    def written(quoting: Any) -> str:
        writer = csv.writer(text := io.StringIO(), lineterminator="\n", quoting=quoting)
        writer.writerows(chain([header], zip(*columns, strict=True)))
        return text.getvalue()

    # Before Python 3.13 a carriage return is left unquoted, and would start a row with whatever follows it.
    return written(csv.QUOTE_ALL) if "\r" in (text := written(csv.QUOTE_MINIMAL)) else text
