"""The commands that measure models on data: evaluate and study."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

import zipfact as zf
from zipfact.cli import options as o
from zipfact.cli.building import names_in, settings_known_to, settings_of
from zipfact.cli.flags import Argument, Option
from zipfact.cli.inputs import opened, opened_data, read_counts, say_what_was_read
from zipfact.cli.output import print_result
from zipfact.cli.pictures import Plot, require_plot, write_plot
from zipfact.cli.stacking import beyond_a_stack
from zipfact.errors import InputError, listing, require_choice

_STUDIES = ("geography", "hold-outs", "ranking", "likelihood-curves", "item-means", "random-ratings")

Sweeps = Annotated[int | None, Option(help="The most passes over the data in each fit.")]


@dataclass(frozen=True)
class Scoring:
    """Options of `zipfact.evaluate`, under their names there."""

    share: Annotated[float | None, Option(help="Held out: 0.5 of the travellers for trips, else 0.2 of pairs.")] = None
    time_column: Annotated[str | None, Option(help="For --split time, if it is not found by name.")] = None
    time_format: Annotated[str | None, Option(help="Such as %d/%m/%Y, if the dates leave it open.")] = None
    min_user_pairs: Annotated[int, Option(help="First drop users with fewer pairs.")] = 0
    min_item_pairs: Annotated[int, Option(help="First drop items with fewer pairs.")] = 0
    n: Annotated[int, Option("-n", help="The length of the lists.")] = 20
    by: Annotated[str, Option(help="Rank by the expected count (expected), or the latent factors (taste).")] = (
        "expected"
    )
    folds: Annotated[int | None, Option(help="For --split ratings.  [default: 5]")] = None
    sweeps: Sweeps = None
    threads: o.Threads = None
    seed: o.Seed = 0


def evaluate(
    data: o.Data,
    *,
    models: Annotated[
        str | None,
        Option("--models", "--model", metavar="A,B", help=f"Any of {o.MODEL_NAMES}; and the baselines ease and als."),
    ] = None,
    factors: Annotated[str | None, Option(metavar="K,K", help="One number, or several to choose among.")] = None,
    settings: o.Settings,
    method: Annotated[str | None, Option(help="By default each model's best.")] = None,
    split: Annotated[str | None, Option(help="trips, random, time, location or ratings.  [default: random]")] = None,
    held_out: Annotated[Path | None, Option(help="A file of the (user, item) pairs to hold out.")] = None,
    scoring: Scoring,
    reading: o.Reading,
    as_json: o.AsJson = False,
) -> None:
    """Measure how well models recommend held-out pairs, beside popularity and visitor popularity."""
    from zipfact.inference.registry import models_by_name
    from zipfact.models.regional.places import has_place

    names, split = names_in((models or "").lower()), split and split.strip().lower()
    source: Any = opened_data(data, reading, scoring.time_column) if split == "time" else data
    kinds = (model.reads_as for name, model in models_by_name().items() if name in names)
    counts = read_counts(source, reading, kind="ratings" if split == "ratings" else next(filter(None, kinds), None))
    if (time := scoring.time_column) is not None and counts.columns.get("value", "").casefold() == time.casefold():
        raise InputError(f"Column {time!r} was taken for the values. Name those with --value, or say --value none.")
    is_single = beyond_a_stack(settings, method=method) or split == "ratings"
    chosen = _models(names or [("regional" if has_place(counts) else "bpf") if is_single else "stack"], settings)
    listed = _pairs(held_out, reading, counts)
    say_what_was_read()
    evaluation = zf.evaluate(
        chosen,
        counts,
        split=split,
        held_out=listed,
        times=source if split == "time" else None,
        factors=_whole_numbers("--factors", factors),
        method=method and method.strip().lower(),
        **asdict(scoring),
    )
    print_result(evaluation, as_json)


def study(
    name: Annotated[str, Argument(metavar="NAME", help=", ".join(_STUDIES))],
    data: o.Data,
    *,
    models: Annotated[str | None, Option("--models", "--model", metavar="A,B", help="By default the paper's.")] = None,
    factors: Annotated[int | None, Option(help="The number of latent factors, for every model.")] = None,
    settings: o.Settings,
    core: Annotated[str | None, Option(metavar="USERS,ITEMS", help="Keep only so many of the busiest.")] = None,
    runs: Annotated[int | None, Option(help="For hold-outs: how often to repeat it.  [default: 3]")] = None,
    shown: Annotated[Path | None, Option(help="For random-ratings: ratings of items shown at random.")] = None,
    plot: Plot = None,
    sweeps: Sweeps = None,
    reading: o.Reading,
    threads: o.Threads = None,
    seed: o.Seed = 0,
    as_json: o.AsJson = False,
) -> None:
    """Rerun one of the paper's experiments on your own data."""
    name = name.strip().lower().replace("_", "-")
    require_choice("The study", name, _STUDIES)
    if (shown is not None) != (name == "random-ratings"):
        raise InputError("The study random-ratings, and no other, needs --shown: ratings of items shown at random.")
    if runs is not None and name != "hold-outs":
        raise InputError("--runs is only for the study hold-outs. Leave it out.")
    require_plot(plot, data, shown, *reading.files)
    if not models and o.given(settings):
        raise InputError("Name the models that the settings are for, with --models.")
    chosen = _models(names_in(models.lower()), settings) if models else None
    counts = read_counts(data, reading, kind="ratings" if shown else None)
    options = {"models": chosen, "factors": factors, "runs": runs, "sweeps": sweeps, "threads": threads}
    options = o.given(**options, core=_whole_numbers("--core", core), shown=_pairs(shown, reading, counts))
    say_what_was_read()
    found = getattr(zf.studies, name.replace("-", "_"))(counts, seed=seed, **options)
    print_result(found, as_json)
    write_plot(found, plot)


def _pairs(path: Path | None, reading: o.Reading, counts: "zf.Counts") -> Any:
    """A table of pairs, with its columns settled now so that the line on what was read has them."""
    from zipfact.counts.table import pair_table

    return path and pair_table(counts, opened(path, reading, *counts.columns.values()))[0]


def _models(names: list[str], options: o.Settings) -> list["zf.Model | str"]:
    """Each model takes those of the settings that it has, and every setting must apply to one."""
    from zipfact.comparisons.evaluation.baselines import PEERS
    from zipfact.inference.registry import model_named

    settings, kinds = settings_of(options), {name: model_named(name) for name in names if name not in PEERS}
    own = {name: settings.keys() & settings_known_to(kind) for name, kind in kinds.items()}
    if unused := [setting for setting in settings if not any(setting in known for known in own.values())]:
        raise InputError(f"None of {listing(names)} has the setting {listing(unused)}. Leave it out.")
    return [name if name in PEERS else kinds[name](**{key: settings[key] for key in own[name]}) for name in names]


def _whole_numbers(flag: str, text: str | None) -> list[int]:
    try:
        return [int(number) for number in names_in(text)]
    except ValueError:
        raise InputError(f"{flag} takes whole numbers with commas between them, not {text!r}.") from None
