"""What a command pays for before it answers, judged by what it imports and compiles."""

import subprocess
import sys

import pytest

from support.served import MODELS, fitted

# Runs each command in turn. Numba announces every function that it compiles, whether or not it keeps it on disk.
WATCH = """
import sys
from zipfact.cli import main

compiled = []
if "--help" not in sys.argv[1]:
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


def watched(commands, program=WATCH):
    """How often Numba compiled, and the packages that were imported."""
    ran = subprocess.run([sys.executable, "-c", program, *commands], capture_output=True, text=True, check=True)
    compiled, *modules = ran.stderr.splitlines()[-1].split()
    return int(compiled), {module.partition(".")[0] for module in modules}


def test_no_help_page_imports_the_numerical_libraries():
    from zipfact.cli import app

    names = [command.callback.__name__.replace("_", "-") for command in app.registered_commands]
    imported = watched(["--help", *(f"{name} --help" for name in names)])[1]
    assert "typer" in imported
    assert not imported & {"numpy", "scipy", "pandas", "pyarrow", "numba", "jax", "torch", "matplotlib"}


@pytest.mark.slow
def test_a_second_recommend_compiles_nothing_and_imports_no_framework_for_any_model(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cases = [*((name, "default") for name in MODELS), ("hpf", "gibbs"), ("regional-gated", "guide")]
    commands = [f"recommend {name}-{form} --user 0 --region York" for name, form in cases]
    for (name, form), command in zip(cases, commands, strict=True):
        fitted(MODELS[name], form).save(f"{name}-{form}")
        assert cli(*command.split())[0] == 0
    compiled, imported = watched(commands)
    assert compiled == 0
    assert not imported & {"jax", "numpyro", "torch", "pyro", "arviz_base", "matplotlib", "distributed", "openpyxl"}


@pytest.mark.slow
def test_that_watch_sees_a_function_being_compiled():
    assert watched(["fit -h"], WATCH.replace("for command", "import numba; numba.njit(lambda: 1)()\nfor command"))[0]
