"""How well new users and new items are served without a refit: `python benchmarks/newcomers.py DATA ITEMS`.

A random tenth of the users and a tenth of the items are kept from the fit. The new users are folded in on 80% of their
pairs and scored on the rest, beside a fit that had those 80% from the start. The new items are added from their tags
and ranked among themselves for each old user, beside the same items with their tags shuffled.
"""

import argparse
import time
import warnings

import numpy as np
import pandas as pd

import zipfact as zf
from zipfact.counts.table import subtable
from zipfact.inference.registry import model_named

N = 20


def ndcg(fit, wanted, **options):
    """For each user of the pairs in `wanted`."""
    sizes, gains = wanted.groupby("user").size(), 1 / np.log2(np.arange(N) + 2)
    hits = zf.recommend(fit, sizes.index, n=N, **options).merge(wanted)
    found = pd.Series(gains[hits["rank"] - 1]).groupby(hits["user"]).sum().reindex(sizes.index, fill_value=0)
    return found / gains.cumsum()[np.minimum(sizes, N) - 1]


def report(what, ours, rival, theirs):
    difference = ours - theirs
    gain = f"{difference.mean():+.3f} ± {difference.sem():.3f}"
    print(f"| {what} | {ours.mean():.3f} | {rival} | {theirs.mean():.3f} | {gain} |")


def measure(model, counts, rng):
    is_new_user, is_new_item = (rng.random(size) < 0.1 for size in counts.shape)
    (old_users, new_users), (old_items, new_items) = (
        (np.flatnonzero(~is_new), np.flatnonzero(is_new)) for is_new in (is_new_user, is_new_item)
    )
    old = subtable(counts, old_users, old_items)
    fit = zf.fit(model, old)

    pairs = subtable(counts, new_users, old_items).to_frame()
    is_told = rng.random(len(pairs)) < 0.8
    told, wanted = pairs[is_told], pairs[~is_told & pairs["user"].isin(pairs["user"][is_told])]
    began = time.perf_counter()
    folded = zf.fold_in(fit, told)
    seconds = time.perf_counter() - began
    refit = zf.fit(model, old.merge(zf.Counts.from_frame(told, kind=counts.kind)))
    what = f"{model.name}: {told['user'].nunique():,} new users in {seconds:.1f} s"
    report(what, ndcg(folded, wanted), f"a refit in {refit.seconds:.1f} s", ndcg(refit, wanted))

    table = counts.item_attributes.iloc[new_items].rename_axis("item").reset_index()
    wanted = subtable(counts, old_users, new_items).to_frame()
    shuffled = table.assign(tags=rng.permutation(table["tags"].to_numpy()))
    ours, theirs = (ndcg(zf.add_items(fit, items), wanted, pool=table["item"]) for items in (table, shuffled))
    report(f"{model.name}: {len(table):,} new items", ours, "tags shuffled", theirs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a table of visits")
    parser.add_argument("items", help="its items table, with tags")
    parser.add_argument("--models", nargs="+", default=["bpf", "regional"])
    arguments = parser.parse_args()
    counts = zf.read(arguments.data, items=arguments.items, kind="binary")
    warnings.simplefilter("ignore", zf.InputWarning)  # of the rare tags that only new items have
    print(
        f"{counts}\n\n| Added | NDCG@{N} | Beside | NDCG@{N} | Paired difference ± its standard error |"
        + "\n"
        + "| --- " * 5
        + "|"
    )
    for name in arguments.models:
        measure(model_named(name)(), counts, np.random.default_rng(0))


if __name__ == "__main__":
    main()
