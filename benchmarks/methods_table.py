"""Every method of ZIP, BPF, AMP-ZIPF and GR-ZIPF on planted data.

python benchmarks/methods_table.py [CASE ...]
"""

import sys

import numpy as np

import zipfact as zf
from zipfact.comparisons.checking.exact_zip import ExactZIP
from zipfact.comparisons.diagnostics.agreement import Moments, agreement, moments
from zipfact.inference.registry import methods_of

AMP = zf.models.AMPZIPF(factors=2, communities=2)
BPF = zf.models.BPF(factors=5, user_rate=6)
REFERENCE = zf.methods.NumPyroNUTS(draws=1000, warmup=500)
SHORT_PYRO = zf.methods.PyroNUTS(draws=100, warmup=100, max_tree_depth=6)  # in full, 80 × 50 would take it hours
SAMPLERS = ["cavi", "gibbs", "numpyro-nuts"]


def from_its_prior(model):
    others = [method for method in methods_of(model) if method != REFERENCE.name]
    return model, zf.simulate(model, users=30, items=20).counts, [*others, REFERENCE]


def two_cities(users, items, methods):
    return AMP, zf.simulate_cities(users=users, items=items, cities=2, tastes=2).counts, methods


CASES = {
    "zip": lambda: from_its_prior(zf.models.ZIP(rate_shape=6, rate_rate=2)),
    "bpf": lambda: from_its_prior(zf.models.BPF(factors=2)),
    "gr-zipf": lambda: from_its_prior(zf.models.GRZIPF(factors=2, communities=2)),
    "amp-zipf": lambda: two_cities(80, 50, ["cavi", "svi", "numpyro-svi", "pyro-svi", SHORT_PYRO, *SAMPLERS[1:]]),
    "amp-zipf-samplers": lambda: two_cities(80, 50, SAMPLERS),
    "bpf-samplers": lambda: (BPF, zf.simulate(BPF, users=200, items=300).counts, SAMPLERS),
    "amp-zipf-small": lambda: two_cities(30, 20, ["cavi", "svi", REFERENCE]),
}

for name, case in CASES.items():
    if name in sys.argv[1:] or not sys.argv[1:]:
        model, counts, methods = case()
        comparison = zf.compare(model, counts, methods=methods, threads=1)
        print(name, comparison, sep="\n", end="\n\n", flush=True)
        for method, rate in (comparison.table["ess"] / comparison.table["seconds"]).dropna().items():
            print(f"{method:12} {rate:.1f} effective draws a second, in the worst quantity")
        for method, fit in comparison.fits.items() if model.name == "zip" else ():
            exact = ExactZIP(model, fit.counts)
            wanted = Moments(np.array([exact.mean["expected"]]), np.array([exact.sd["expected"]]))
            found = agreement(moments(fit, "expected", np.random.default_rng(0)), wanted)
            print(
                f"{method:12} against the exact posterior: error {found.error_in_sds:.2f}, spread {found.sd_ratio:.2f}"
            )
