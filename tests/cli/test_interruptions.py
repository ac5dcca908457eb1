"""Real processes that are interrupted, killed or short of disk."""

import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import zipfact as zf

from support import ROOT

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and limits")

VISITS, VENUES = (ROOT / "examples" / name for name in ("visits.csv", "venues.csv"))
FIT = ["fit", VISITS, "--model", "hpf", "--factors", "3", "--tol", "0", "--sweeps", "400", "-o", "m"]
SLOW = pytest.mark.slow


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def start():
    """Start a command in a process of its own, after some Python."""
    processes = []

    def run(*arguments, first=""):
        # A test run in the background would hand down a SIGINT that is ignored.
        program = f"import os, signal\nsignal.signal(2, signal.default_int_handler)\n{first}\nimport zipfact.__main__"
        command = [sys.executable, "-c", program, *map(str, arguments)]
        processes.append(subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True))
        return processes[-1]

    yield run
    for process in processes:
        process.kill()
        process.communicate()


def stopped(process, path, by, rewrites=3):
    """Send the signal once the checkpoint has been written a few times, and return standard error."""
    seen, deadline = set(), time.monotonic() + 300
    while len(seen) <= rewrites:
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        seen.add(path.exists() and path.stat().st_mtime_ns)
        time.sleep(0.001)
    process.send_signal(by)
    return process.communicate()[1]


def assert_same_fit(one, other):
    one, other = zf.load(one), zf.load(other)
    assert np.array_equal(one.objective, other.objective)
    assert all(frame.equals(other.to_frames()[site]) for site, frame in one.to_frames().items())


@pytest.mark.parametrize(
    "more",
    [
        [],
        pytest.param(["--method", "svi", "--batch", "30", "--restarts", "2"], marks=SLOW),
        pytest.param(["--method", "gibbs", "--chains", "2"], marks=SLOW),
        pytest.param(["--model", "regional", "--items", VENUES], marks=SLOW),
    ],
    ids=["cavi", "svi", "gibbs", "regional"],
)
@pytest.mark.slow
def test_after_ctrl_c_and_then_a_kill_resume_ends_as_an_unbroken_run(more, start, cli, folder):
    command, checkpoint = [*FIT, *more], folder / "m.checkpoint"
    assert cli(*command, "-o", "unbroken")[0] == 0
    (folder / "m").write_text("an earlier file")

    process = start(*command, "--checkpoint-every", "0")
    complaint = stopped(process, checkpoint, signal.SIGINT)
    assert process.returncode == 130
    assert complaint.splitlines()[-1].startswith("Stopped. The fit so far is in m.checkpoint")
    assert "Traceback" not in complaint
    assert cli("recommend", checkpoint, "--all")[0] == 0

    process = start(*command, "--checkpoint-every", "0", "--resume")
    stopped(process, checkpoint, signal.SIGKILL)
    assert process.returncode == -signal.SIGKILL
    assert (folder / "m").read_text() == "an earlier file"

    status, _, complaint = cli(*command, "--resume")
    assert (status, "anew" in complaint) == (0, False)
    assert_same_fit("m", "unbroken")
    assert not checkpoint.exists()


@SLOW
def test_a_long_fit_checkpoints_without_being_asked(start, folder):
    stopped(start(*FIT, "--sweeps", 10**9), folder / "m.checkpoint", signal.SIGKILL, rewrites=1)
    assert len(zf.load("m.checkpoint").objective) > 1


# The first file to be synced is the last checkpoint, and the second the model.
AT_THE_SAVE = "calls = iter(range(9)); os.fsync = lambda _: next(calls) == 1 and os.kill(os.getpid(), 9)"


@SLOW
def test_a_kill_during_the_save_leaves_the_earlier_file_and_loses_no_work(start, cli, folder):
    (folder / "m").write_text("an earlier file")
    assert start(*FIT, "--checkpoint-every", "1000", first=AT_THE_SAVE).wait() == -signal.SIGKILL
    assert (folder / "m").read_text() == "an earlier file"
    assert len(zf.load("m.checkpoint").objective) == 400
    assert cli(*FIT, "--resume")[0] == 0


@SLOW
def test_a_disk_that_takes_no_more_leaves_the_earlier_file_and_nothing_else(start, cli, folder):
    cli(*FIT)
    earlier = (folder / "m").read_bytes()
    process = start(*FIT, "--seed", "1", first="import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (999, 999))")
    assert process.communicate()[1].splitlines()[-1].startswith("Error: Cannot write m: File too large")
    assert process.returncode == 2
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == {"m": earlier}


@pytest.fixture
def unfinished(cli, folder, monkeypatch):
    """The checkpoint of a command whose save failed."""

    def refuse(fit, path):
        raise zf.InputError(f"Cannot write {path}.")

    with monkeypatch.context() as patched:
        patched.setattr(zf.Fit, "save", refuse)
        assert "Cannot write m. The fit so far is in m.checkpoint" in cli(*FIT, "--sweeps", "5")[2]
    return (folder / "m.checkpoint").read_bytes()


def test_other_settings_are_refused_and_a_forgotten_resume_loses_nothing(unfinished, cli, folder):
    status, _, complaint = cli(*FIT, "--sweeps", "5", "--factors", "4", "--resume")
    assert (status, "factors = 3, not 4" in complaint) == (2, True)
    assert cli(*FIT, "--sweeps", "0")[0] == 2
    assert (folder / "m.checkpoint").read_bytes() == unfinished
    assert "m.checkpoint.old" in cli(*FIT, "--sweeps", "6")[2]
    assert (folder / "m.checkpoint.old").read_bytes() == unfinished


def test_resume_without_a_checkpoint_starts_anew_and_says_so(cli, folder):
    status, _, complaint = cli(*FIT, "--sweeps", "5", "--resume")
    assert (status, "no checkpoint m.checkpoint" in complaint) == (0, True)
    assert [path.name for path in folder.iterdir()] == ["m"]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ([*FIT, "-o", "missing/m"], "Cannot write"),
        ([*FIT, "-o", "m" * 300], "Cannot write"),
        ([*FIT[:-2], "--resume"], "need -o"),
    ],
)
def test_a_fit_that_could_not_be_kept_is_not_begun(command, message, cli, monkeypatch):
    monkeypatch.delattr("zipfact.inference.api.Runner")
    status, _, complaint = cli(*command)
    assert (status, message in complaint) == (2, True)


@pytest.mark.parametrize(
    ("command", "message"),
    [(FIT, "No checkpoint"), (FIT[:-2], "needs -o")],
)
def test_ctrl_c_says_so_when_nothing_was_kept(command, message, cli, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr("zipfact.inference.api.Runner", interrupt)
    status, _, complaint = cli(*command)
    assert (status, message in complaint) == (130, True)
