"""Save a small fit of each model in the present format, and some checkpoints, with their answers. None is rewritten."""

from contextlib import nullcontext
from shutil import copy
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
import pandas as pd

import zipfact as zf
from zipfact.inference.storage.checkpoints import CHECKPOINT_VERSION, write_checkpoint
from zipfact.inference.storage.saving import FORMAT_VERSION
from zipfact.inference.updates.regional import condensing

from support import (
    FULL_REGIONAL,
    MODELS,
    REGRESSION,
    ROOT,
    described_counts,
    expected_counts,
    masked_counts,
    small_rows,
    table,
)
from support.archives import CHECKPOINTS, DEFAULTS, VISITS
from support.gallery import bound, moments_of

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
    ("regional-affinity", None),
    ("zip-regression", None),
    *((name, None) for name in (*DEFAULTS, "rated-bpf", "rated-gr-zipf")),
    *((name, None) for name in ("stack", "stack-placed", "regional-condensed", "hpf-seen")),
]
ROWS = zf.Counts.from_rows(small_rows().head(40), value="count")
OTHERS = {"zip-regression": (REGRESSION, ROWS), "regional-full": (FULL_REGIONAL, described_counts("ratings"))}
# Each user keeps to one of six tags, which a single factor cannot tell.
TAGGED = pd.DataFrame({"item": range(18), "region": "Leeds", "tags": list("abcdef") * 3})
LOYAL = zf.Counts.from_sparse(np.arange(12)[:, None] % 6 == np.arange(18) % 6, items=TAGGED)
OTHERS["regional-affinity"] = zf.models.Regional(factors=1), LOYAL
OTHERS |= {name: (model, VISITS) for name, model in DEFAULTS.items()}
RATED = zf.Counts.from_sparse(np.minimum(table(rate=5.0), 5), kind="ratings")
OTHERS |= {f"rated-{name}": (DEFAULTS[f"plain-{name}"], RATED) for name in ("bpf", "gr-zipf")}
TAGGED_VISITS = zf.read(ROOT / "examples" / "visits.csv", items=ROOT / "examples" / "tagged-venues.csv")
STACK = zf.models.Stack(factors=2, chains=2)
OTHERS |= {"stack": (STACK, masked_counts()), "stack-placed": (STACK, TAGGED_VISITS)}
OTHERS |= {"regional-condensed": (DEFAULTS["plain-regional"], TAGGED_VISITS), "hpf-seen": (MODELS["hpf"], VISITS)}

for name, method in CASES:
    path = ROOT / "tests" / "fixtures" / f"v{FORMAT_VERSION}-{name}-{method or 'default'}.zipfact"
    if not path.exists():
        model, counts = OTHERS.get(name) or (MODELS[name], masked_counts())
        as_if_large = patch.multiple(condensing, _MIN_CELLS=0, _MAX_SHARE=1)
        with as_if_large if name in ("regional-condensed", "stack-placed") else nullcontext():
            fit = zf.fit(model, counts, method=method, sweeps=20)
            fit.save(path, history="seen" if name == "hpf-seen" else "all")
        np.savetxt(path.with_suffix(".txt"), expected_counts(fit), fmt="%.8g")
        if counts is RATED:
            np.savetxt(path.with_suffix(".values"), zf.predict(fit, counts.to_frame())["prediction"], fmt="%.8g")


def write_the_fourth(path, request, fit, record):
    searched = record.trials[-1].sweep if len(record.trials) == 2 else None
    sweep = searched if "search" in path.name else record.position and record.position.sweep
    if sweep == (0 if "annealed" in path.name else 4) and not path.exists():
        write_checkpoint(path, request, fit, record)


for name, (model, counts, method) in CHECKPOINTS.items():
    path = ROOT / "tests" / "fixtures" / f"v{CHECKPOINT_VERSION}-{name}.checkpoint"
    annealed = patch("zipfact.inference.drivers.annealing.length", return_value=4 * (name == "annealed"))
    if not path.exists():
        with patch("zipfact.inference.api.write_checkpoint", write_the_fourth), annealed:
            zf.fit(model, counts, method=method, sweeps=6, checkpoint=path, checkpoint_every=0)
    if not path.with_suffix(".txt").exists():
        with TemporaryDirectory() as folder, annealed:
            ended = zf.fit(model, counts, method=method, sweeps=6, checkpoint=copy(path, folder), resume=True)
        np.savetxt(path.with_suffix(".txt"), ended.objective, fmt="%.8g")

# Between them, these programs have every family that only the compiler gives.
for name in ("masked", "wishart_mixture", "regression", "robust_regression", "hidden_markov"):
    path = ROOT / "tests" / "fixtures" / f"v{FORMAT_VERSION}-{name}.program"
    if not path.exists():
        program, data = bound(name, as_sparse=True)
        (fit := zf.fit(zf.Custom(program), data, sweeps=20)).save(path)
        np.savetxt(path.with_suffix(".moments"), moments_of(fit), fmt="%.10g")
