"""The main job on simulated cities."""

from pathlib import Path
from tempfile import TemporaryDirectory

import zipfact as zf
from zipfact.cli import options as o
from zipfact.cli.inputs import require_output
from zipfact.cli.pictures import Report, write_report


def demo(seed: o.Seed = 0, report: Report = None) -> None:
    """Fit, recommend and compare methods on simulated cities. It needs no file and no network."""
    from zipfact.models.core.namespace import has_pyro

    require_output(report)
    counts = zf.simulate_cities(seed=seed).counts
    print(f"1. Simulated visits in four cities: {counts}\n\n2. Closed-form fits", flush=True)
    for model in (
        zf.models.ZIP(),
        zf.models.BPF(factors=4),
        zf.models.GRZIPF(factors=4, communities=4),
        zf.models.Regional(factors=4),
    ):
        fitted = zf.fit(model, counts, sweeps=1000, seed=seed)
        print(f"   {fitted} in {fitted.seconds:.1f} s", flush=True)

    with TemporaryDirectory() as folder:
        fitted.save(Path(folder, "cities.zipfact"))
        fitted = zf.load(Path(folder, "cities.zipfact"))
    best = zf.recommend(fitted, "user-0", n=5, region="city-1", by="taste")
    intervals = zf.predict(fitted, best, of="taste")[["low", "high"]]
    shown = best.join(intervals).join(counts.item_attributes, on="item")
    print("\n3. From the saved fit: what a user of city-0 would like in city-1, with 90% intervals\n")
    print(shown.to_string(index=False, float_format="{:.2f}".format))

    print("\n4. Can the fast fit be trusted? BPF on two small cities, by each kind of method\n", flush=True)
    small = zf.simulate_cities(users=40, items=30, cities=2, seed=seed).counts
    methods = ["cavi", "gibbs", "numpyro-svi", *["pyro-svi"] * has_pyro(), "numpyro-nuts"]
    comparison = zf.compare(zf.models.BPF(factors=2), small, methods=methods, seed=seed)
    print(comparison)
    if not has_pyro():
        print("pyro-svi joins this table once the pyro extra is installed.")
    write_report(comparison, report, seed)
