import io
import json
import re
import subprocess
import sys
from itertools import product

import pandas as pd
import pytest

import zipfact as zf

from support import MODELS, REGRESSION, ROOT, assert_never_falls, small_counts, small_rows

VISITS = "user,item,count\nana,x,2\nana,y,1\n007,y,4\n007,=1+1,1\n-1,x,3\n-1,z,1\n"
REAL_DATA = ROOT.parent / "shared" / "data"


@pytest.fixture
def folder(write, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(VISITS, "visits.csv")
    write("item,region,title\nx,Leeds,@home\ny,Leeds,Y\nz,York,Z\n=1+1,York,Sum\n", "items.csv")
    assert cli("fit", "visits.csv", "--items", "items.csv", "--model", "bpf", "--factors", 2, "-o", "m")[0] == 0
    return tmp_path


def rows(text):
    return pd.read_csv(io.StringIO(text), dtype=str)


def test_describe(cli, folder):
    found = json.loads(cli("describe", "visits.csv", "--json")[1])
    assert [found[key] for key in ("users", "items", "nonzeros", "total", "kind")] == [3, 4, 6, 12, "counts"]
    assert found["columns"] == {"user": "user", "item": "item", "value": "count"}
    assert "value column     count" in cli("describe", "visits.csv")[1]


def test_fit_is_the_librarys_fit(cli, folder):
    flags = "--model gr-zipf --factors 2 --communities 3 --link poisson --set user_shape=0.5 --sweeps 7 --seed 4 --json"
    found = json.loads(cli("fit", "visits.csv", *flags.split())[1])
    model = zf.models.GRZIPF(factors=2, communities=3, link="poisson", user_shape=0.5)
    assert found["objective"] == zf.fit(model, zf.read("visits.csv"), sweeps=7, seed=4).objective.tolist()
    assert found["converged"] is False
    assert found["seconds"] > 0


def test_recommend_keeps_ids_as_text_that_a_spreadsheet_will_not_run(cli, folder):
    lists = rows(cli("recommend", "m", "--all")[1])
    assert list(lists) == ["user", "rank", "item", "score", "title"]
    assert set(lists["user"]) == {"ana", "007", "-1"}
    assert set(lists["item"]) == {"x", "y", "z", "'=1+1"}
    assert "'@home" in set(lists["title"])
    exact = json.loads(cli("recommend", "m", "--user", "ana", "--json")[1])["recommendations"]
    assert {row["item"] for row in exact} == {"z", "=1+1"}


@pytest.mark.parametrize("flags", ["--user ana 007", "--user ana --user 007"])
def test_several_users(cli, folder, flags):
    assert rows(cli("recommend", "m", *flags.split(), "-n", 1)[1])["user"].tolist() == ["ana", "007"]


def test_a_file_of_users_may_give_each_a_region(cli, folder, write):
    write("User;Region\n007;York\n-1;\n", "users.csv")
    lists = rows(cli("recommend", "m", "--users", "users.csv", "--region", "Leeds")[1])
    assert lists[["user", "item"]].values.tolist() == [["007", "z"], ["-1", "y"]]


def test_predict_reads_what_recommend_writes(cli, folder):
    cli("recommend", "m", "--all", "-o", "lists.csv")
    lists, predicted = rows((folder / "lists.csv").read_text()), rows(cli("predict", "m", "lists.csv")[1])
    assert list(predicted) == ["user", "item", "prediction", "low", "high", "title"]
    assert predicted["prediction"].astype(float).tolist() == pytest.approx(
        lists["score"].astype(float).tolist(), rel=1e-5
    )


def test_numbers_as_ids_from_python_answer_on_the_command_line(cli, tmp_path):
    zf.fit(MODELS["bpf"], small_counts()).save(tmp_path / "m")
    assert set(rows(cli("recommend", tmp_path / "m", "--user", 3)[1])["user"]) == {"3"}


def test_a_saved_fit_goes_on_with_new_rows_users_and_items(cli, folder, write):
    write("user,item,count\nana,x,1\ncy,x,2\ncy,new,1\n", "more.csv")
    assert cli("fit", "more.csv", "--continue", "m", "--method", "svi", "-o", "m")[0] == 0
    assert (zf.load("m").counts.shape, zf.load("m").counts.total) == ((4, 5), 15)
    assert "new" in set(rows(cli("recommend", "m", "--user", "ana")[1])["item"])


def test_the_same_rows_give_the_same_table_unless_adding_is_asked_for(cli, folder):
    before = zf.load("m").counts.to_frame()
    assert "already has 6 of the 6 pairs" in cli("fit", "visits.csv", "--continue", "m", "-o", "m")[2]
    assert zf.load("m").counts.to_frame().equals(before)
    cli("fit", "visits.csv", "--continue", "m", "--add-counts", "-o", "m")
    assert zf.load("m").counts.total == 24


def test_a_fit_that_has_not_converged_says_so_once(cli, folder):
    assert cli("fit", "visits.csv", "--model", "bpf", "--sweeps", 2)[2].count("converge") == 1


@pytest.mark.parametrize(
    ("command", "files"),
    [
        ("describe data --items items --tags tags --users users", "data items tags users"),
        ("fit data --model bpf --sweeps 2 --unknown pairs", "data pairs"),
        ("fit data --continue m --sweeps 2", "data"),
        ("evaluate data --models bpf --sweeps 2 --held-out pairs", "data pairs"),
        ("evaluate data --models bpf --sweeps 2 --split time", "data"),
        ("compare data --model bpf --factors 1 --methods svi,cavi", "data"),
        ("study ranking data --models bpf --factors 1 --sweeps 2", "data"),
        ("fold-in m data --returning -o out", "data"),
        ("add-items m new --tags tags -o out", "new tags"),
        ("predict m pairs", "pairs"),
        ("recommend m --users users --pool items --block tags", "users items tags"),
        ("similar m --all-items --pool items", "items"),
    ],
)
def test_every_table_takes_the_same_options_and_is_named_in_one_line(cli, folder, write, command, files):
    log = [
        f"{user},{item},{at},,Ян\n" for at, (user, item) in enumerate(product(["ana", "007", "-1"], "xyz")) if at != 2
    ]
    tables = {
        "data": "user,item,day,price,note\n" + "".join(log) + ",x,9,,\n",
        "pairs": "user,item,note\nana,x,Ян\n,y,\n",
        "items": "item,title\nx,Ян\ny,\n,a\n",
        "new": "item,title\nx,Ян\nnew,\n,a\n",
        "tags": "item,tag\nx,Ян\n,a\n",
        "users": "user,home\nana,Ян\n,a\n",
    }
    for name, text in tables.items():
        write(text.encode("cp1251"), name)
    assert "--encoding" in cli(*command.split())[2]
    assert "--drop-missing-ids" in cli(*command.split(), "--encoding", "cp1251")[2]
    status, _, said = cli(*command.split(), "--encoding", "cp1251", "--drop-missing-ids")
    assert status == 0, said
    (line,) = (line for line in said.splitlines() if line.startswith("Read "))
    assert set(re.findall(r"(\w+) \([^)]*encoding cp1251; left out 1 of", line)) == set(files.split())
    assert ("user 'user', item 'item'; each row counts 1; counts, 3 users" in line) == ("data" in files)


@pytest.mark.parametrize(
    "flags",
    [
        "nmf --loss l2",
        "zipf --exposure user --method svi --zeros 2",
        pytest.param("amp-zipf --zeros all --method svi --sweeps 3", marks=pytest.mark.slow),
        "regional",
    ],
)
def test_each_model_is_on_the_command_line(cli, folder, write, flags):
    write("user,item\nana,z\n", "unknown.csv")
    common = "visits.csv --items items.csv --unknown unknown.csv --factors 2 -o m --model"
    assert cli("fit", *common.split(), *flags.split())[0] == 0
    assert (zf.load("m").model.name, zf.load("m").counts.unknown.nnz) == (flags.split()[0], 1)


def test_regression_from_a_file_to_predictions(cli, folder):
    small_rows().to_csv("rows.csv", index=False, sep=";", decimal=",")
    flags = "--model zip --value Count --rate-on AGE,town --zero-on age --offset log_days -o m --json"
    found = json.loads(cli("fit", "rows.csv", *flags.split())[1])
    fit = zf.fit(REGRESSION, zf.Counts.from_rows(small_rows(), value="count"))
    assert found["log_likelihood"] == pytest.approx(fit.objective[-1])
    assert found["standard_errors"]["zero"] == pytest.approx(zf.coefficients(fit)["standard_error"]["zero"].to_dict())
    predicted = pd.read_csv(io.StringIO(cli("predict", "m", "rows.csv")[1]))
    assert predicted["prediction"].tolist() == pytest.approx(zf.predict(fit, small_rows())["prediction"].tolist())


@pytest.mark.skipif(not REAL_DATA.is_dir(), reason="the real data sets may not be redistributed")
@pytest.mark.parametrize(
    ("name", "value", "rate_on", "zero_on"),
    [("fish", "count", "child,camper", "persons"), ("biochemists", "art", *["fem,mar,kid5,phd,ment"] * 2)],
)
def test_the_published_regressions_are_reproduced(cli, name, value, rate_on, zero_on):
    published = json.loads((REAL_DATA / "zip" / "fits.json").read_text())[name]
    command = ["fit", REAL_DATA / "zip" / f"{name}.csv", "--model", "zip", "--value", value, "--json"]
    for key, flags in (
        ("intercept_only_refit", []),
        ("refit_statsmodels", ["--rate-on", rate_on, "--zero-on", zero_on]),
    ):
        found = json.loads(cli(*command, *flags)[1])
        assert found["converged"]
        assert found["log_likelihood"] == pytest.approx(published[key]["loglik"], abs=1e-4)
        assert found["coefficients"]["rate"] == pytest.approx(published[key]["count"], abs=1e-4)
        assert found["coefficients"]["zero"] == pytest.approx(published[key]["zero_logit"], abs=1e-4)
    if name == "fish":
        errors = [error for part in found["standard_errors"].values() for error in part.values()]
        assert errors == pytest.approx(published["published"]["count_se"] + published["published"]["zero_se"], abs=1e-4)


def test_compare(cli, folder):
    flags = "--model bpf --factors 1 --methods cavi,gibbs --chains 2 --draws 300 --warmup 50 --json"
    found = json.loads(cli("compare", "visits.csv", *flags.split())[1])
    assert found["reference"] == "gibbs"
    assert found["methods"]["cavi"].keys() >= {"correlation", "error_in_sds", "sd_ratio", "seconds"}
    assert found["methods"]["gibbs"]["error_in_sds"] == 0


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("fit absent.csv --model bpf -o out", "Cannot read absent.csv"),
        ("fit visits.csv --model bpf --value plays -o out", "no column 'plays'"),
        ("fit negative.csv --model bpf -o out", "negative value -2 in row 8"),
        ("fit visits.csv --model svd -o out", "'bpf'"),
        ("fit visits.csv --model bpf --communities 2 -o out", "no setting 'communities'"),
        ("fit visits.csv --model bpf --set user_shape -o out", "NAME=VALUE"),
        ("fit visits.csv --model bpf --chains 2 -o out", "--chains cannot be used"),
        ("fit visits.csv --model bpf -o nowhere/out", "folder"),
        ("fit visits.csv --model bpf -o visits.csv", "also an input"),
        ("recommend m --user ana --user zed -o out", "Unknown user 'zed'"),
        ("fit visits.csv --restarts 2 -o out", "--model"),
        ("fit visits.csv --continue m --factors 3 -o out", "from the saved fit"),
        ("fit visits.csv --model zip --rate-on user -o out", "--value"),
        ("recommend m", "exactly one of"),
        ("recommend absent --all", "Cannot read absent"),
        ("recommend damaged --all -o out", "damaged"),
        ("predict visits.csv visits.csv", "not a zipfact model"),
        ("predict m items.csv", "no user column"),
    ],
)
def test_a_mistake_gets_one_message_exit_2_and_no_output(cli, folder, write, command, message):
    write(VISITS + "ana,z,-2\n", "negative.csv")
    write((folder / "m").read_bytes()[:-40], "damaged")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    status, printed, complaint = cli(*command.split())
    assert (status, printed, complaint.count("\n")) == (2, "", 1)
    assert message in complaint
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.slow
def test_ids_survive_an_ascii_locale(cli, folder, write, monkeypatch):
    cli("fit", write(VISITS.replace("ana", "Zoë")), "--model", "zip", "-o", "m")
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    ran = subprocess.run([sys.executable, "-m", "zipfact", "recommend", "m", "--all"], capture_output=True, check=True)
    assert "Zoë" in ran.stdout.decode()


