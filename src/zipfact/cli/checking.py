"""The command that checks a model's updates."""

import sys
from typing import Annotated

from zipfact.cli import options
from zipfact.cli.building import build_model, settings_of
from zipfact.cli.flags import Argument, Option
from zipfact.cli.output import print_json
from zipfact.errors import InputError


def check(
    model: Annotated[str | None, Argument(metavar="MODEL", help="A model of the zoo, such as bpf.")] = None,
    *,
    plant: Annotated[str | None, Option(metavar="ERRATUM", help="Put one of the paper's errata in first.")] = None,
    list_errata: Annotated[bool, Option("--list-errata", help="List the errata, or only the model's.")] = False,
    settings: options.Settings,
    seed: options.Seed = 0,
    as_json: options.AsJson = False,
) -> None:
    """Check a model's updates against its program. The exit status is 1 unless everything passes."""
    import zipfact as zf
    from zipfact.comparisons.checking.errata import check_planted
    from zipfact.inference.registry import model_named
    from zipfact.models.core.base import RegressionModel

    kind = None if model is None else model_named(model.lower())
    if list_errata:
        _print_errata(None if kind is None else kind.name, as_json)
        return
    if kind is None:
        raise InputError("Name a model, as in zipfact check bpf, or give --list-errata.")
    chosen = build_model(kind, settings_of(settings))
    if plant is None and issubclass(kind, RegressionModel) and not settings.others:
        # The table is made up, and so are its columns.
        chosen = build_model(kind, {"rate_on": ["a", "b"], "zero_on": ["a"], "offset": "c"})
    result = zf.check(chosen, seed=seed) if plant is None else check_planted(chosen, plant.lower(), seed)
    if as_json:
        print_json({**result.to_dict(), "model": kind.name, "planted": plant})
    else:
        print(result)
    if not result.passed:
        sys.exit(1)


def _print_errata(model: str | None, as_json: bool) -> None:
    from zipfact.comparisons.checking.errata import ERRATA

    errata = [erratum for erratum in ERRATA if model in (None, erratum.model)]
    if as_json:
        print_json(
            {"errata": [{key: getattr(one, key) for key in ("model", "name", "printed", "right")} for one in errata]}
        )
        return
    for erratum in errata:
        print(f"{erratum.model:<9} {erratum.name:<16} printed: {erratum.printed}; right: {erratum.right}")
