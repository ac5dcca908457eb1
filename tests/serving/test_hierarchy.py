"""Tag vectors, their hierarchy, and the description of the types."""

import io
import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import zipfact as zf
from zipfact.serving.hierarchy import inclusion_graph

from support import small_counts
from support.planted_ratings import EDGES, LIKED_BY, planted_fit


@pytest.fixture(scope="module")
def fit():
    return planted_fit()


def retagged(fit, tags):
    attributes = fit.counts.item_attributes
    return replace(fit, counts=replace(fit.counts, item_attributes=attributes.assign(tags=tags(attributes["tags"]))))


@pytest.mark.parametrize(
    "method",
    ["em", "cavi", pytest.param(zf.methods.Gibbs(chains=2, draws=30, warmup=200), marks=pytest.mark.slow)],
    ids=str,
)
def test_a_planted_hierarchy_is_recovered(method):
    hierarchy = zf.tag_hierarchy(planted_fit(method=method))
    assert set(hierarchy.graph.edges) == EDGES
    assert hierarchy.roots == ["fiction", "science"]
    assert (hierarchy.vectors > 0.5).sum(axis=1).to_dict() == {tag: len(kinds) for tag, kinds in LIKED_BY.items()}


def test_shuffled_tags_do_not_give_it(fit):
    assert set(zf.tag_hierarchy(retagged(fit, np.random.default_rng(0).permutation)).graph.edges).isdisjoint(EDGES)


def test_a_vector_gives_the_chance_of_liking_a_random_item_with_the_tag(fit):
    books = fit.counts.item_attributes.query("tags == 'mystery'").index
    wanted = zf.predict(fit, [("u3", book) for book in books], of="taste")["prediction"].mean()
    found = zf.tag_hierarchy(fit).vectors.loc["mystery"].to_numpy() @ fit.to_frames()["user_taste"].loc["u3"].to_numpy()
    assert found == pytest.approx(wanted)


def test_it_prints_as_a_tree(fit):
    assert str(zf.tag_hierarchy(fit)) == "fiction\n├── mystery\n│   └── noir\n└── romance\nscience"
    assert "larger epsilon" in str(zf.tag_hierarchy(fit, epsilon=0))
    assert "smaller epsilon" in str(zf.tag_hierarchy(fit, epsilon=1))


def test_a_cycle_becomes_one_node():
    # a and c do not include each other, but each includes b and is included in it.
    rows = {"a": [1, 1, 1, 0, 0], "b": [0, 1, 1, 1, 0], "c": [0, 0, 1, 1, 1], "d": [1, 0, 0, 0, 0]}
    vectors = pd.DataFrame.from_dict(rows, orient="index")
    assert list(inclusion_graph(vectors, 1 / 3).edges) == [("a | b | c", "d")]
    assert list(inclusion_graph(vectors, 0.3).edges) == [("a", "d")]


def test_equal_tags_share_a_node_even_where_neither_includes_the_other(fit):
    twins = retagged(fit, lambda tags: tags.replace("noir", "noir|hard-boiled"))
    for epsilon in (0, 1 / 3):
        graph = zf.tag_hierarchy(twins, epsilon=epsilon).graph
        assert graph.nodes["hard-boiled | noir"]["tags"] == ("hard-boiled", "noir")


def test_a_tag_on_one_item_stands_where_that_item_does(fit):
    hierarchy = zf.tag_hierarchy(retagged(fit, lambda tags: tags.where(tags.index != "b24", "romance|signed")))
    assert hierarchy.items["signed"] == 1
    assert list(hierarchy.graph.predecessors("romance | signed")) == ["fiction"]


def test_a_tag_whose_items_nobody_rated_is_left_out(fit):
    more = zf.add_items(fit, pd.DataFrame({"item": ["new"], "tags": ["noir"]}))
    assert (
        "unread" not in zf.tag_hierarchy(retagged(more, lambda tags: tags.where(tags.index != "new", "unread"))).items
    )


def test_only_the_commonest_of_many_tags_are_kept(fit):
    many = retagged(fit, lambda tags: tags + "|only " + tags.index)
    with pytest.warns(zf.InputWarning, match="5 commonest of 45"):
        assert set(zf.tag_hierarchy(many, max_tags=5).graph.edges) == EDGES


def test_each_type_is_described_by_what_it_alone_likes(fit):
    types, vectors = zf.describe_types(fit), zf.tag_hierarchy(fit).vectors
    assert types["share"].sum() == pytest.approx(1)
    for tag in ("noir", "romance", "science"):
        described = types.loc[vectors.loc[tag].idxmax()]
        assert described["tags"][0] == tag
        assert all(title.startswith(tag.title()) for title in described["items"])


def test_without_tags_there_are_types_but_no_hierarchy():
    fit = zf.fit(zf.models.NNM(factors=2), small_counts())
    assert zf.describe_types(fit)["tags"].tolist() == [[], []]
    with pytest.raises(zf.InputError, match="--items"):
        zf.tag_hierarchy(fit)


def test_a_bad_request_is_refused(fit):
    with pytest.raises(zf.InputError, match="--model nnm"):
        zf.tag_hierarchy(zf.fit(zf.models.BPF(factors=2), small_counts(), sweeps=1))
    for options in ({"epsilon": 2}, {"epsilon": np.nan}, {"max_tags": 0}):
        with pytest.raises(zf.InputError, match=next(iter(options))):
            zf.tag_hierarchy(fit, **options)


def test_odd_text_stays_text_in_the_picture_and_the_terminal(fit):
    hierarchy = zf.tag_hierarchy(retagged(fit, lambda tags: tags.replace({"noir": r"$\frac$", "science": "a\x1b[2Jb"})))
    assert "\x1b" not in str(hierarchy)
    figure = hierarchy.plot()
    figure.savefig(io.BytesIO())
    labels = {text.get_text(): text.get_position() for text in figure.axes[0].texts}
    assert labels["fiction"][0] < labels["mystery"][0] < labels[r"$\frac$"][0]


def test_the_command_prints_draws_and_gives_json(fit, cli, tmp_path):
    fit.save(saved := tmp_path / "m")
    status, printed, _ = cli("tags", saved, "--plot", tmp_path / "tags.png")
    assert status == 0
    assert "└── noir" in printed
    assert "Type 3" in printed
    assert (tmp_path / "tags.png").read_bytes().startswith(b"\x89PNG")
    found = json.loads(cli("tags", saved, "--json")[1])
    assert (set(map(tuple, found["edges"])), len(found["types"])) == (EDGES, 4)
    assert cli("tags", saved, "--plot", tmp_path / "tags.doc")[0] == 2
