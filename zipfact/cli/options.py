"""Options that several commands share, and the objects that they stand for."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import zipfact as zf
from zipfact.counts.errors import InputError, listing

if TYPE_CHECKING:
    from zipfact.inference.methods import Method

Data = Annotated[
    Path, Argument(metavar="DATA", help="A long table of user, item and value: CSV or TSV, maybe gzipped.")
]
Saved = Annotated[Path, Argument(metavar="MODEL", help="A file saved by `zipfact fit -o`.")]
Items = Annotated[Path | None, Option(help="A table of items with any of region, lat, lon, tags and title.")]
Kind = Annotated[str | None, Option(help="counts, ratings or binary. By default it follows the value column's name.")]
UserColumn = Annotated[str | None, Option(help="The column of users, if it is not found by name or position.")]
ItemColumn = Annotated[str | None, Option(help="The column of items.")]
Value = Annotated[str | None, Option(help="The column of counts or ratings. With none, each row counts 1.")]
Repeats = Annotated[str, Option(help="Where a pair is rated twice: error, or keep the first or the last.")]
Header = Annotated[bool | None, Option("--header/--no-header", help="Needed only where the file leaves it open.")]

ModelName = Annotated[str, Option("--model", help="zip, bpf, hpf or gr-zipf.")]
Factors = Annotated[int | None, Option(help="The number of tastes.  [default: 20]")]
Communities = Annotated[int | None, Option(help="The number of communities, for gr-zipf.  [default: 8]")]
Link = Annotated[str | None, Option(help="bernoulli or poisson, for gr-zipf.  [default: bernoulli]")]
Settings = Annotated[list[str] | None, Option("--set", metavar="NAME=VALUE", help="Any other setting of the model.")]

Guide = Annotated[str | None, Option(help="For generic SVI: mean-field, low-rank, full-rank or point.")]
Chains = Annotated[int | None, Option(help="For MCMC: the number of chains.")]
Draws = Annotated[int | None, Option(help="For MCMC: the draws of each chain.")]
Warmup = Annotated[int | None, Option(help="For MCMC: the warm-up of each chain.")]
Threads = Annotated[int | None, Option(help="By default one per core.")]
Seed = Annotated[int, Option(help="The same seed gives the same result.")]
AsJson = Annotated[bool, Option("--json", help="Print one JSON object.")]

# Commands declare their flags as parameters, and hand them on by these names.
Flags = Mapping[str, Any]
_READING = ("items", "kind", "user_column", "item_column", "value", "repeats", "header")
_MODEL = ("factors", "communities", "link")
_METHOD = ("guide", "chains", "draws", "warmup")


def read_counts(flags: Flags) -> "zf.Counts":
    return zf.read(flags["data"], **_given(flags, _READING))


def build_model(flags: Flags) -> "zf.Model":
    from zipfact.inference.zoo import model_named

    model = model_named(flags["model"].lower())
    settings = _given(flags, _MODEL)
    for setting in flags["settings"] or ():
        name, equals, text = setting.partition("=")
        if not equals:
            raise InputError(f"--set takes NAME=VALUE, such as user_shape=0.1, not {setting!r}.")
        settings[name.strip().replace("-", "_")] = _number_or_text(text.strip())
    known = [field.name for field in fields(model)]
    if unknown := [name for name in settings if name not in known]:
        raise InputError(f"{model.name} has no setting {listing(unknown)}. Its settings are {listing(known, most=30)}.")
    return model(**settings)


def build_methods(names: list[str], flags: Flags) -> list["Method"]:
    """Each method takes those of the flags that apply to it, and every flag must apply to one."""
    from zipfact.inference.methods import as_method

    options, defaults = _given(flags, _METHOD), [as_method(name.strip().lower()) for name in names]
    if unused := [f"--{name}" for name in options if not any(hasattr(method, name) for method in defaults)]:
        raise InputError(f"{' and '.join(unused)} cannot be used with {listing(names)}. Choose another method.")
    return [
        type(method)(**{name: value for name, value in options.items() if hasattr(method, name)}) for method in defaults
    ]


def _given(flags: Flags, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: flags[name] for name in names if flags.get(name) is not None}


def _number_or_text(text: str) -> object:
    for number in (int, float):
        with suppress(ValueError):
            return number(text)
    return text
