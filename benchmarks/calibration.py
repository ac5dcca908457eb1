"""Simulation-based calibration of CAVI, Gibbs and NUTS."""

import zipfact as zf

GIBBS = zf.methods.Gibbs(chains=1, draws=2000, warmup=500)
NUTS = zf.methods.NumPyroNUTS(chains=1, draws=1000, warmup=300)
RUNS = [
    (zf.models.ZIP(), "cavi", {"users": 20, "items": 10}),
    (zf.models.ZIP(), GIBBS, {"users": 20, "items": 10}),
    (zf.models.ZIP(), NUTS, {"users": 20, "items": 10, "simulations": 80}),  # it compiles anew for each table
    (zf.models.BPF(factors=2), "cavi", {"simulations": 100}),
    (zf.models.BPF(factors=2), GIBBS, {"simulations": 100}),
]

if __name__ == "__main__":
    for model, method, options in RUNS:
        print(f"{model.name}\n{zf.diagnostics.calibrate(model, method, **options)}\n", flush=True)
