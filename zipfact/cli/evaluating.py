"""The commands that measure models on data: evaluate and study."""

from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import zipfact as zf
from zipfact.cli import options as o
from zipfact.cli.building import Flags, build_model, names_in, read_counts
from zipfact.cli.output import print_json
from zipfact.counts.errors import InputError, listing

MinUserPairs = Annotated[int, Option(help="First drop users with fewer pairs.")]
MinItemPairs = Annotated[int, Option(help="First drop items with fewer pairs.")]
Sweeps = Annotated[int | None, Option(help="The most passes over the data in each fit.")]


def evaluate(
    data: o.Data,
    models: Annotated[
        str | None,
        Option("--models", "--model", metavar="A,B", help=f"Any of {o.MODEL_NAMES}; and the baselines ease and als."),
    ] = None,
    split: Annotated[str | None, Option(help="trips, random, time, location or ratings.  [default: random]")] = None,
    held_out: Annotated[Path | None, Option(help="A file of the (user, item) pairs to hold out.")] = None,
    share: Annotated[float | None, Option(help="Held out: 0.5 of the travellers for trips, else 0.2 of pairs.")] = None,
    time_column: Annotated[str | None, Option(help="For --split time, if it is not found by name.")] = None,
    time_format: Annotated[str | None, Option(help="Such as %d/%m/%Y, if the dates leave it open.")] = None,
    min_user_pairs: MinUserPairs = 0,
    min_item_pairs: MinItemPairs = 0,
    factors: Annotated[str | None, Option(metavar="K,K", help="One number, or several to choose among.")] = None,
    n: Annotated[int, Option("-n", help="The length of the lists.")] = 20,
    by: Annotated[str, Option(help="Rank by expected count (expected) or by taste.")] = "expected",
    folds: Annotated[int | None, Option(help="For --split ratings.  [default: 5]")] = None,
    communities: o.Communities = None,
    link: o.Link = None,
    loss: o.Loss = None,
    exposure: o.Exposure = None,
    settings: o.Settings = None,
    method: Annotated[str | None, Option(help="By default each model's best.")] = None,
    sweeps: Sweeps = None,
    items: o.Items = None,
    users: o.Users = None,
    kind: o.Kind = None,
    user_column: o.UserColumn = None,
    item_column: o.ItemColumn = None,
    value: o.Value = None,
    repeats: o.Repeats = "error",
    header: o.Header = None,
    threads: o.Threads = None,
    seed: o.Seed = 0,
    as_json: o.AsJson = False,
) -> None:
    """Measure how well models recommend held-out pairs, beside popularity and visitor popularity."""
    flags = dict(locals())
    from zipfact.counts.headers import as_table
    from zipfact.models.places import has_place

    names, split = names_in((models or "").lower()), split and split.strip().lower()
    counts = read_counts({**flags, "kind": kind or ("ratings" if "nnm" in names or split == "ratings" else None)})
    if time_column is not None and counts.columns.get("value", "").casefold() == time_column.casefold():
        raise InputError(f"Column {time_column!r} was taken for the values. Call it time, or name them with --value.")
    named = (user_column, item_column, value, time_column)
    evaluation = zf.evaluate(
        _models(names or ["regional" if has_place(counts) else "bpf"], flags),
        counts,
        split=split,
        times=as_table(data, names=named, header=header) if split == "time" else None,
        factors=_whole_numbers(factors),
        method=method and method.strip().lower(),
        **{name: flags[name] for name in _HANDED_ON},
    )
    if as_json:
        print_json(evaluation.to_dict())
    else:
        print(evaluation)


_HANDED_ON = (
    *("held_out", "share", "time_column", "time_format", "min_user_pairs", "min_item_pairs"),
    *("n", "by", "folds", "sweeps", "threads", "seed"),
)


def _models(names: list[str], flags: Flags) -> list["zf.Model | str"]:
    """Each model takes those of the settings that it has, and every setting must apply to one."""
    from zipfact.comparisons.evaluation.baselines import PEERS
    from zipfact.inference.zoo import model_named

    given = {name: flags[name] for name in ("communities", "link", "loss", "exposure") if flags.get(name) is not None}
    written = {text.partition("=")[0].strip().replace("-", "_"): text for text in flags["settings"] or ()}
    kinds = {name: model_named(name) for name in names if name not in PEERS}
    own = {name: {field.name for field in fields(kind) if field.repr} for name, kind in kinds.items()}
    if unused := [setting for setting in (*given, *written) if not any(setting in known for known in own.values())]:
        raise InputError(f"None of {listing(names)} has the setting {listing(unused)}. Leave it out.")

    def built(name: str) -> "zf.Model":
        chosen: dict[str, Any] = {setting: given[setting] for setting in given.keys() & own[name]}
        return build_model(kinds[name], {**chosen, "settings": [written[key] for key in written.keys() & own[name]]})

    return [name if name in PEERS else built(name) for name in names]


def _whole_numbers(text: str | None) -> list[int]:
    try:
        return [int(number) for number in names_in(text)]
    except ValueError:
        raise InputError(f"--factors takes whole numbers, such as 10,30,100, not {text!r}.") from None
