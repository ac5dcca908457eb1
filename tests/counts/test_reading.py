import gzip
import json

import pytest

import zipfact as zf

CLEAN = "user,item,count\nana,café,2\nbo,007,1\nana,007,3\nNA,café,4\n"
PAIRS = {("ana", "café"): 2, ("bo", "007"): 1, ("ana", "007"): 3, ("NA", "café"): 4}


def pairs(counts):
    return {(user, item): value for user, item, value in counts.to_frame().itertuples(index=False)}


SPELLINGS = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "double colons": CLEAN.replace(",", "::"),
    "double colons, no header": CLEAN.partition("\n")[2].replace(",", "::"),
    "gzip under any name": gzip.compress(CLEAN.encode("utf-16")),
    "semicolons and decimal commas": "user;item;count\nana;café;2,0\nbo;007;1,0\nana;007;3,0\nNA;café;4,0\n",
    "letter case and spaces": CLEAN.replace("user,item,count", " User ID , ITEM,Count ").replace("bo,", " bo , "),
    "title": "Visits, spring 2024\n\n" + CLEAN,
    "padded title": "Visits,,\n,,\n" + CLEAN,
    "empty rows": CLEAN.replace("\nbo", "\n\n,,\nbo") + "\n\n",
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "no header": CLEAN.partition("\n")[2],
    "other names": CLEAN.replace("user,item,count", "who,what,how many"),
    "other order": "count,item,user\n2,café,ana\n1,007,bo\n3,007,ana\n4,café,NA\n",
    "row numbers": ",who,what,times\n0,ana,café,2\n1,bo,007,1\n2,ana,007,3\n3,NA,café,4\n",
    "quoted": "\n".join(",".join(f'"{cell}"' for cell in row.split(",")) for row in CLEAN.split()),
    "windows": CLEAN.replace("\n", "\r\n").encode("cp1252"),
    "spaces": CLEAN.replace(",", "  ").replace("\n", " \n"),
    "types": CLEAN.replace("user,item,count", "user_id:token,item_id:token,count:float"),
    "R": '"user" "item" "count"\n"1" "ana" "café" 2\n"2" "bo" "007" 1\n"3" "ana" "007" 3\n"4" "NA" "café" 4\n',
    "JSON lines": "".join(json.dumps({"user": f"{u} ", "item": i, "count": n}) + "\n\n" for (u, i), n in PAIRS.items()),
    "JSON": json.dumps([{"user": u, "item": i, "count": n} for (u, i), n in PAIRS.items()], indent=1),
    "a declared charset": CLEAN.replace("count\n", "count,note\n").replace(",2\n", ",2,charset=latin-1\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
}


@pytest.mark.parametrize("content", SPELLINGS.values(), ids=SPELLINGS)
def test_a_file_as_people_save_it_reads_as_the_clean_one(write, content):
    assert pairs(zf.read(write(content))) == PAIRS


def test_gzip_and_a_name_like_a_pattern(write):
    assert pairs(zf.read(write(gzip.compress(CLEAN.encode()), "r[1].csv.gz"))) == PAIRS


@pytest.mark.parametrize(
    "content",
    [
        "user,item\na,x\na,x\nb,y\n",
        "a,x\na,x\nb,y\n",
        "user,item,timestamp\na,x,5\na,x,6\nb,y,7\n",
        "user,item,visitDate\na,x,20240101\na,x,20240102\nb,y,20240101\n",
        "a,x,881250949\na,x,881250950\nb,y,881250951\n",
        "user,item,review_id,comment\na,x,7,good\na,x,8,bad\nb,y,9,fine\n",
    ],
)
def test_without_a_value_each_row_counts_one_and_a_time_is_never_the_value(write, content):
    assert pairs(zf.read(write(content))) == {("a", "x"): 2, ("b", "y"): 1}


def test_columns_can_be_named(write):
    counts = zf.read(write("a,b,c,d\nx,ana,1,5\n"), user_column="B", item_column="a", value="d")
    assert pairs(counts) == {("ana", "x"): 5}
    assert counts.columns == {"user": "b", "item": "a", "value": "d"}