@pytest.mark.parametrize("with_pyro", [False, True])
@pytest.mark.slow
def test_demo(cli, monkeypatch, with_pyro):
    if not with_pyro:
        monkeypatch.setattr("zipfact.models.core.namespace.find_spec", lambda name: None)
    status, printed, _ = cli("demo")
    assert status == 0
    assert "venue-" in printed
    for method in ("cavi", "gibbs", "numpyro-svi", *["pyro-svi"] * with_pyro):
        assert f"The means of {method} agree with those of numpyro-nuts" in printed
    assert ("once the pyro extra is installed" in printed) != with_pyro


@pytest.mark.skipif(not REAL_DATA.is_dir(), reason="the real data sets may not be redistributed")
@pytest.mark.parametrize(
    ("data", "model"),
    [
        pytest.param("gowalla", "bpf", marks=pytest.mark.slow),
        pytest.param("gowalla", "hpf", marks=pytest.mark.slow),
        pytest.param("yelp", "gr-zipf", marks=pytest.mark.slow),
    ],
)
def test_real_data_from_file_to_lists(cli, tmp_path, data, model):
    fitted = cli("fit", REAL_DATA / data / "visits.csv.gz", "--model", model, "-o", tmp_path / "m", "--json")
    assert_never_falls(json.loads(fitted[1])["objective"], 1e-7)
    lists = rows(cli("recommend", tmp_path / "m", "--all")[1])
    assert len(lists) == 10 * zf.load(tmp_path / "m").counts.shape[0]
