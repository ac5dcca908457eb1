import csv
import io
import json
import re
import sys
from pathlib import Path

import pandas as pd
import pytest

import zipfact as zf

from support.served import fitted


@pytest.fixture(autouse=True)
def saved(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fitted().save("m")


@pytest.fixture
def table(cli):
    def run(command):
        status, printed, complaint = cli(*command.split())
        assert status == 0, complaint
        return pd.read_csv(io.StringIO(printed))

    return run


def test_a_list_keeps_to_its_filters(table, write):
    write("Item\n0\n1\n2\n3\n4\n", "pool.csv")
    write("user;item\n;0\n5;1\n0;2\n", "block.csv")
    for flags, wanted in {
        "--tag jazz --tag cake": {1, 3, 4, 5, 7},
        "--near 53.8,-1.55 --radius 3": {0, 2},
        "--near -53.8,1 --radius 3": set(),
        "--pool pool.csv --block block.csv": {2, 3, 4},
        "--block pool.csv": {5, 6, 7},
    }.items():
        assert set(table(f"recommend m --user 5 {flags}")["item"]) == wanted


def test_a_file_of_users_may_give_each_a_point(table, write):
    write("user;lat;lon\n5;53,8;-1,55\n0;;\n", "users.csv")
    lists = table("recommend m --users users.csv --radius 0.5 --near 53.96,-1.08")
    assert lists[["user", "item"]].to_numpy().tolist() == [[5, 0], [0, 1]]


@pytest.mark.parametrize(
    ("command", "answer"),
    [
        ("recommend m --all --explore --seed 3", lambda fit: zf.recommend(fit, explore=True, seed=3)),
        ("similar m --item 0 1 -n 2 --region York", lambda fit: zf.similar_items(fit, [0, 1], n=2, region="York")),
        ("similar m --all-users", zf.similar_users),
        ("explain m --user 2 --item 7 --into items", lambda fit: zf.explain(fit, 2, 7, into="items")),
        ("factors m -n 2", lambda fit: zf.describe_factors(fit, n=2)),
    ],
)
def test_a_command_gives_the_librarys_answer(cli, table, command, answer):
    wanted = answer(fitted())
    (exact,) = json.loads(cli(*command.split(), "--json")[1]).values()
    for found in (table(command), pd.DataFrame(exact)):
        assert list(found)[-len(wanted.columns) :] == list(wanted)
        numbers = wanted.select_dtypes("number")
        pd.testing.assert_frame_equal(found[list(numbers)], numbers, check_dtype=False)


def test_explain_takes_the_best_item_by_default(table):
    best, parts = table("recommend m --user 2 -n 1"), table("explain m --user 2")
    assert set(parts["item"]) == set(best["item"])
    assert parts["part"].sum() == pytest.approx(best["score"].item(), rel=1e-5)


def test_new_items_and_then_new_users(cli, table, write):
    write("item,tags,title\nclub,jazz,=Club\n", "opened.csv")
    write("user,item,count\nana,club,2\nana,gone,1\n", "new.csv")
    assert json.loads(cli("add-items", "m", "opened.csv", "-o", "m", "--json")[1])["new_items"] == 1
    status, printed, complaint = cli("fold-in", "m", "new.csv", "-o", "m2", "--json")
    assert (status, json.loads(printed)["new_users"]) == (0, 1)
    assert "Warning: Left out 1 of 2 new pairs" in complaint
    assert len(table("recommend m2 --user ana")) == 8
    assert table("explain m2 --user ana --into items")["title"].dropna().tolist() == ["'=Club"]
    assert cli("fold-in", "m2", "new.csv", "-o", "m2", "--returning")[0] == 0
    assert zf.load("m2").counts.total == fitted().counts.total + 4


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("recommend m --all --near York --radius 1", "latitude and a longitude"),
        ("recommend m --all --near 53,-1", "radius"),
        ("recommend m --users half.csv --radius 1", "row 2 of half.csv"),
        ("recommend m --all --block half.csv", "no column item"),
        ("recommend m --all --pool known.csv -o known.csv", "also an input"),
        ("similar m", "exactly one of"),
        ("similar m --user 0 --region York", "among items"),
        ("fold-in m known.csv -o m", "--returning"),
        ("fold-in m known.csv -o known.csv", "also an input"),
        ("add-items m absent.csv -o m", "Cannot read absent.csv"),
    ],
)
def test_a_mistake_gets_one_message_and_changes_no_file(cli, write, tmp_path, command, message):
    write("user,lat,lon\n0,53,\n", "half.csv")
    write("user,item\n0,1\n", "known.csv")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    status, printed, complaint = cli(*command.split())
    assert (status, printed, complaint.count("\n")) == (2, "", 1)
    assert message in complaint
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_every_table_of_a_command_may_be_parquet_or_xlsx(cli, table):
    tables = {"users": {"user": [5, 0], "region": ["York", None]}, "pool": {"item": range(7)}}
    tables |= {"block": {"user": [None, 5], "item": [0, 1]}, "pairs": {"user": [5, 0], "item": [0, 1]}}
    answers = []
    for form, save in {"csv": "to_csv", "parquet": "to_parquet", "xlsx": "to_excel"}.items():
        for name, columns in tables.items():
            getattr(pd.DataFrame(columns).convert_dtypes(), save)(f"{name}.{form}", index=False)
        lists = table(f"recommend m --users users.{form} --pool pool.{form} --block block.{form}")
        answers.append((lists.to_csv(), table(f"predict m pairs.{form}").to_csv()))
    assert answers[0] == answers[1] == answers[2]


