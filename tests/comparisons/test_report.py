import json
import subprocess
import sys
from dataclasses import replace
from html.parser import HTMLParser

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib.text import Text

import zipfact as zf
from zipfact.comparisons.diagnostics import findings, page
from zipfact.inference.registry import methods_of

from support import MODELS, REGRESSION, ROOT, each_model, small_counts, small_rows, table

d = zf.diagnostics
SHORT_GIBBS = zf.methods.Gibbs(chains=2, draws=150, warmup=30)
MARKUP, MATHTEXT = '"><script>alert(1)</script>', r"$\nothing{$ & _"
TAGS = {"html", "head", "meta", "link", "title", "style", "body", "header", "main", "footer", "section", "div", "p"}
TAGS |= {"h1", "h2", "h3", "h4", "ul", "ol", "li", "a", "b", "span", "bdi", "img", "figure", "figcaption"}
TAGS |= {"table", "thead", "tbody", "tr", "th", "td"}


class Page(HTMLParser):
    """Reading it checks that it has no foreign element, loads nothing, and links only to itself."""

    def __init__(self, path):
        super().__init__()
        self.words, self.ids, self.links, self.plots = [], set(), set(), []
        self.feed(path.read_text(encoding="utf-8").partition("</style>")[2])
        self.text = " ".join(" ".join(self.words).split())
        assert self.links <= self.ids
        assert " nan" not in self.text.lower()

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        assert tag in TAGS
        self.ids.add(f"#{attributes.get('id')}")
        if tag == "a":
            self.links.add(attributes["href"])
        if tag == "img":
            assert attributes["src"].startswith("data:image/png;base64,iVBOR")
            self.plots.append(attributes["alt"])

    def handle_data(self, data):
        self.words.append(data)


@pytest.fixture(autouse=True)
def small_pictures(monkeypatch):
    monkeypatch.setattr(page, "_DPI", 30)


@pytest.fixture
def report(tmp_path):
    def write(subject, **options):
        d.report(subject, tmp_path / "report.html", **options)
        return Page(tmp_path / "report.html")

    return write


@pytest.fixture(scope="module")
def awkward():
    """A fit whose ids, titles, tags and regions would all be markup."""
    items = pd.DataFrame({"item": [f"{MATHTEXT}{item}" for item in range(12)]})
    items["title"] = [f"{MARKUP}\n{item}" if item % 2 else None for item in range(12)]
    items["tags"], items["region"] = (np.repeat([f"<{name}>", f"</{name}>"], 6) for name in ("q", "i"))
    values = table(10, 12, rate=6) * np.kron(np.eye(2), np.ones((5, 6)))
    users = [f"<u>{user}\udc80" for user in range(10)]
    counts = zf.Counts.from_sparse(values, user_ids=users, item_ids=items["item"], items=items)
    return zf.fit(MODELS["bpf"], counts, method=SHORT_GIBBS)


def test_ids_titles_tags_and_regions_stay_text_in_the_page(report, awkward):
    found = report(awkward)
    for words in (MARKUP, MATHTEXT, "<u>", "Often tagged <q>", "Mostly in </i>", "R-hat is"):
        assert words in found.text
    assert "#leave-one-out" in found.ids - found.links  # a score alone has no grade, and every grade is a link


def test_plots_keep_text_as_it_is_and_change_no_setting(awkward):
    settings = dict(matplotlib.rcParams.copy())
    names = {MATHTEXT: awkward, "_\x00": awkward}
    for figure in (
        zf.plots.factors(awkward),
        zf.plots.scores(d.compare_fits(names, cells=10)),
        zf.plots.matching(d.match_factors(names)),
        zf.plots.coverage({name: d.coverage(awkward, cells=10) for name in names}),
    ):
        assert figure._repr_png_().startswith(b"\x89PNG")  # mathtext would fail on the unknown command
        assert any(text.get_text().startswith(MATHTEXT) for text in figure.findobj(Text))
    assert len(figure.axes[0].get_legend().get_texts()) == 3
    assert dict(matplotlib.rcParams.copy()) == settings


