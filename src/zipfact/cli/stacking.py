"""The stack on the command line: when `fit` and `evaluate` choose it, and what is printed of it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import zipfact as zf
from zipfact.cli.building import settings_known_to, settings_of
from zipfact.cli.options import Settings
from zipfact.cli.output import print_facts, print_json

_PLACES = {"home": "", "trips": " on trips"}


def beyond_a_stack(settings: Settings, **options: object) -> list[str]:
    """The flags and settings, of those that were given, that only a single model takes. Options are true if given."""
    flags = [f"--{name.replace('_', '-')}" for name, is_given in options.items() if is_given]
    return flags + [name for name in settings_of(settings) if name not in settings_known_to(zf.models.Stack)]


def print_stack(fitted: "zf.Fit", output: Path | None, as_json: bool) -> None:
    report = fitted.report
    validation, chosen = report["validation"], report["chosen"]
    if as_json:
        facts = {"model": fitted.model.name, "method": fitted.method, "converged": fitted.converged}
        objective = {"objective_name": fitted.objective_name, "objective": fitted.objective.tolist()}
        members = {"members": list(validation["home"]["weights"]), "weights": validation["home"]["weights"]}
        details = {"chosen": chosen, "validation": validation, "notes": report["notes"], "steps": report["seconds"]}
        print_json({**facts, "seconds": fitted.seconds, **members, **details, **objective})
        return
    shown: dict[str, object] = {"model": fitted.model.name}
    if "factors" in chosen:
        shown["factors"] = f"{chosen['factors']}, in {chosen['chains']} chain{'s' * (chosen['chains'] > 1)}"
    shown["values"] = "help, and are used" if chosen["values"] else "are not used: only presence is"
    for place, figures in validation.items():
        shown[f"validation{_PLACES[place]}"] = _verdict(figures)
    print_facts(shown | {"seconds": f"{fitted.seconds:.1f}", "saved": output or "no: give -o FILE to keep it"})
    headings = [f"{column}{_PLACES[place]}" for place in validation for column in ("weight", "NDCG alone")]
    print("\n" + "  ".join(["member       ", *headings]))
    for name in validation["home"]["weights"]:
        cells = [x for own in validation.values() for x in (f"{own['weights'][name]:.0%}", f"{own['alone'][name]:.4f}")]
        print("  ".join([f"{name:<13}", *map(str.rjust, cells, map(len, headings))]))
    if report["notes"]:
        print("", *report["notes"], sep="\n")


def _verdict(figures: Mapping[str, Any]) -> str:
    if not figures["lists"]:
        return "none: there was nothing to hold out, so the weights are the defaults"
    scores = f"NDCG@20 {figures['ndcg']:.4f}, against popularity's {figures['alone']['popularity']:.4f}"
    return f"{scores}, over {figures['lists']:,} lists"
