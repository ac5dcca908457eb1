"""The manual runs as printed, and so do the programs of every released one."""

import inspect
import re
import shlex
import shutil
import subprocess
import sys

import pytest

from support import PUBLIC_MODULES, ROOT

PAGES = {str(page.relative_to(ROOT)): page for page in (ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md")))}


def blocks(text):
    """The Python blocks and the zipfact commands of a page, in order, as (language, code)."""
    for language, code in re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL):
        if language == "python":
            yield language, code
        elif language == "sh":
            yield from ((language, line) for line in code.splitlines() if line.startswith("zipfact "))


def distinct_programs():
    """Of today's pages and then the released ones, less those whose blocks an earlier page runs in the same order."""
    pages = {name: page.read_text() for name, page in PAGES.items()}
    for path in sorted((ROOT / "tests" / "fixtures").glob("manual-*.md")):
        pages |= {f"{path.stem} {page.splitlines()[0]}": page for page in path.read_text().split("\n## ")[1:]}
    kept = {}
    for name, text in pages.items():
        own = [*blocks(text)]
        if own and not any(own == other[at : at + len(own)] for other in kept.values() for at in range(len(other))):
            kept[name] = own
    return kept


PROGRAMS = distinct_programs()


@pytest.fixture
def run(cli, tmp_path, monkeypatch):
    """Run a page's blocks beside a copy of examples/."""
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)

    def run(program):
        names = {"__name__": "__main__"}
        for language, code in program:
            if language == "python":
                exec(code, names)
            else:
                status, _, complaint = cli(*shlex.split(code, comments=True)[1:])
                assert status == 0, complaint

    return run


@pytest.mark.slow
@pytest.mark.parametrize("name", PROGRAMS)
def test_the_manual_runs_as_printed(name, run):
    run(PROGRAMS[name])


@pytest.mark.parametrize("page", ["```python\nassert False\n```", "```sh\nzipfact fit --no-such-flag\n```"])
def test_a_block_that_fails_is_seen(page, run):
    with pytest.raises(AssertionError):
        run(blocks(page))


def test_links_lead_somewhere():
    links = [page.parent / to for page in PAGES.values() for to in re.findall(r"\]\(([^):#]+)[)#]", page.read_text())]
    assert links
    assert [link for link in links if not link.exists()] == []


@pytest.mark.slow
def test_the_manual_builds_without_a_warning_and_has_every_public_name(tmp_path):
    """Strictly, a page outside the menu, a dead link or anchor, and a docstring that cannot be read are errors."""
    subprocess.run([sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path], cwd=ROOT, check=True)
    for module in PUBLIC_MODULES:
        page = (tmp_path / "reference" / f"{module.__name__.rpartition('.')[2]}.html").read_text()
        names = [name for name in module.__all__ if not inspect.ismodule(getattr(module, name))]
        assert [name for name in names if f'id="{module.__name__}.{name}"' not in page] == []
    for page in tmp_path.rglob("*.html"):
        assert not re.search(r'(src|<link[^>]* href)="(https?:)?//', page.read_text()), f"{page.name} needs the network"
