"""Save a small fit of each model that has none in this format. Existing fixtures are never rewritten."""

import numpy as np

import zipfact as zf
from zipfact.inference.saving import FORMAT_VERSION

from support import (
    FULL_REGIONAL,
    MODELS,
    REGRESSION,
    ROOT,
    described_counts,
    expected_counts,
    masked_counts,
    small_rows,
)

# Each model by its default method, then the other forms that a posterior is saved in.
CASES = [
    *((name, None) for name in MODELS),
    ("bpf", "gibbs"),
    ("zip", "numpyro-svi"),
    ("zip", "em"),
    ("nnm", "cavi"),
    ("regional", "gibbs"),
    ("zipf-item", "svi"),
    ("zipf-item", "numpyro-svi"),
    ("regional-full", None),
    ("zip-regression", None),
]
ROWS = zf.Counts.from_rows(small_rows().head(40), value="count")
OTHERS = {"zip-regression": (REGRESSION, ROWS), "regional-full": (FULL_REGIONAL, described_counts("ratings"))}

for name, method in CASES:
    path = ROOT / "tests" / "fixtures" / f"v{FORMAT_VERSION}-{name}-{method or 'default'}.zipfact"
    if not path.exists():
        model, counts = OTHERS.get(name) or (MODELS[name], masked_counts())
        fit = zf.fit(model, counts, method=method, sweeps=20)
        fit.save(path)
        np.savetxt(path.with_suffix(".txt"), expected_counts(fit), fmt="%.8g")
