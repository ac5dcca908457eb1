import shutil
import subprocess
import sys
import zipfile

import pytest

import zipfact as zf

from support import PUBLIC_MODULES, ROOT

FOLDERS = ("models", "inference", "comparisons")


@pytest.mark.slow
def test_the_wheel_holds_every_module(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "__pycache__", "build", "site", "*.egg-info"))
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, source], check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        packed = {name for name in wheel.namelist() if name.endswith(".py")}
    layers = {f"zipfact/{path.relative_to(ROOT)}" for folder in FOLDERS for path in (ROOT / folder).rglob("*.py")}
    front = {str(path.relative_to(ROOT / "src")) for path in (ROOT / "src").rglob("*.py")}
    assert packed == layers | front


def test_every_public_name_exists_and_is_explained():
    for module in PUBLIC_MODULES:
        for name in module.__all__:
            # A dataclass without a docstring gets its signature for one, which is no sentence.
            assert (getattr(module, name).__doc__ or "").rstrip().endswith("."), name
    assert not hasattr(zf, "nothing")


@pytest.mark.parametrize(
    "command", ["fit --method pyro-svi", "fit --method pyro-nuts", "compare --methods cavi,pyro-svi"]
)
def test_a_method_without_its_extra_says_how_to_install_it(cli, monkeypatch, command):
    monkeypatch.setattr("zipfact.models.core.namespace.find_spec", lambda name: None)
    status, printed, complaint = cli(*command.split(), ROOT / "examples" / "visits.csv", "--model", "bpf")
    assert (status, printed) == (2, "")
    assert 'pip install ".[pyro]"' in complaint
