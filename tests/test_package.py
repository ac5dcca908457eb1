import re
import shlex
import shutil
import subprocess
import sys
import zipfile

import pytest

import zipfact as zf

from support import ROOT

FOLDERS = ("counts", "models", "inference", "serving", "comparisons")
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def test_the_wheel_holds_every_module(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(
        ROOT, source, symlinks=True, ignore=shutil.ignore_patterns(".*", "__pycache__", "build", "*.egg-info")
    )
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, source], check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        packed = {name for name in wheel.namelist() if name.endswith(".py")}
    layers = {f"zipfact/{path.relative_to(ROOT)}" for folder in FOLDERS for path in (ROOT / folder).rglob("*.py")}
    front = {
        str(path.relative_to(ROOT)) for folder in ("zipfact", "zipfact/cli") for path in (ROOT / folder).glob("*.py")
    }
    assert packed == layers | front


def test_every_public_name_exists_and_is_explained():
    for module in (zf, zf.models, zf.methods):
        assert all(getattr(module, name).__doc__ for name in module.__all__)
    assert not hasattr(zf, "nothing")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_manual_runs_as_printed(page, cli, tmp_path, monkeypatch):
    """Python blocks and zipfact commands run in order, beside a copy of examples/. Links lead somewhere."""
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    text, names = page.read_text(), {"__name__": "__main__"}
    for language, code in re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL):
        if language == "python":
            exec(code, names)
        for line in code.splitlines() if language == "sh" else ():
            if line.startswith("zipfact "):
                status, _, complaint = cli(*shlex.split(line, comments=True)[1:])
                assert status == 0, complaint
    for link in re.findall(r"\]\(([^):#]+)[)#]", text):
        assert (page.parent / link).exists(), link
