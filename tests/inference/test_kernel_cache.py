"""Compiled loops on disk. Each `loop()` stands for a new process."""

import runpy
import subprocess
import sys
from importlib import import_module

import numba
import pytest

from zipfact.inference.kernels import jit
from zipfact.inference.kernels.jit import compiled


@pytest.fixture
def loop(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "kept_loop.py").write_text("TIMES = 2\n\ndef scaled(number):\n    return TIMES * number\n")
    monkeypatch.delitem(sys.modules, "kept_loop", raising=False)
    module = import_module("kept_loop")

    def run(number, times=2):
        module.TIMES = times  # which is compiled in, as a helper from another file is
        scaled = compiled(module.scaled)
        return scaled(number), bool(scaled.stats.cache_hits)

    return run


def test_a_kept_loop_is_used_for_its_own_signature_only(loop):
    assert [loop(4), loop(4), loop(0.25), loop(4)] == [(8, False), (8, True), (0.5, False), (8, True)]


@pytest.mark.slow
def test_a_new_process_runs_kept_loops_without_loading_the_compiler():
    script = """
import sys, zipfact as zf
counts = zf.simulate_cities(users=300, items=120).counts
for model in zf.models.HPF(factors=2), zf.models.GRZIPF(factors=2):
    zf.fit(model, counts, sweeps=2)
    zf.fit(model, counts, method=zf.methods.Gibbs(chains=1), sweeps=60)
print("numba.np.arraymath" in sys.modules)
"""
    printed = [subprocess.check_output([sys.executable, "-W", "ignore", "-c", script], text=True) for _ in range(2)]
    assert printed[1].strip() == "False"


def test_a_change_anywhere_in_the_kernels_refreshes_it_and_removes_the_old_one(loop, monkeypatch, tmp_path):
    loop(4)
    assert loop(4, times=3) == (8, True)
    monkeypatch.setattr(jit, "_SOURCE", "of a later release")
    assert loop(4, times=3) == (12, False)
    assert len(list(tmp_path.rglob("*.nbc"))) == 1


@pytest.mark.parametrize(
    "harm",
    [lambda kept: b"", lambda kept: kept[:-20], lambda kept: kept[:900] + bytes([kept[900] ^ 1]) + kept[901:]],
    ids=["emptied", "cut", "flipped"],
)
def test_a_broken_file_is_replaced(harm, loop, tmp_path):
    loop(4)
    (path,) = tmp_path.rglob("*.nbc")
    path.write_bytes(harm(path.read_bytes()))
    assert [loop(4), loop(4)] == [(8, False), (8, True)]


def test_a_loop_runs_where_its_compiled_code_cannot_be_kept(tmp_path, monkeypatch):
    """A file stands where each cache folder would be made, which stops root too."""
    (tmp_path / "loop.py").write_text("def twice(number):\n    return 2 * number\n")
    (tmp_path / "__pycache__").touch()
    for name in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(tmp_path / "__pycache__"))
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    twice = runpy.run_path(str(tmp_path / "loop.py"))["twice"]
    with pytest.raises(RuntimeError, match="cannot cache"):
        numba.njit(cache=True)(twice)
    assert compiled(twice)(4) == 8
