"""Which models learn taste, and which geography, on `simulate_cities`. Means over five seeds."""

from dataclasses import replace

import numpy as np
import pandas as pd

import zipfact as zf
from zipfact.comparisons.studies.geography import leak, tastes, transfer

MODELS = {
    "BPF": zf.models.BPF(factors=4),
    "ZIPF, exposure per item": zf.models.ZIPF(factors=4),
    "GR-ZIPF": zf.models.GRZIPF(factors=4, communities=4),
    "Regional": zf.models.Regional(factors=4),
    "Regional, defaults": zf.models.Regional(),
    "Regional, defaults, binary": zf.models.Regional(),
    "Regional, 1 factor": zf.models.Regional(factors=1),
    "AMP-ZIPF": zf.models.AMPZIPF(factors=4),
    "AMP-ZIPF, regions withheld": zf.models.AMPZIPF(factors=4),
}

rows = []
for seed in range(5):
    cities = zf.simulate_cities(seed=seed)
    withheld = replace(cities.counts, item_attributes=cities.counts.item_attributes[[]])
    binary = replace(cities.counts, matrix=cities.counts.matrix.sign(), kind="binary")
    popularity = np.broadcast_to(cities.counts.matrix.sum(axis=0), cities.counts.shape)
    rows.append({"model": "Popularity", **transfer(popularity, cities)._asdict()})
    for name, model in MODELS.items():
        fit = zf.fit(
            model, withheld if "withheld" in name else binary if "binary" in name else cities.counts, seed=seed
        )
        rows.append({"model": name, **transfer(tastes(fit), cities)._asdict(), "leak": leak(fit, cities.truth["city"])})
by_model = pd.DataFrame(rows).groupby("model", sort=False)
print(by_model.mean().assign(worst_away=by_model["away"].min()).round(2))