def test_kind_follows_the_name_of_the_value(write):
    rows = "a,x,0\nb,x,2\n"
    assert pairs(zf.read(write("user,item,Stars\n" + rows))) == {("a", "x"): 0, ("b", "x"): 2}
    assert pairs(zf.read(write("user,item,count\n" + rows))) == {("b", "x"): 2}
    assert pairs(zf.read(write("user,item,count\n" + rows), kind="binary")) == {("b", "x"): 1}


def test_a_repeated_rating_needs_a_choice(write):
    path = write("user,item,rating\na,x,1\na,x,5\n")
    with pytest.raises(zf.InputError, match="'a' rated item 'x' more than once"):
        zf.read(path)
    assert [zf.read(path, repeats=keep).total for keep in ("first", "last")] == [1, 5]


def test_an_open_header_is_asked_about(write):
    path = write("ana,pizza\nbo,sushi\n")
    with pytest.raises(zf.InputError, match="header or data"):
        zf.read(path)
    assert [zf.read(path, header=header).nonzeros for header in (True, False)] == [1, 2]


def test_a_title_without_a_header_is_reported(write):
    with pytest.warns(zf.InputWarning, match="title"):
        assert zf.read(write("Visits\na,x,1\nb,x,2\n")).total == 3


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        ("user,item,count\n", "no rows"),
        ("user\nana\n", "no item column"),
        ("user,count\nana,1\n", "no item column"),
        (CLEAN + "bo,x,-1\n", "negative value -1 in row 6"),
        (CLEAN + "bo,x,NaN\n", "'NaN' in row 6"),
        (CLEAN + "bo,x,inf\n", "'inf' in row 6"),
        (CLEAN + "bo,x,many\n", "'many' in row 6"),
        (CLEAN + "bo,x\n", "'' in row 6"),
        (CLEAN + ",x,1\n", "no user in row 6"),
        (CLEAN + "bo,fish, chips,1\n", "more cells in row 6"),
        (CLEAN + "bo,x,1\n" * 20_000 + "bo,fish, chips,1\n", "line 20006"),
        (CLEAN + 'bo,"x,1\ncy,y,1\n', "quotes"),
        (CLEAN + 'bo,"x,1\ncy,y",1\n', "stray quote"),
        ('user,item,note\na,x,"fine\nb,y,good\nc,z,"so" good\n', "Lines 2 to 4 .* stray quote"),
        (CLEAN + 'bo,x,"1,234"\n', "thousands"),
        (CLEAN + "bo,#N/A,1\n", "item in row 6 .* '#N/A'"),
        ('{"user": "a", "item": "x"}\n{"user": "b",\n', "Line 2 .* JSON lines"),
        ('{"user": "a", "item": ["x", "y"]}\n', "holds lists"),
        ("2 0:3 2:1\n3 1:2\n", "Line 2 .* LDA-C"),
        ("3\n4\n7\n1 1 3\n", "not a whole UCI"),
        ("user,item\na,x,3\nb,y,4\n", "more cells in row 2"),
        ("user\titem\tcount\na\tx\t3,5\nb\tx\t1.200\n", "thousands"),
        (CLEAN + CLEAN, "header comes again in row 6"),
        ("user,item,count,Count\na,x,1,2\n".replace("Count", "count"), "More than one column"),
        (b"PK\x03\x04\x00\x00\x08\x00\x00", "not a whole zip"),
    ],
    ids=lambda case: str(case)[-24:],
)
def test_a_bad_file_is_refused_with_its_cause(write, content, message):
    with pytest.raises(zf.InputError, match=message):
        zf.read(write(content))


def test_a_cut_gzip_is_refused(write):
    with pytest.raises(zf.InputError, match="gzip"):
        zf.read(write(gzip.compress(CLEAN.encode())[:-9], "cut.gz"))