@pytest.mark.slow
def test_matplotlib_loads_on_first_use_and_pyplot_never():
    code = (
        "import sys, zipfact as zf; zf.diagnostics.loo;"
        "assert not {'matplotlib', 'jax', 'arviz_stats'} & {*sys.modules};"
        "zf.plots.zeros; assert 'matplotlib.pyplot' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_every_public_name_is_explained():
    assert all(getattr(module, name).__doc__ for module in (d, zf.plots) for name in module.__all__)


@pytest.mark.parametrize("name", [name for name in zf.plots.__all__ if name != "agreement"])
def test_a_plot_names_what_it_takes(name):
    with pytest.raises(zf.InputError, match=r"takes|a Fit,"):
        getattr(zf.plots, name)(small_counts())


@pytest.mark.slow
def test_a_variational_fit_is_never_judged_by_r_hat(report):
    counts = small_counts(12, 10)
    found = report(zf.fit(MODELS["zip"], d.hold_out(counts, 0.3), sweeps=2), counts=counts)
    assert "The fit has not converged" in found.text
    assert "Pareto k is" in found.text
    assert "of the held-out stored values" in found.text
    assert "R-hat" not in found.text
    assert "effective sample" not in found.text


@pytest.mark.parametrize(
    ("name", "said", "unsaid"),
    [
        ("regression", ["rate: age", "400 rows", "is a point estimate"], "degree"),
        ("nnm", ["Factor 0", "stored pairs"], "zeros:"),
        ("nmf-l2", ["draws real numbers", "Factor 0"], "Predictive intervals"),
    ],
)
def test_a_report_leaves_out_what_does_not_apply(report, name, said, unsaid):
    if name == "regression":
        fit = zf.fit(REGRESSION, zf.Counts.from_rows(small_rows(), value="count"))
    else:
        fit = zf.fit(MODELS[name], small_counts(), method="em")
    text = report(fit).text
    assert all(words in text for words in said)
    assert unsaid not in text


@pytest.mark.slow
def test_a_comparison_leads_with_its_verdict(cli, tmp_path):
    options = ["--model", "bpf", "--factors", 2, "--methods", "cavi,gibbs", "--draws", 150, "--warmup", 50]
    status, printed, _ = cli("compare", ROOT / "examples/visits.csv", *options, "--json", "--report", tmp_path / "r")
    found, result = Page(tmp_path / "r"), json.loads(printed)
    assert status == 0
    assert found.text.index([*result["verdicts"].values(), *result["notes"]][0]) < 150
    assert f"{result['methods']['cavi']['correlation']:.3f}" in found.text
    assert {"Plot: Posterior means: cavi", "Plot: Matched factors", "Plot: Rootogram"} <= set(found.plots)


def test_the_headline_of_several_methods_is_the_worst_verdict():
    grades = {"a": "good", "b": "problem", "c": "caution"}
    verdicts = {name: f"On {name}." for name in grades}
    comparison = zf.Comparison(
        table=None, reference="z", quantity="", verdicts=verdicts, grades=grades, notes=[], fits={}
    )
    assert findings.on_the_methods(comparison) == ["On b."]
    unjudged = replace(comparison, verdicts={}, notes=["No verdict: why.", "A note."])
    assert findings.on_the_methods(unjudged) == ["No verdict: why."]


def test_fit_writes_a_report_but_never_over_an_input_or_its_own_fit(cli, write, tmp_path):
    data = write("user,item\na,x\nb,y\na,y\n")
    command = ["fit", data, "--model", "zip", "--method", "em"]
    for options in (["--report", data], ["--report", tmp_path / "m", "-o", tmp_path / "m"], ["--report", tmp_path]):
        status, printed, complaint = cli(*command, *options)
        assert (status, printed, complaint[:6]) == (2, "", "Error:")
    assert data.read_text().startswith("user,item")
    assert json.loads(cli(*command, "--json", "--report", tmp_path / "r")[1])["method"] == "em"
    assert "A fit of zip by em" in Page(tmp_path / "r").text


def test_counts_that_hold_nothing_out_are_an_error_and_leave_no_file(tmp_path, awkward):
    with pytest.raises(zf.InputError, match="hidden from the fit"):
        d.report(awkward, tmp_path / "r", counts=awkward.counts)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_plain_program_has_a_report_of_its_fit_and_of_its_comparison(report):
    import numpyro
    from numpyro import distributions

    def program(visits):
        scale = numpyro.sample("scale", distributions.Gamma(2.0, 1.0))
        with numpyro.plate("rows", len(visits)):
            numpyro.sample(
                "y", distributions.Poisson(numpyro.sample(MARKUP, distributions.Gamma(2.0, scale))), obs=visits
            )

    custom = zf.Custom(program, {"scale": zf.Gamma(1.0, 1.0), MARKUP: zf.Gamma(np.ones(3), np.ones(3))})
    data = {"visits": np.array([0, 3, 9])}
    text = report(zf.fit(custom, data)).text
    assert all(words in text for words in ("Pareto k is", f"{MARKUP}[2]", "the fit of a Custom program"))
    nuts = zf.methods.NumPyroNUTS(chains=2, warmup=200)
    found = report(zf.compare(custom, data, methods=["cavi", nuts]))
    assert "The means of cavi agree with those of numpyro-nuts" in found.text
    assert "Plot: Posterior standard deviations: cavi" in found.plots


@pytest.mark.slow
@each_model(without=["gr-zipf-poisson", "zipf-user", "zipf-constant"])
def test_every_model_has_a_report_by_each_closed_form_method(report, model):
    for method in (name for name in methods_of(model) if "pyro" not in name):
        fit = zf.fit(model, small_counts(), method=SHORT_GIBBS if method == "gibbs" else method, sweeps=20)
        assert f"Plot: Progress of {method}" in report(fit).plots


@pytest.mark.slow
@pytest.mark.parametrize(
    "values",
    [np.zeros((3, 4)), [[2]], [[1, 0, 3]], np.full((4, 4), 7), [[1e9, 0, 1], [0, 2, 0], [1, 0, 0]]],
    ids=["empty", "one cell", "one row", "constant", "huge"],
)
def test_odd_tables_have_a_report(report, values):
    assert "Plot: Rootogram" in report(zf.fit(MODELS["bpf"], zf.Counts.from_sparse(np.array(values)))).plots
