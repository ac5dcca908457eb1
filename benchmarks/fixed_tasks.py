"""NDCG@20 of the models and baselines on fixed hold-outs, as the table of docs/studies.md.

    python benchmarks/fixed_tasks.py data/yelp data/gowalla [--only regional als]

Each folder holds visits.csv.gz, items.csv, held-out-trips.csv.gz and held-out-random.csv.gz. als needs implicit.
"""

import argparse
import sys
from pathlib import Path

import pandas as pd

import zipfact as zf

# Regional runs with its defaults. The others have their settings chosen on a split of the training part.
ENTRANTS = {
    "als": ("als", None),
    "ease": ("ease", None),
    "bpf": (zf.models.BPF(), [10, 30, 100]),
    "gr-zipf": (zf.models.GRZIPF(), [10, 30, 100]),
    "regional": (zf.models.Regional(), None),
}

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("folders", nargs="+", type=Path)
parser.add_argument("--only", nargs="+", choices=ENTRANTS, default=list(ENTRANTS))
arguments = parser.parse_args()

columns = {}
for folder in arguments.folders:
    counts = zf.read(folder / "visits.csv.gz", items=folder / "items.csv", kind="binary")
    for split in ("trips", "random"):
        per_user = {}
        for name in arguments.only:
            model, factors = ENTRANTS[name]
            found = zf.evaluate(
                [model], counts, split=split, held_out=folder / f"held-out-{split}.csv.gz", factors=factors
            )
            per_user |= {label: measures["ndcg"].to_numpy() for label, measures in found.per_user.items()}
            print(folder.name, found, "", sep="\n", file=sys.stderr)
        ndcg = pd.DataFrame(per_user)
        best = ndcg.filter(["popularity", "visitor popularity", "als", "ease"]).mean().idxmax()
        gains = ndcg.sub(ndcg[best], axis="index")
        columns[f"{folder.name} {split}"] = {
            label: f"{ndcg[label].mean():.3f} ({gains[label].mean():+.3f} ± {gains[label].sem():.3f})" for label in ndcg
        }
print("NDCG@20 (difference from the best baseline ± its standard error)")
print(pd.DataFrame(columns).to_string())
