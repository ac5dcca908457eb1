import inspect
import re
import shlex
import shutil
import subprocess
import sys
import zipfile

import pytest

import zipfact as zf

from support import ROOT

FOLDERS = ("models", "inference", "comparisons")
MODULES = (zf, zf.models, zf.methods, zf.diagnostics, zf.plots, zf.studies)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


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
    for module in (*MODULES, zf.experimental):
        for name in module.__all__:
            # A dataclass without a docstring gets its signature for one, which is no sentence.
            assert (getattr(module, name).__doc__ or "").rstrip().endswith("."), name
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


def test_the_manual_builds_without_a_warning_and_has_every_public_name(tmp_path):
    """Strictly, a page outside the menu, a dead link or anchor, and a docstring that cannot be read are errors."""
    subprocess.run([sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path], cwd=ROOT, check=True)
    for module in (*MODULES, zf.experimental):
        page = (tmp_path / "reference" / f"{module.__name__.rpartition('.')[2]}.html").read_text()
        names = [name for name in module.__all__ if not inspect.ismodule(getattr(module, name))]
        assert [name for name in names if f'id="{module.__name__}.{name}"' not in page] == []
    for page in tmp_path.rglob("*.html"):
        assert not re.search(r'(src|<link[^>]* href)="(https?:)?//', page.read_text()), f"{page.name} needs the network"


@pytest.mark.parametrize(
    "command", ["fit --method pyro-svi", "fit --method pyro-nuts", "compare --methods cavi,pyro-svi"]
)
def test_a_method_without_its_extra_says_how_to_install_it(cli, monkeypatch, command):
    monkeypatch.setattr("zipfact.models.core.namespace.find_spec", lambda name: None)
    status, printed, complaint = cli(*command.split(), ROOT / "examples" / "visits.csv", "--model", "bpf")
    assert (status, printed) == (2, "")
    assert 'pip install ".[pyro]"' in complaint
