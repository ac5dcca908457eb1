"""Every model passes its check, and every planted mistake is caught and named."""

import json
from dataclasses import dataclass

import pytest

import zipfact as zf
from zipfact.comparisons.checking.errata import ERRATA, check_planted
from zipfact.comparisons.checking.models import examine
from zipfact.experimental import poisson_factorization
from zipfact.inference.kernels import loops
from zipfact.inference.registry import ZOO, model_named
from zipfact.inference.updates.bpf import BPFUpdates
from zipfact.inference.updates.nmf import NMFUpdates

from support import REGRESSION

BPF = zf.models.BPF
VARIANTS = [
    BPF(user_shape=1e-3, user_rate=1e-3, item_shape=1e-3, item_rate=1e-3),
    zf.models.GRZIPF(link="poisson"),
    zf.models.ZIPF(exposure="user"),
    zf.models.ZIPF(exposure="constant"),
    zf.models.NMF(loss="l2"),
    zf.models.NNM(loss="squared"),
    zf.models.Regional(gate=True),
    zf.models.Regional(gate=True, stars=True),
    zf.models.Regional(tags=False, districts=False, neighbourhoods=False, popularity=False, visitors=False),
    REGRESSION,
]
# Where each erratum must be named. The objective may fall too, but these do not rest on that.
CULPRITS = {
    "eq8": ["gate", "log_likelihood"],
    "eq10": ["item_taste"],
    "eq25": ["item_taste"],
    "eq26": ["user_taste", "item_taste"],
    "gibbs": ["gibbs"],
    "eq36": ["user_taste", "item_taste", "item_exposure"],
    "eq41": ["elbo"],
    "eq44-membership": ["user_community", "item_community"],
    "eq44-propensity": ["item_propensity"],
    "eq45": [f"{side}_{block}" for side in ("user", "item") for block in ("taste", "community", "propensity")]
    + ["community_strength"],
    "eq46": ["user_community", "item_community"],
    "eq53": ["minibatch"],
    "eq61": ["user_taste"],
    "eq62": [f"{side}_{block}" for side in ("user", "item") for block in ("taste", "weight", "community")],
    "eq65": ["user_weight"],
}


def assert_passes(model):
    result = zf.check(model)
    assert result.passed, result
    names = {finding.name for finding in result.findings}
    assert names >= {*model.sites, "monotone", "marginalised", "frameworks"}
    assert ("gibbs" in names) == ("gibbs" in ZOO[type(model)])
    if model == zf.models.Regional():
        assert names >= {"user_district", "user_neighbourhood", "tag_taste"}
    assert "not exact" not in str(result)


@pytest.mark.parametrize(
    "model",
    [pytest.param(model, marks=[pytest.mark.slow] * (model.name not in ("bpf", "nmf"))) for model in ZOO],
    ids=lambda model: model.name,
)
def test_every_model_of_the_zoo_passes(model):
    assert_passes(model())


@pytest.mark.slow
@pytest.mark.parametrize("model", VARIANTS, ids=lambda model: model.name)
def test_every_variant_passes(model):
    assert_passes(model)


@pytest.mark.parametrize(
    "erratum",
    [pytest.param(one, marks=[pytest.mark.slow] * (one.name != "eq26")) for one in ERRATA],
    ids=lambda erratum: erratum.name,
)
def test_every_erratum_is_caught_at_its_sites_and_no_others(erratum):
    result = check_planted(model_named(erratum.model)(), erratum.name)
    assert [name for name in result.failed if name != "monotone"] == CULPRITS[erratum.name]


def test_the_compiled_kernels_are_what_is_checked(monkeypatch):
    allocate = loops.allocate

    def off_by_a_millionth(*arguments):
        allocate(*arguments)
        arguments[-1][:] *= 1 + 1e-6

    monkeypatch.setattr(loops, "allocate", off_by_a_millionth)
    assert examine(BPF(), {"cavi": BPFUpdates}, 0).failed == ["user_taste", "item_taste"]


@dataclass(frozen=True, kw_only=True)
class Inconsistent(BPF):
    def declare(self, ppl, data):
        users, items = self.declare_tastes(ppl, data)
        slip = 1.001 if data.wants_likelihood else 1.0
        poisson_factorization(ppl, data, users * slip, items * (1.001 if ppl.xp.__name__ == "torch" else 1.0))


def test_programs_that_disagree_fail_and_missing_updates_are_inconclusive():
    result = zf.check(Inconsistent())
    assert (result.failed, result.inconclusive) == (["marginalised", "frameworks"], ["updates"])


class OldMeans(BPFUpdates):
    """Both sides from the old state, which is not coordinate ascent."""

    def sweep(self, shards, state, step):
        users = super().sweep(shards, state, lambda site, new: step(site, new) if site == "user_taste" else new).users
        kept = super().sweep(
            shards, state, lambda site, new: state.users["taste"] if site == "user_taste" else step(site, new)
        )
        return kept._replace(users=users)


class Shrunk(NMFUpdates):
    def update(self, side, statistics, own, shared, step):
        return super().update(side, {**statistics, "reach": statistics["reach"] + 0.01}, own, shared, step)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "forms", "culprits"),
    [(BPF(), {"cavi": OldMeans}, {"item_taste"}), (zf.models.NMF(), {"em": Shrunk}, {"user_taste", "item_taste"})],
    ids=["old means", "not stationary"],
)
def test_other_mistakes_are_named(model, forms, culprits):
    assert set(examine(model, forms, 0).failed) - {"monotone"} == culprits


def test_the_command_exits_with_1_on_a_failure_and_2_on_a_mistake(cli):
    status, printed, _ = cli("check", "bpf", "--plant", "eq10", "--json")
    result = json.loads(printed)
    assert (status, result["passed"], result["failed"][0], result["planted"]) == (1, False, "item_taste", "eq10")
    for arguments in (["bpf", "--plant", "eq46"], ["hpf", "--plant", "eq10"], ["nothing"], [], ["bpf", "--link", "x"]):
        status, printed, complaint = cli("check", *arguments)
        assert (status, printed, complaint.count("\n")) == (2, "", 1)


def test_the_command_lists_the_errata(cli):
    status, printed, _ = cli("check", "--list-errata")
    assert (status, [line.split()[:2] for line in printed.splitlines()]) == (0, [[e.model, e.name] for e in ERRATA])
    assert len(json.loads(cli("check", "bpf", "--list-errata", "--json")[1])["errata"]) == 4
