"""Fits on a real cluster of two worker processes, held against the same fits in one process."""

import json
import os
import signal
import socket
import subprocess
import sys
from dataclasses import replace

import dask
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster
from scipy import sparse

import zipfact as zf
from zipfact.counts import blocks, shards, stored
from zipfact.inference.compiler.cluster import ProgramAscent
from zipfact.inference.drivers import annealing, cluster
from zipfact.inference.drivers.checkpointer import Checkpointer
from zipfact.inference.updates import spectral
from zipfact.inference.updates.regional import start as regional_start
from zipfact.inference.updates.regional.alignment import matched_orders
from zipfact.models.regional.regions import item_regions

from support import FULL_REGIONAL, described_counts
from support.gallery import bound

BPF = zf.models.BPF(factors=3)
EXACT = {"method": zf.methods.CAVI(dtype="float64", overshoot=0.8), "sweeps": 4, "tol": 0, "seed": 5}


@pytest.fixture(scope="module")
def client():
    local = {"n_workers": 2, "threads_per_worker": 2, "host": "127.0.0.1", "dashboard_address": None}
    # On a busy machine a killed worker may take longer to come back than a local cluster waits by default.
    settings = {"distributed.worker.profile.enabled": False, "distributed.deploy.lost-worker-timeout": "5m"}
    with (
        dask.config.set(settings),
        LocalCluster(**local) as workers,
        Client(workers, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture(autouse=True)
def short_search(monkeypatch):
    monkeypatch.setattr(regional_start, "_SWEEPS", 6)
    monkeypatch.setattr(regional_start, "_MAX_STARTS", 1)


@pytest.fixture(scope="module")
def cities():
    return zf.simulate_cities(users=120, items=48, cities=3, tastes=3).counts


def write_parts(frame, folder, n_parts=3, **options):
    """Shuffled, so that most users are in every file."""
    folder.mkdir(exist_ok=True)
    for at, rows in enumerate(np.array_split(np.random.default_rng(0).permutation(len(frame)), n_parts)):
        frame.iloc[rows].to_parquet(folder / f"part-{at}.parquet", index=False, **options)
    (folder / "_SUCCESS").touch()
    return folder


@pytest.fixture
def folder(cities, tmp_path):
    frame = cities.to_frame()
    return write_parts(frame.assign(region=cities.item_attributes["region"][frame["item"]].to_numpy()), tmp_path / "in")


def assert_same_fit(found, wanted, rtol=1e-9):
    assert found.model == wanted.model
    np.testing.assert_allclose(found.objective, wanted.objective, rtol=rtol)
    for site, factor in wanted.posterior.factors.items():
        for name, values in factor.parameters.items():
            np.testing.assert_allclose(found.posterior.factors[site].parameters[name], values, rtol=rtol, err_msg=site)


def assert_same_counts(client, found, wanted):
    assert (found.users.tolist(), found.items.tolist()) == (wanted.users.tolist(), wanted.items.tolist())
    assert (found.kind, found.columns, found.nonzeros) == (wanted.kind, wanted.columns, wanted.nonzeros)
    assert found.total == wanted.total
    pd.testing.assert_frame_equal(found.item_attributes, wanted.item_attributes)
    pd.testing.assert_frame_equal(found.user_attributes, wanted.user_attributes)
    for matrix in (sparse.vstack(client.gather(found.matrix.blocks)), found.matrix.source.tocsr()):
        for part in ("data", "indices", "indptr"):
            np.testing.assert_array_equal(getattr(matrix, part), getattr(wanted.matrix, part))


@pytest.mark.parametrize(
    ("model", "kind"),
    [
        (BPF, "counts"),
        (zf.models.HPF(factors=3), "counts"),
        (zf.models.GRZIPF(factors=3, communities=2), "ratings"),
        (FULL_REGIONAL, "ratings"),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_equals_the_fit_in_one_process(client, model, kind):
    counts = described_counts(kind)
    found = zf.fit(model, counts, client=client, **EXACT)
    assert_same_fit(found, zf.fit(model, counts, **EXACT))
    assert found.counts.matrix is counts.matrix


def test_so_does_the_spectral_start_of_a_large_table(client, monkeypatch):
    counts = described_counts("counts")
    plain = zf.fit(BPF, counts, **EXACT)
    monkeypatch.setattr(spectral, "MIN_PAIRS", 0)
    wanted = zf.fit(BPF, counts, **EXACT)
    assert wanted.objective[0] != plain.objective[0]
    assert_same_fit(zf.fit(BPF, counts, client=client, **EXACT), wanted)


def test_so_does_its_annealing(client, monkeypatch):
    counts = described_counts("counts")
    plain = zf.fit(BPF, counts, **EXACT)
    monkeypatch.setattr(annealing, "length", lambda *_: 23)  # beyond the sweeps that a cluster remembers
    wanted = zf.fit(BPF, counts, **EXACT)
    assert wanted.objective[0] != plain.objective[0]
    assert_same_fit(zf.fit(BPF, counts, client=client, **EXACT), wanted)


def test_another_seed_would_not_pass():
    counts = described_counts("counts")
    with pytest.raises(AssertionError):
        assert_same_fit(zf.fit(BPF, counts, **EXACT), zf.fit(BPF, counts, **EXACT | {"seed": 6}))


def test_a_worker_may_have_no_pairs(client):
    counts = zf.Counts.from_sparse(np.vstack([[1, 2, 0], np.zeros((9, 3))]))
    assert_same_fit(zf.fit(BPF, counts, client=client, **EXACT), zf.fit(BPF, counts, **EXACT))


def test_regional_from_shards_is_served_like_any_fit(client, folder, tmp_path, monkeypatch):
    model = zf.models.Regional(factors=3, gate=True)
    with monkeypatch.context() as patch:
        patch.setattr(stored.Piece, "table", None)  # only the workers may read
        zf.fit(model, folder, client=client, **EXACT).save(tmp_path / "m.zipfact")
    found, wanted = zf.load(tmp_path / "m.zipfact"), zf.fit(model, zf.read(folder), **EXACT)
    assert_same_fit(found, wanted)

    user, item = "user-7", zf.recommend(wanted, "user-7")["item"][0]
    pd.testing.assert_frame_equal(zf.recommend(found, [user, "user-100"]), zf.recommend(wanted, [user, "user-100"]))
    pd.testing.assert_frame_equal(zf.explain(found, user, item), zf.explain(wanted, user, item))
    assert found.counts.matrix._whole is None
    new = pd.DataFrame({"user": "new", "item": ["venue-0", "venue-3"]})
    pd.testing.assert_frame_equal(*(zf.recommend(zf.fold_in(fit, new), "new") for fit in (found, wanted)))

    folder.rename(tmp_path / "moved")
    found = zf.load(tmp_path / "m.zipfact")
    with pytest.raises(zf.InputError, match="missing or changed"):
        zf.recommend(found, user)
    pd.testing.assert_frame_equal(*(zf.recommend(fit, user, include_seen=True) for fit in (found, wanted)))


def test_changed_files_are_not_taken_for_what_was_seen(client, folder, monkeypatch):
    fit = zf.fit(BPF, folder, client=client, sweeps=1)
    assert_same_fit(zf.fit(BPF, fit.counts, client=client, sweeps=1), fit, rtol=1e-4)
    with monkeypatch.context() as patch:
        patch.setattr(stored, "MAX_PAIRS_READ_BACK", 100)
        with pytest.raises(zf.InputError, match="fewer users"):
            zf.recommend(fit, None)
    part = pd.read_parquet(folder / "part-0.parquet")
    part.to_parquet(folder / "later.parquet")
    assert len(zf.recommend(fit, part["user"][0]))
    part.assign(item=part["item"].to_numpy()[::-1]).to_parquet(folder / "part-0.parquet")
    with pytest.raises(zf.InputError, match="missing or changed"):
        zf.recommend(fit, part["user"][0])
    with pytest.raises(zf.InputError, match="changed"):
        zf.fit(BPF, fit.counts, client=client)


@pytest.mark.filterwarnings("ignore::zipfact.FitWarning")
def test_affinity_to_tags_is_learnt_from_shards(client, tmp_path):
    tag, favourite = np.arange(96) // 2 % 12, np.arange(120) % 12
    visits = np.random.default_rng(0).poisson(np.where(favourite[:, None] == tag, 2, 0.1))
    items = pd.DataFrame({"item": range(96), "region": np.resize(["Leeds", "York"], 96), "tags": tag})
    folder = write_parts(zf.Counts.from_sparse(visits).to_frame(), tmp_path / "in")
    model = zf.models.Regional(factors=2)
    found = zf.fit(model, zf.read_shards(folder, client=client, items=items), client=client, **EXACT)
    wanted = zf.fit(model, zf.read(folder, items=items), **EXACT)
    assert found.affinity.shape == wanted.affinity.shape
    np.testing.assert_allclose(found.affinity.values, wanted.affinity.values, rtol=1e-5)


def test_alignment_by_blocks(client, cities):
    region = item_regions(cities)[0]
    taste = np.random.default_rng(0).gamma(0.3, size=(48, 3))
    wanted = matched_orders(cities.matrix, taste, region)
    assert (wanted != np.arange(3)).any()
    np.testing.assert_array_equal(matched_orders(blocks.WorkerRows.of(client, cities.matrix), taste, region), wanted)


@pytest.mark.slow
def test_regions_are_found_from_shards(client, cities, tmp_path):
    folder, model = write_parts(cities.to_frame(), tmp_path / "in"), zf.models.Regional(factors=3)
    found, wanted = zf.fit(model, folder, client=client, **EXACT), zf.fit(model, zf.read(folder), **EXACT)
    assert wanted.counts.item_attributes["region"].nunique() == 3
    pd.testing.assert_frame_equal(found.counts.item_attributes, wanted.counts.item_attributes)
    assert_same_fit(found, wanted)


@pytest.mark.slow
def test_a_killed_worker_changes_nothing_and_the_graph_stays_small(client, folder, monkeypatch):
    objective, tasks = cluster.ClusterAscent.objective, []

    def watched(climber, state):
        tasks.append(sum(key.startswith("on_threads") for key in list(client.cluster.scheduler.tasks)))
        if len(tasks) == 6:
            os.kill(min(client.run(os.getpid).values()), signal.SIGKILL)
        return objective(climber, state)

    monkeypatch.setattr(cluster.ClusterAscent, "objective", watched)
    monkeypatch.setattr(cluster, "SWEEPS_REMEMBERED", 4)
    before, options = set(client.nthreads()), EXACT | {"sweeps": 20}
    assert_same_fit(zf.fit(BPF, folder, client=client, **options), zf.fit(BPF, zf.read(folder), **options))
    assert max(tasks) <= 3 * 2 * 4  # a sweep has three, and one run of sweeps is dropped while the next begins
    client.wait_for_workers(2, timeout=120)
    assert len(before - set(client.nthreads())) == 1


def test_a_new_worker_takes_over_from_a_dead_one(client, cities):
    rows = blocks.WorkerRows.of(client, cities.matrix)
    living, rows.workers = rows.workers, [rows.workers[0], "dead"]
    rows.rehouse()
    assert rows.workers == living


def test_a_checkpoint_of_shards_resumes(client, folder, tmp_path, monkeypatch):
    path, offer = tmp_path / "m.checkpoint", Checkpointer.offer

    def stopping(keeper, snapshot, sweep, *rest, **options):
        offer(keeper, snapshot, sweep, *rest, **options)
        if sweep == 2:
            raise KeyboardInterrupt

    counts = zf.read_shards(folder, client=client)
    with monkeypatch.context() as patch:
        patch.setattr(Checkpointer, "offer", stopping)
        with pytest.raises(KeyboardInterrupt):
            zf.fit(BPF, counts, client=client, checkpoint=path, checkpoint_every=0, **EXACT)
    assert len(zf.load(path).objective) == 2
    found = zf.fit(BPF, counts, client=client, checkpoint=path, resume=True, **EXACT)
    assert_same_fit(found, zf.fit(BPF, zf.read(folder), **EXACT))


def test_shards_are_read_as_one_table_is(client, tmp_path, monkeypatch):
    """Integer ids, repeats across files, zeros, folders named for a column, and users and items only listed."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"who": rng.integers(1, 30, 400), "what": rng.integers(5, 15, 400) * 2**53 + 1})
    frame = frame.assign(stars=rng.integers(0, 5, 400), city=np.where(frame["what"] > 2**56, "St Ives", "Hull"))
    frame.to_parquet(tmp_path / "in", partition_cols=["city"], index=False, row_group_size=40)
    monkeypatch.setattr(shards, "_ROWS_A_PIECE", 50)
    monkeypatch.setattr(shards, "_ROWS_A_TASK", 50)
    listed = {
        "items": pd.DataFrame({"item": [str(frame["what"][0]), "new"], "title": ["One", "New"]}),
        "users": pd.DataFrame({"user": ["3", "away"], "home": "Hull"}),
        "friends": pd.DataFrame({"user": ["3"], "friend": ["4"]}),
    }
    for options in ({"repeats": "last", **listed}, {"kind": "counts"}):
        found = zf.read_shards(tmp_path / "in", client=client, **options)
        assert len(found.matrix.source.files.pieces) > 4
        assert_same_counts(client, found, zf.read(tmp_path / "in", **options))


def test_only_the_pieces_that_have_a_user_are_read(client, tmp_path):
    for user in ("ana", "bo", "cy"):
        pd.DataFrame({"user": user, "item": ["x", user]}).to_parquet(tmp_path / f"{user}.parquet")
    matrix = zf.read_shards(tmp_path, client=client).matrix.source
    (tmp_path / "bo.parquet").unlink()
    np.testing.assert_array_equal(matrix[[2, 0]].toarray(), [[0, 0, 1, 1], [1, 0, 0, 1]])


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"user": ["bo", None], "item": "x", "stars": 1}, r"no user in row 2 of .*b\.parquet"),
        ({"user": ["bo"], "item": "x", "stars": -1}, r"negative value -1 in row 1 of .*b\.parquet"),
        ({"user": ["ana"], "item": "x", "stars": 1}, "'ana' rated item 'x' more than once"),
        ({"user": ["bo"], "item": "x"}, r"b\.parquet has the columns 'user', 'item', and"),
        (b"PAR1 and no more", r"b\.parquet"),
    ],
)
def test_a_bad_shard_is_named(client, tmp_path, second, message):
    pd.DataFrame({"user": ["ana"], "item": "x", "stars": 3}).to_parquet(tmp_path / "a.parquet")
    (tmp_path / "b.parquet").write_bytes(second if isinstance(second, bytes) else pd.DataFrame(second).to_parquet())
    with pytest.raises(zf.InputError, match=message):
        zf.read_shards(tmp_path, client=client)


def test_what_a_cluster_cannot_do_is_refused(client, cities, folder, tmp_path):
    held = zf.read_shards(folder, client=client)
    (tmp_path / "empty").mkdir()
    cities.to_frame().head(0).to_parquet(tmp_path / "none.parquet")
    pd.DataFrame(np.ones((3, 30))).add_prefix("v").rename_axis("user").reset_index().to_parquet(tmp_path / "wide")
    for message, attempt in {
        "a column for each item": lambda: zf.read_shards(tmp_path / "wide", client=client),
        "no column 'nobody'": lambda: zf.read_shards(folder, client=client, user_column="nobody"),
        "not gibbs on bpf": lambda: zf.fit(BPF, cities, client=client, method="gibbs"),
        "not cavi on zipf": lambda: zf.fit(zf.models.ZIPF(), cities, client=client),
        "either the device gpu or the cluster": lambda: zf.fit(BPF, cities, client=client, device="gpu"),
        "Dask client.*not str": lambda: zf.fit(BPF, cities, client=client.scheduler.address),
        "the client that read them": lambda: zf.fit(BPF, held),
        "spread over a cluster": held.to_frame,
        "neither a Parquet file nor": lambda: zf.read_shards(tmp_path / "empty", client=client),
        "no rows": lambda: zf.read_shards(tmp_path / "none.parquet", client=client),
        "left the range": lambda: zf.fit(replace(BPF, user_rate=1e308), cities, client=client, sweeps=1),
    }.items():
        with pytest.raises(zf.InputError, match=message):
            attempt()


def test_workers_must_run_this_release(client, cities, monkeypatch):
    monkeypatch.setattr(zf, "__version__", "0.0.0")
    with pytest.raises(zf.InputError, match=r"Install zipfact 0\.0\.0 on every worker"):
        zf.fit(BPF, cities, client=client)


@pytest.mark.parametrize("form", ["parquet", "csv"])
def test_the_command(cli, client, cities, folder, tmp_path, form):
    data, saved = folder if form == "parquet" else tmp_path / "in.csv", tmp_path / "m.zipfact"
    cities.to_frame().to_csv(tmp_path / "in.csv", index=False)
    command = ("fit", data, "--model", "hpf", "--factors", 3, "--sweeps", 2, "--json")
    status, out, _ = cli(*command, "--scheduler", client.scheduler.address, "-o", saved)
    assert status == 0
    np.testing.assert_allclose(json.loads(out)["objective"], json.loads(cli(*command)[1])["objective"], rtol=1e-5)
    assert isinstance(zf.load(saved).counts.matrix, stored.FileRows) == (form == "parquet")
    listed = cli("recommend", saved, "--user", "user-0", "-n", 100)[1]
    assert len(listed.splitlines()) == 1 + 48 - cities.matrix[[0]].nnz


def test_a_scheduler_that_does_not_answer(cli, folder):
    with socket.socket() as taken, dask.config.set({"distributed.comm.timeouts.connect": "200ms"}):
        taken.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{taken.getsockname()[1]}"
        status, out, error = cli("fit", folder, "--scheduler", address)
        assert (status, out) == (2, "")
        assert "Cannot reach a Dask scheduler" in error
        assert "not svi on bpf" in cli("fit", folder, "--scheduler", address, "--model", "bpf", "--method", "svi")[2]


def test_without_dask_the_error_says_how_to_get_it(cli, folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    status, _, error = cli("fit", folder, "--scheduler", " ")
    assert status == 2
    assert '".[dask]"' in error


@pytest.mark.slow
@pytest.mark.parametrize("name", ["hierarchy_in_plates", "long_form", "masked", "normal_factorization"])
def test_a_compiled_program_takes_the_same_steps(client, name, monkeypatch):
    monkeypatch.setattr("zipfact.inference.compiler.cluster.SWEEPS_REMEMBERED", 2)
    monkeypatch.setattr(annealing, "length", lambda updates, *_: 3 * bool(updates.overshot_sites))
    monkeypatch.setattr(spectral, "MIN_PAIRS", 0)
    program, data = bound(name, as_sparse=True)
    found, wanted = (zf.fit(zf.Custom(program), data, client=one, **EXACT) for one in (client, None))
    assert found.objective == pytest.approx(wanted.objective, rel=1e-9)
    assert zf.recommend(found, 0, n=2)["item"].tolist() == zf.recommend(wanted, 0, n=2)["item"].tolist()


def test_a_program_with_no_users_is_refused(client):
    program, data = bound("regression")
    with pytest.raises(zf.InputError, match="shares out users"):
        zf.fit(zf.Custom(program), data, client=client)


@pytest.mark.slow
def test_workers_that_are_programs_of_their_own_in_folders_of_their_own(cities, tmp_path, monkeypatch):
    def started(name, *arguments):
        (home := tmp_path / name).mkdir()
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        command = [sys.executable, "-m", "dask", *arguments, "--host", "127.0.0.1", "--no-dashboard"]
        command += ["--dashboard-address", "127.0.0.1:0", "--scheduler-file", str(tmp_path / "scheduler.json")]
        programs.append(subprocess.Popen(command, cwd=home, env=os.environ | {"TMPDIR": str(home)}, **quiet))

    def killing(ascent, state):
        calls.append(None)
        if len(calls) == 5:
            programs[len(killed) + 1].kill()
            killed.append(True)
        return objectives[type(ascent)](ascent, state)

    programs, killed, calls, options = [], [], [], EXACT | {"sweeps": 12}
    objectives = {kind: kind.objective for kind in (cluster.ClusterAscent, ProgramAscent)}
    program, data = bound("factorization", as_sparse=True)
    try:
        started("scheduler", "scheduler", "--port", "0")
        for name in "abc":
            started(name, "worker", "--no-nanny", "--nthreads", "1")
        with Client(scheduler_file=tmp_path / "scheduler.json", set_as_default=False, timeout=120) as client:
            client.wait_for_workers(3, timeout=120)
            for kind in objectives:
                monkeypatch.setattr(kind, "objective", killing)
            for model, given in ((BPF, cities), (zf.Custom(program), data)):
                calls.clear()
                found = zf.fit(model, given, client=client, **options)
                assert found.objective == pytest.approx(zf.fit(model, given, **options).objective, rel=1e-9)
            assert len(killed) == 2
            assert len(client.nthreads()) == 1
    finally:
        for one in programs:
            one.kill()
            one.wait()
