"""No command loses or exposes what it was given."""

import os
import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pandas as pd
import pytest

import zipfact as zf
from zipfact.cli import app, cold_start
from zipfact.writing import atomic_write, require_writable, sole_writer

from support.served import fitted

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX modes and links")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, write):
    monkeypatch.chdir(tmp_path)
    usual = os.umask(0o022)
    fitted().save("m")
    write("user,item\nana,0\n", "new.csv")
    write("item,tags\nclub,jazz\n", "items.csv")
    yield tmp_path
    os.umask(usual)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_a_hopeless_destination_is_refused(folder):
    os.mkfifo("pipe")
    hopeless = {"": "a folder", "pipe": "not a plain file", "no/file": "No such", "n" * 300: "too long"}
    for name, message in hopeless.items():
        with pytest.raises(zf.InputError, match=message):
            require_writable(folder / name)


def test_a_failed_write_leaves_the_earlier_file_and_nothing_else(folder):
    def fill_the_disk():
        with atomic_write("m") as stream:
            stream.write(b"half")
            raise OSError(28, "No space left on device")

    before = {path: path.read_bytes() for path in folder.iterdir()}
    with pytest.raises(zf.InputError, match="No space left"):
        fill_the_disk()
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.parametrize("kept", [0o600, 0o640, 0o664, 0o444])
def test_a_mode_is_kept_and_the_partial_file_is_never_more_open(folder, monkeypatch, kept):
    (folder / "m").chmod(kept)
    at_first, change = [], os.fchmod
    monkeypatch.setattr(os, "fchmod", lambda file, new: at_first.append(os.fstat(file).st_mode) or change(file, new))
    fitted().save("m")
    assert (mode(folder / "m"), stat.S_IMODE(*at_first) & ~kept) == (kept, 0)


@pytest.mark.parametrize(
    "command",
    ["fold-in m new.csv", "add-items m items.csv", "fit new.csv --continue m --sweeps 2", "recommend m --all"],
)
def test_what_comes_of_a_private_fit_is_private(cli, folder, command):
    for private, name, wanted in ((0o644, "open", 0o644), (0o640, "open", 0o640), (0o600, "new", 0o600)):
        (folder / "m").chmod(private)
        assert cli(*command.split(), "-o", name)[0] == 0
        assert mode(folder / name) == wanted
    fitted().save("later")
    assert mode(folder / "later") == 0o644


def test_a_checkpoint_is_as_private_as_the_fit_that_it_will_replace(cli, folder, monkeypatch):
    (folder / "m").chmod(0o600)
    seen = []
    monkeypatch.setattr(zf.Fit, "save", lambda *_: seen.append(mode(folder / "m.checkpoint")))
    cli("fit", "new.csv", "--model", "bpf", "--sweeps", 2, "-o", "m")
    assert seen == [0o600]


@pytest.mark.parametrize(
    "command",
    [
        "fit parts --model bpf -o parts/m",
        "fit parts --model bpf -o link/m",
        "fit link --model bpf -o out --report parts/page.html",
        "fit new.csv --model bpf --tags parts -o parts/m",
        "fit parts --model bpf -o outside.parquet",
        "fit new.csv --model bpf -o twin.csv",
        "fit out.checkpoint --model bpf -o out",
        "fit matrix.mtx --model bpf -o barcodes.tsv",
        "compare parts --model bpf --report parts/page.html",
        "study ranking parts --plot parts/plot.png",
        "predict m parts -o parts/found.csv",
        "fold-in m parts -o parts/m",
    ],
)
def test_an_output_in_an_input_is_refused_first(cli, folder, write, command):
    (folder / "parts").mkdir()
    pd.read_csv("new.csv").to_parquet("outside.parquet")
    (folder / "parts" / "0.parquet").symlink_to(folder / "outside.parquet")
    (folder / "link").symlink_to("parts")
    (folder / "twin.csv").hardlink_to("new.csv")
    for name in ("out.checkpoint", "matrix.mtx", "barcodes.tsv"):
        write("user,item\nana,0\n", name)
    before = set(folder.rglob("*"))
    status, _, complaint = cli(*command.split())
    assert (status, "input" in complaint, set(folder.rglob("*"))) == (2, True, before)


@pytest.mark.parametrize(
    "command", ["fold-in m new.csv", "add-items m items.csv", "fit new.csv --continue m", "fit new.csv --model bpf"]
)
def test_a_second_writer_is_refused_under_any_name(cli, folder, monkeypatch, command):
    monkeypatch.setattr(cold_start, "_SECONDS_TO_WAIT", 0)
    (folder / "link").symlink_to("m")
    before = set(folder.iterdir())
    with sole_writer("m"):
        status, _, complaint = cli(*command.split(), "-o", "link")
    assert (status, "Another process" in complaint, set(folder.iterdir())) == (2, True, before)


def test_users_folded_in_at_once_all_land(folder, write):
    def fold_in(user):
        with suppress(SystemExit):
            app(["fold-in", "m", str(write(f"user,item\n{user},0\n", user)), "-o", "m"])

    with ThreadPoolExecutor() as pool:
        list(pool.map(fold_in, "abcd"))
    assert set("abcd") <= set(zf.load("m").counts.users)
    assert not list(folder.glob(".*"))
