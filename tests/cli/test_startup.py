"""What a command pays for before it answers, judged by what it imports and compiles."""

import subprocess
import sys

import pytest

import zipfact as zf

from support import ROOT
from support.served import MODELS, fitted

# Runs each command in turn. Numba announces every function that it compiles, whether or not it keeps it on disk.
WATCH = """
import sys
from zipfact.cli import main

compiled = []
if COUNTS:
    from numba.core import event
    event.register("numba:compile", recorder := event.RecordingListener())
    compiled = recorder.buffer
for command in sys.argv[1:]:
    try:
        main(command.split())
    except SystemExit as stop:
        assert not stop.code, command
print(len(compiled), *sys.modules, file=sys.stderr)
"""


def watched(commands, program=WATCH, counts=False):
    """How often Numba compiled, if that is counted, and the modules that were imported."""
    program = program.replace("COUNTS", str(counts))
    ran = subprocess.run([sys.executable, "-c", program, *commands], capture_output=True, text=True, check=True)
    compiled, *modules = ran.stderr.splitlines()[-1].split()
    return int(compiled), set(modules)


def test_no_help_page_imports_the_numerical_libraries():
    from zipfact.cli import app

    imported = watched(["--help", *(f"{name} --help" for name in app.commands)])[1]
    assert "click" in imported
    assert not imported & {"numpy", "scipy", "pandas", "pyarrow", "numba", "jax", "torch", "matplotlib"}


def test_lists_from_a_saved_fit_load_neither_numba_nor_the_code_that_fits(tmp_path):
    fitted(MODELS["hpf"]).save(saved := tmp_path / "hpf")
    imported = watched([f"recommend {saved} --user 0", f"recommend {saved} --all", f"similar {saved} --item 0"])[1]
    assert "zipfact.serving.recommending" in imported
    assert not imported & {
        "numba",
        "jax",
        "scipy.special",
        *(f"zipfact.inference.{name}" for name in ("api", "updates", "stack", "custom")),
    }


def test_nor_does_a_stack_need_numba_for_one_list(tmp_path):
    zf.fit(zf.models.Stack(factors=2, chains=1), zf.read(ROOT / "examples" / "visits.csv"), sweeps=2).save(
        tmp_path / "m"
    )
    assert not watched([f"recommend {tmp_path / 'm'} --user user-0"])[1] & {"numba", "zipfact.inference.api"}


@pytest.mark.slow
def test_a_second_recommend_compiles_nothing_and_imports_no_framework_for_any_model(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cases = [*((name, "default") for name in MODELS), ("hpf", "gibbs"), ("regional-gated", "guide")]
    commands = [f"recommend {name}-{form} --user 0 --region York" for name, form in cases]
    for (name, form), command in zip(cases, commands, strict=True):
        fitted(MODELS[name], form).save(f"{name}-{form}")
        assert cli(*command.split())[0] == 0
    compiled, imported = watched(commands, counts=True)
    assert compiled == 0
    assert not imported & {"jax", "numpyro", "torch", "pyro", "arviz_base", "matplotlib", "distributed", "openpyxl"}


@pytest.mark.slow
def test_that_watch_sees_a_function_being_compiled():
    assert watched(
        ["fit -h"], WATCH.replace("for command", "import numba; numba.njit(lambda: 1)()\nfor command"), True
    )[0]
