"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

MODEL_NAMES = "zip, nmf, bpf, hpf, zipf, amp-zipf, gr-zipf, regional or nnm"

Data = Annotated[
    Path,
    Argument(
        metavar="DATA",
        help="A table of counts: CSV or the like, xlsx, Parquet, Matrix Market, npz, h5ad or a 10x folder.",
    ),
]
Saved = Annotated[Path, Argument(metavar="MODEL", help="A file saved by `zipfact fit -o`.")]
Items = Annotated[
    Path | None, Option(help="A table of items with any of region, neighbourhood, lat, lon, tags, title.")
]
Users = Annotated[Path | None, Option(help="A table of users with a column home: the region where each lives.")]
Kind = Annotated[str | None, Option(help="counts, ratings or binary. By default it follows the value column's name.")]
UserColumn = Annotated[str | None, Option(help="The column of users, if it is not found by name or position.")]
ItemColumn = Annotated[str | None, Option(help="The column of items.")]
Value = Annotated[str | None, Option(help="The column of counts or ratings. With none, each row counts 1.")]
Repeats = Annotated[str, Option(help="Where a pair is rated twice: error, or keep the first or the last.")]
Wide = Annotated[
    bool | None,
    Option("--wide/--long", help="Whether each user is one row and each item a column, where the file leaves it open."),
]
Header = Annotated[bool | None, Option("--header/--no-header", help="Needed only where the file leaves it open.")]

ModelName = Annotated[
    str | None, Option("--model", help=f"{MODEL_NAMES}. By default regional, if the items have places.")
]
Factors = Annotated[int | None, Option(help="The number of tastes, or for nnm of types.")]
Communities = Annotated[int | None, Option(help="The number of communities, for gr-zipf and amp-zipf.")]
Link = Annotated[str | None, Option(help="bernoulli or poisson, for gr-zipf.  [default: bernoulli]")]
Loss = Annotated[str | None, Option(help="kl or l2, for nmf.  [default: kl]")]
Exposure = Annotated[str | None, Option(help="item, user or constant, for zipf.  [default: item]")]
RateOn = Annotated[str | None, Option(metavar="A,B", help="For zip on a plain table: the columns that set the rate.")]
ZeroOn = Annotated[str | None, Option(metavar="A,B", help="The columns that set the chance of a structural zero.")]
Offset = Annotated[str | None, Option(help="A column that is added to the log rate.")]
Categorical = Annotated[str | None, Option(metavar="A,B", help="Numeric columns to take as categories.")]
Unknown = Annotated[Path | None, Option(help="A file of (user, item) pairs to leave out of the fit: not even zeros.")]
Settings = Annotated[list[str] | None, Option("--set", metavar="NAME=VALUE", help="Any other setting of the model.")]

Guide = Annotated[str | None, Option(help="For generic SVI: mean-field, low-rank, full-rank or point.")]
Chains = Annotated[int | None, Option(help="For MCMC: the number of chains.")]
Draws = Annotated[int | None, Option(help="For MCMC: the draws of each chain.")]
Warmup = Annotated[int | None, Option(help="For MCMC: the warm-up of each chain.")]
Batch = Annotated[int | None, Option(help="For svi: the users or items in a step.")]
Zeros = Annotated[str | None, Option(help="For svi: how many of a user's or item's zeros to sample, or all.")]
Threads = Annotated[int | None, Option(help="By default one per core.")]
Device = Annotated[str, Option(help="cpu, or gpu for cavi on a GPU.")]
Seed = Annotated[int, Option(help="The same seed gives the same result.")]
AsJson = Annotated[bool, Option("--json", help="Print one JSON object.")]