def test_an_items_table_adds_attributes_and_items(write):
    items = write("Item;Region;Lat;Name\n007;Madison;−43,07;Bond's\nnew;Leeds;;\n", "items.csv")
    counts = zf.read(write(CLEAN), items=items)
    assert list(counts.items) == ["007", "café", "new"]
    assert counts.item_attributes.loc["007"].to_dict() == {"region": "Madison", "lat": -43.07, "title": "Bond's"}
    assert counts.item_attributes["region"].isna().tolist() == [False, True, False]


@pytest.mark.parametrize(
    "content",
    [
        '1::"Café" Nights, The (1995)::Comedy|War\n2::Two (1996)::Western\n'.encode("latin-1"),
        f'1|"""Café"" Nights, The (1995)"|01-Jan-1995||a link{"|0" * 5}|1{"|0" * 11}|1|0\n2|Two|||{"|0" * 18}|1\n',
    ],
    ids=["movies.dat", "u.item"],
)
def test_movielens_lists_give_titles_and_tags(write, content):
    attributes = zf.read(write("7::1::5::978300760\n"), items=write(content, "movies")).item_attributes
    assert attributes["tags"].tolist() == ["Comedy|War", "Western"]
    assert attributes["title"].iloc[0] == '"Café" Nights, The (1995)'


def test_a_list_of_artists_gives_titles(write):
    artists = write("id\tname\turl\tpictureURL\n51\tAné\ta link\t\n", "artists.dat")
    counts = zf.read(write("userID\tartistID\tweight\n2\t51\t13883\n"), items=artists)
    assert counts.item_attributes.to_dict() == {"title": {"51": "Ané"}}


def test_a_note_may_span_lines_and_an_id_may_hold_colons(write):
    assert pairs(zf.read(write('user,item,note\na,db::x,"one,\ntwo"\n'))) == {("a", "db::x"): 1}
    assert pairs(zf.read(write("a,db::x,1\nb,db::x,2\n"))) == {("a", "db::x"): 1, ("b", "db::x"): 2}


def test_numbered_columns_do_not_make_a_header_of_a_row_of_numbers(write):
    counts = zf.read(write("5,6,1\n1,2,3\n5,2,1\n"), user_column="1", item_column="2")
    assert counts.nonzeros == 3
    assert counts.hide(write("5,6\n1,2\n", "pairs.csv")).nonzeros == 1


def test_a_row_of_data_above_the_header_is_reported(write):
    with pytest.warns(zf.InputWarning, match="above row 2"):
        zf.read(write("bo,x,5\n" + CLEAN))


def test_an_accent_may_be_written_apart_from_its_letter(write):
    apart = "user,item\nana,cafe\u0301\n"
    assert ("ana", "café") not in pairs(zf.read(write(CLEAN)).hide(write(apart, "pairs.csv")))
    with pytest.warns(zf.InputWarning, match="kept apart"):
        zf.read(write(apart + "bo,café\n"))


def test_attributes_can_come_with_the_counts_but_must_agree(write):
    rows = "user,item,region\na,x,Leeds\nb,x,Leeds\n"
    assert zf.read(write(rows)).item_attributes["region"].tolist() == ["Leeds"]
    with pytest.raises(zf.InputError, match="more than one region: 'Leeds', 'York'"):
        zf.read(write(rows + "c,x,York\n"))


def test_labels_that_differ_only_in_case_are_reported(write):
    path = write("user,item,region,count\na,x,York,1\nb,y,york,2\n")
    with pytest.warns(zf.InputWarning, match="'York' and 'york'"):
        zf.read(path)
    with pytest.warns(zf.InputWarning, match="'York' and 'york'"):
        zf.Counts.from_rows(path, value="count")


def test_an_items_table_with_other_ids_is_refused(write):
    with pytest.raises(zf.InputError, match="same ids"):
        zf.read(write(CLEAN), items=write("item,region\n7,Leeds\n", "items.csv"))


def test_a_short_utf8_file_with_one_odd_character_is_not_taken_for_windows_text(write):
    assert zf.read(write("user,item,count\nuser-0,−1.5,2\n")).items.tolist() == ["−1.5"]


