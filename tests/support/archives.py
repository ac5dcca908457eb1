"""For the tests of saved files. The `rewrite` functions change one part, with checksums to match."""

import io
import json
import zipfile

import numpy as np

import zipfact as zf

from support import MODELS, ROOT, masked_counts

VISITS = zf.read(ROOT / "examples" / "visits.csv", items=ROOT / "examples" / "venues.csv")
# With the default priors, which a later release may work out otherwise.
DEFAULTS = {
    f"plain-{model.name}": model
    for model in (
        zf.models.ZIP(),
        *(kind(factors=2) for kind in (zf.models.BPF, zf.models.HPF, zf.models.ZIPF, zf.models.NMF, zf.models.NNM)),
        *(kind(factors=2) for kind in (zf.models.GRZIPF, zf.models.AMPZIPF, zf.models.Regional)),
    )
}
# What each checkpoint in fixtures/ is of. It was left after 4 of 6 sweeps, 4 of a search's second trial, or annealing.
CHECKPOINTS = {
    "cavi": (MODELS["hpf"], masked_counts(), "cavi"),
    "annealed": (MODELS["hpf"], masked_counts(), zf.methods.CAVI(overshoot=0.8)),
    "svi": (MODELS["zipf-item"], masked_counts(), zf.methods.SVI(batch=3, zeros=2, heap=True)),
    "gibbs": (MODELS["bpf"], masked_counts(), zf.methods.Gibbs(chains=1, warmup=1, draws=5)),
    **{name: (DEFAULTS[name], VISITS, "cavi") for name in ("plain-bpf", "plain-hpf", "plain-gr-zipf")},
    "search": (DEFAULTS["plain-regional"], VISITS, "cavi"),
    "numpyro-svi": (MODELS["zip"], masked_counts(), "numpyro-svi"),
}


def rewrite(path, name, content, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path) as archive:
        members = {member: archive.read(member) for member in archive.namelist()}
    with zipfile.ZipFile(path, "w", compression) as archive:
        for member, old in members.items():
            archive.writestr(member, content(old) if member == name else old)


def rewrite_manifest(path, keys, value):
    def changed(old):
        part = manifest = json.loads(old)
        for key in keys[:-1]:
            part = part[key]
        part[keys[-1]] = value
        return json.dumps(manifest)

    rewrite(path, "zipfact.json", changed)


def rewrite_array(path, name, array):
    """`array` may be a function of the old one."""

    def changed(old):
        np.save(buffer := io.BytesIO(), array(np.load(io.BytesIO(old))) if callable(array) else array)
        return buffer.getvalue()

    rewrite(path, f"{name}.npy", changed)
