"""Every method of ZIP, BPF, AMP-ZIPF and GR-ZIPF on planted data, as the table in the manual.

python benchmarks/methods_table.py [CASE ...]
"""

import sys

import numpy as np

import zipfact as zf
from zipfact.comparisons.agreement import Moments, agreement, moments
from zipfact.comparisons.exact_zip import ExactZIP
from zipfact.inference.zoo import methods_of

AMP = zf.models.AMPZIPF(factors=2, communities=2)
CASES = {
    "zip": zf.models.ZIP(rate_shape=6, rate_rate=2),
    "bpf": zf.models.BPF(factors=2),
    "gr-zipf": zf.models.GRZIPF(factors=2, communities=2),
    "amp-zipf": AMP,
    "amp-zipf-cities": AMP,
}
SIZE = {"users": 30, "items": 20}
REFERENCE = zf.methods.NumPyroNUTS(draws=1000, warmup=500)

for name, model in CASES.items():
    if name in sys.argv[1:] or not sys.argv[1:]:
        counts, _ = zf.simulate_cities(cities=2, tastes=2, **SIZE) if "cities" in name else zf.simulate(model, **SIZE)
        others = [method for method in methods_of(model) if method != REFERENCE.name]
        comparison = zf.compare(model, counts, methods=[*others, REFERENCE])
        print(name, comparison, sep="\n", end="\n\n", flush=True)
        for method, fit in comparison.fits.items() if model.name == "zip" else ():
            exact = ExactZIP(model, fit.counts)
            wanted = Moments(np.array([exact.mean["expected"]]), np.array([exact.sd["expected"]]))
            found = agreement(moments(fit, "expected", np.random.default_rng(0)), wanted)
            print(
                f"{method:12} against the exact posterior: error {found.error_in_sds:.2f}, spread {found.sd_ratio:.2f}"
            )