def test_new_users_may_come_as_a_wide_table(cli, write):
    write("name,0,1\nana,2,\n", "new.csv")
    assert cli("fold-in", "m", "new.csv", "-o", "m2", "--wide")[0] == 0
    assert zf.load("m2").counts.to_frame().iloc[-1].tolist() == ["ana", 0, 2]


@pytest.mark.parametrize("command", ["fit rows.csv --model zip --value count", "fold-in m rows.csv -o m2"])
def test_a_table_is_read_once(cli, write, monkeypatch, command):
    write("who,what,count\nana,0,0\nbo,1,3\ncy,1,2\n", "rows.csv")
    opened, read = [], Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: opened.append(path) or read(path))
    assert (cli(*command.split())[0], opened.count(Path("rows.csv"))) == (0, 1)


def test_ids_are_neither_formulas_nor_escape_codes_and_can_be_recovered(cli, monkeypatch):
    ids = ["=1+1", "'=1+1", " @SUM(A1)", "-1", "-1+1", "a\r=1", "\x1b[2J", "[red]x", "'plain", "007"]
    zf.fit(zf.models.BPF(factors=1), zf.read(pd.DataFrame({"user": ids, "item": ids})), sweeps=2).save("odd")
    printed = cli("recommend", "odd", "--all", "-n", 1)[1]
    cells = [row[0] for row in csv.reader(io.StringIO(printed, newline=""))][1:]
    assert not any(re.match(r"\s*[=+@-]", cell) for cell in cells if cell != "-1")
    assert sorted(re.sub(r"^'(?='*(\s*[=+@-]|[\t\r\n]))", "", cell) for cell in cells) == sorted(ids)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert cli("recommend", "odd", "--all")[1].replace("\n", "").isprintable()


def test_a_column_name_is_no_escape_code(cli, write):
    write("user,item,\x1b[2Jn,\x1b[1m\n" + "".join(f"a,x,{n % 4},\x1b{n % 3}\n" for n in range(24)), "rows.csv")
    for flags in (
        ["describe", "--value", "\x1b[2Jn"],
        ["fit", "--model", "zip", "--value", "\x1b[2Jn", "--rate-on", "\x1b[1m"],
    ):
        status, *printed = cli(*flags, "rows.csv")
        assert status == 0
        assert "\x1b" not in "".join(printed)