@pytest.mark.parametrize(
    ("role", "text"),
    [
        ("items", "item,region\ncafé,York\n007,Leeds\n"),
        ("users", "user,home\nana,York\nbo,Leeds\n"),
        ("data", "user,tea,jazz,golf\nana,1,0,2\nbo,0,3,1\n"),
    ],
)
def test_a_note_below_a_table_of_ids_is_pointed_out(tmp_path, role, text):
    def read(table):
        (tmp_path / "data").write_text(CLEAN, encoding="utf-8")
        (tmp_path / role).write_text(table, encoding="utf-8")
        return zf.read(tmp_path / "data", **({} if role == "data" else {role: tmp_path / role}))

    read(text)
    with pytest.warns(zf.InputWarning, match="'Source: till rolls', alone in row 5"):
        read(text + "\nSource: till rolls\n")


OTHER_SCRIPTS = {
    "cp1251": ["чай", "Ян", "Нина Дидуна", "Товар1"],
    "gbk": ["茶", "张三", "北京烤鸭"],
    "big5": ["茶", "張三", "珍珠奶茶"],
    "shift_jis": ["すし", "田中"],
    "euc_kr": ["김치"],
    "cp1250": ["Łódź", "Černý"],
    "cp1253": ["Αθήνα"],
    "cp1254": ["Şişli"],
    "mac_roman": ["café"],
    "utf-16-le": ["tea"],
}


@pytest.mark.parametrize("encoding", OTHER_SCRIPTS)
def test_another_encoding_is_refused_until_it_is_named(write, encoding):
    for item in OTHER_SCRIPTS[encoding]:
        path = write(("user,item\n" + "ana,x\n" * 2000 + f"bo,{item}\n" + "ana,x\n" * 2000).encode(encoding))
        with pytest.raises(zf.InputError, match="--encoding"):
            zf.read(path)
        counts = zf.read(path, encoding=encoding, items=write(f"item,title\n{item},Café\n", "in utf-8"))
        assert counts.item_attributes.loc[item, "title"] == "Café"


def test_western_text_from_excel_is_read(write):
    items = ["São João", "crème brûlée", "Größe", "Bond’s €5", "Åsa", "¿Qué?", "hääpäivä", "Ação"]
    path = write(("user,item\n" + "".join(f"ana,{item}\n" for item in items)).encode("cp1252"))
    assert set(zf.read(path).items) == set(items)


@pytest.mark.parametrize("encoding", [None, "utf-8", "no such"])
@pytest.mark.parametrize("text", ["café", "Иван", "Łódź", "茶"])
def test_utf8_with_a_bad_byte_is_refused(write, text, encoding):
    with pytest.raises(zf.InputError, match="--encoding"):
        zf.read(write(f"user,item\nana,{text}\n".encode() + b"b\xe9,x\n"), encoding=encoding)


def test_tags_may_come_one_a_row_in_any_order(write):
    rows = ["1,café,witty,5", "1,007,heist,6", "2,café,heist,7", "3,café,witty,8"]
    for option, order in (("items", 1), ("tags", -1)):
        tags = write("userId,movieId,tag,timestamp\n" + "\n".join(rows[::order]), "tags.csv")
        assert zf.read(write(CLEAN), **{option: tags}).item_attributes["tags"].tolist() == ["heist", "heist|witty"]
    listed, tags = write("item,tags\n007,spy\n", "items.csv"), write("item,genre\n007,heist\nnew,tea\n", "tags.csv")
    found = zf.read(write(CLEAN), items=listed, tags=tags).item_attributes["tags"].dropna()
    assert found.to_dict() == {"007": "heist|spy", "new": "tea"}


def test_under_half_of_the_smaller_table_matched_is_refused_with_an_id_from_each(write):
    path = write("user,item\n" + "".join(f"ana,{item}\n" for item in range(10)))
    with pytest.raises(zf.InputError, match=r"Only 4 of the 10 .* '04'.* '4'"):
        zf.read(path, items=write("item,title\n0,a\n1,a\n2,a\n3,a\n" + "".join(f"0{n},a\n" for n in range(4, 10)), "i"))
    assert zf.read(path, items=write("item,title\n0,a\n1,a\n", "i")).shape == (1, 10)
