"""Options that several commands share, in records. A command takes a record, and its fields become flags."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

from zipfact.cli.flags import Argument, Option

MODEL_NAMES = "stack, zip, nmf, bpf, hpf, nbf, hurdle, zipf, amp-zipf, gr-zipf, regional or nnm"

_FORMS = "CSV or the like, JSON lines, xlsx, Parquet, Matrix Market, npz, h5ad, 10x, LDA-C or UCI bag of words"
Data = Annotated[Path, Argument(metavar="DATA", help=f"A table of counts: {_FORMS}.")]
Saved = Annotated[Path, Argument(metavar="MODEL", help="A file saved by `zipfact fit -o`.")]
Tags = Annotated[Path | None, Option(help="A table item,tag with one tag a row.")]
Threads = Annotated[int | None, Option(help="By default one per core.")]
Seed = Annotated[int, Option(help="The same seed gives the same result.")]
Zeros = Annotated[
    str | None,
    Option(help="Of a regression: inflated, hurdle or none. For svi: how many of a row's to sample, or all."),
]
AsJson = Annotated[bool, Option("--json", help="Print one JSON object.")]


@dataclass(frozen=True)
class Opening:
    """For every table that a command reads."""

    encoding: Annotated[str | None, Option(help="Of the files that are not Unicode, such as cp1251 or gbk.")] = None
    drop_missing_ids: Annotated[bool, Option("--drop-missing-ids", help="Leave out rows that lack an id.")] = False


@dataclass(frozen=True)
class Rows(Opening):
    """For a table of counts, whose items and kind a saved fit supplies."""

    users: Annotated[Path | None, Option(help="A table of users with a column home: where each lives.")] = None
    friends: Annotated[Path | None, Option(help="A table user,friend with one friendship a row.")] = None
    user_column: Annotated[str | None, Option(help="The column of users, if it is not found by name.")] = None
    item_column: Annotated[str | None, Option(help="The column of items.")] = None
    value: Annotated[
        str | None, Option(help="The column of counts or ratings, or AnnData's layer. With `none` each row counts 1.")
    ] = None
    repeats: Annotated[str, Option(help="For a pair rated twice: error, or keep the first or last in time.")] = "error"
    header: Annotated[bool | None, Option("--header/--no-header", help="Where the file leaves it open.")] = None
    wide: Annotated[bool | None, Option("--wide/--long", help="Whether each item is a column, if in doubt.")] = None
    transpose: Annotated[bool, Option("--transpose", help="Swap users and items, as for genes by cells.")] = False


@dataclass(frozen=True)
class Reading(Rows):
    items: Annotated[Path | None, Option(help="Items, with any of region, lat, lon, tags, title, text, price.")] = None
    tags: Tags = None
    kind: Annotated[
        str | None, Option(help="counts, ratings or binary (implicit feedback). By default by the value's name.")
    ] = None

    @property
    def files(self) -> tuple[Path | None, ...]:
        return self.items, self.tags, self.users, self.friends


@dataclass(frozen=True)
class Settings:
    budget: Annotated[float | None, Option(metavar="SECONDS", help="About the most time that a stack may take.")] = None
    communities: Annotated[int | None, Option(help="The number of communities, for gr-zipf and amp-zipf.")] = None
    link: Annotated[str | None, Option(help="For gr-zipf, bernoulli or poisson; for a hurdle, logit or cloglog.")] = (
        None
    )
    loss: Annotated[str | None, Option(help="kl or l2, for nmf.  [default: kl]")] = None
    exposure: Annotated[str | None, Option(help="item, user or constant, for zipf.  [default: item]")] = None
    others: Annotated[
        list[str] | None, Option("--set", metavar="NAME=VALUE", help="Any other setting or hyperparameter.")
    ] = None


@dataclass(frozen=True)
class ModelChoice(Settings):
    model: Annotated[str | None, Option(help=f"{MODEL_NAMES}. By default stack; for compare, regional.")] = None
    factors: Annotated[int | None, Option(help="The number of latent factors, or for nnm of types.")] = None
    formula: Annotated[str | None, Option(help='A regression, such as "count ~ a * b + (1 | group) | c".')] = None
    family: Annotated[str | None, Option(help="Its counts: poisson or negbin.  [default: poisson]")] = None
    zeros: Zeros = None
    weights: Annotated[str | None, Option(help="A column with the number of observations in each row.")] = None
    rate_on: Annotated[str | None, Option(metavar="A,B", help="In place of a formula: the rate's covariates.")] = None
    zero_on: Annotated[str | None, Option(metavar="A,B", help="Covariates of the chance of a structural zero.")] = None
    offset: Annotated[str | None, Option(help="A column that is added to the log rate.")] = None
    categorical: Annotated[str | None, Option(metavar="A,B", help="Numeric columns to take as categories.")] = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "zeros", None if _is_for_svi(self.zeros) else self.zeros)


@dataclass(frozen=True)
class MethodOptions:
    batch: Annotated[int | None, Option(help="For svi: the users or items in a minibatch.")] = None
    zeros: Zeros = None
    guide: Annotated[str | None, Option(help="For generic SVI: mean-field, low-rank, full-rank or point.")] = None
    chains: Annotated[int | None, Option(help="For MCMC: the number of chains.")] = None
    draws: Annotated[int | None, Option(help="For MCMC: the draws of each chain.")] = None
    warmup: Annotated[int | None, Option(help="For MCMC: the warm-up of each chain.")] = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "zeros", self.zeros if _is_for_svi(self.zeros) else None)


def _is_for_svi(zeros: str | None) -> bool:
    """Two records share the flag --zeros, and its value says which is meant."""
    return zeros is not None and (zeros == "all" or not zeros[:1].isalpha())


def given(record: Any = None, **more: Any) -> dict[str, Any]:
    """The options that have a value: a record's, and for the rest these."""
    options = [*more.items(), *(asdict(record).items() if record else ())]
    return {name: value for name, value in options if value not in (None, [], ())}
