"""For the tests of saved files. The `rewrite` functions change one part, with checksums to match."""

import io
import json
import zipfile

import numpy as np

import zipfact as zf

# The model and the method of each checkpoint in fixtures/, which was left after 4 of 6 sweeps.
CHECKPOINTS = {
    "cavi": ("hpf", "cavi"),
    "svi": ("zipf-item", zf.methods.SVI(batch=3, zeros=2, heap=True)),
    "gibbs": ("bpf", zf.methods.Gibbs(chains=1, warmup=1, draws=5)),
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
