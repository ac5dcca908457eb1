"""What each part of the regional model adds to NDCG@20 on fixed hold-outs.

    python benchmarks/regional_parts.py data/yelp data/gowalla

The folders are those of fixed_tasks.py.
"""

import sys
from pathlib import Path

import zipfact as zf

CHANGES = {
    "defaults": {},
    "no taste": {"factors": 1, "affinity": False},
    "no affinity": {"affinity": False},
    "no tags": {"tags": False},
    "no visitors": {"visitors": False},
    "no popularity": {"popularity": False},
    "no districts": {"districts": False},
    "nor neighbourhoods": {"districts": False, "neighbourhoods": False},
    "with the gate": {"gate": True, "exposure_shape": 2.0},
}

for folder in map(Path, sys.argv[1:]):
    counts = zf.read(folder / "visits.csv.gz", items=folder / "items.csv", kind="binary")
    changes = {
        name: change
        for name, change in CHANGES.items()
        if "tags" in counts.item_attributes or name not in ("no tags", "no affinity")
    }
    for split in ("trips", "random"):
        ndcg = {}
        for name, change in changes.items():
            found = zf.evaluate(
                {name: zf.models.Regional(**change)}, counts, held_out=folder / f"held-out-{split}.csv.gz"
            )
            ndcg[name] = found.per_user[name]["ndcg"]
            gain = ndcg[name] - ndcg["defaults"]
            print(
                f"{folder.name} {split:6} {name:18} {ndcg[name].mean():.4f} {gain.mean():+.4f} ± {gain.sem():.4f}, "
                f"fitted in {found.fits[name].seconds:.0f} s",
                flush=True,
            )
