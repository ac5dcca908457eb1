import gc
import os
from dataclasses import replace
from importlib.metadata import version
from weakref import WeakKeyDictionary

import pytest
from hypothesis import settings

from zipfact.cli import main

# The tests' JAX programs are tiny, so compiling is most of their cost, and these flags halve it. XLA aborts on a flag
# that it does not know, hence the version.
if version("jaxlib").startswith("0.10."):
    os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=1 --xla_cpu_use_fusion_emitters=false")

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=25)
settings.load_profile("seeded")


def pytest_collection_finish():
    """JAX, PyTorch and the rest are loaded by now, and every full collection would walk all their objects again."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def short_search(monkeypatch):
    """For tests that need some fit of Regional or AMP-ZIPF, whose search for a good start is most of its cost."""
    monkeypatch.setattr("zipfact.inference.updates.regional.start._SWEEPS", 2)
    monkeypatch.setattr("zipfact.inference.updates.regional.start._MAX_STARTS", 2)
    monkeypatch.setattr("zipfact.inference.updates.amp_zipf._TRIAL_SWEEPS", 2)


@pytest.fixture(scope="module")
def short_sampler():
    """For modules that need some interval from `predict`, but not one that holds: its Gibbs run is cut to 30 sweeps."""
    from zipfact.serving import sampled

    whole = sampled.short_run
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sampled, "short_run", lambda fit: replace(whole(fit), chains=2, budget=30))
        patch.setattr(
            sampled, "_SAMPLED", WeakKeyDictionary()
        )  # fits are shared with other modules; these runs are not
        yield


@pytest.fixture
def write(tmp_path):
    def write(content, name="table.csv"):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def cli(capsys):
    """Run a command and return its exit status, standard output and standard error."""

    def run(*arguments):
        with pytest.raises(SystemExit) as stopped:
            main([str(argument) for argument in arguments])
        return (stopped.value.code, *capsys.readouterr())

    return run
