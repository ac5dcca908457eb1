"""Every method of ZIP, BPF, AMP-ZIPF and GR-ZIPF on data planted by the model itself, as the table in the manual.

python benchmarks/methods_table.py [MODEL ...]
"""

import sys

import zipfact as zf
from zipfact.inference.zoo import methods_of

MODELS = [
    zf.models.ZIP(rate_shape=6, rate_rate=2),
    zf.models.BPF(factors=2),
    zf.models.AMPZIPF(factors=2, communities=2),
    zf.models.GRZIPF(factors=2, communities=2),
]
REFERENCE = zf.methods.NumPyroNUTS(draws=1000, warmup=500)

for model in MODELS:
    if model.name in sys.argv[1:] or not sys.argv[1:]:
        counts = zf.simulate(model, users=30, items=20).counts
        others = [method for method in methods_of(model) if method != REFERENCE.name]
        print(model.name, zf.compare(model, counts, methods=[*others, REFERENCE]), sep="\n", end="\n\n", flush=True)
