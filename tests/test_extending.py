"""The test of the design: a new model or a new method is its own code and a line in the registry."""

import json
import sys
from dataclasses import dataclass
from functools import partial
from importlib import import_module

import numpy as np
import pandas as pd
import pytest

import zipfact as zf
from zipfact.inference import drivers, updates
from zipfact.inference import registry as zoo
from zipfact.inference.drivers.ascent import factorised
from zipfact.inference.drivers.base import Driver
from zipfact.inference.drivers.records import Position, RunResult
from zipfact.inference.drivers.stopping import Plateau
from zipfact.inference.kernels.reference import Kernels
from zipfact.inference.methods import Method

from support import ROOT, assert_never_falls

MODEL = """
from dataclasses import dataclass

from zipfact.models.core.base import FactorModel
from zipfact.models.core.likelihoods import poisson_factorization


@dataclass(frozen=True, kw_only=True)
class Exponential(FactorModel):
    name = "exponential"
    prior_rate: float = 1.0

    def declare(self, ppl, data):
        users = ppl.gamma("user_taste", 1.0, self.prior_rate, (data.shape[0], self.factors))
        items = ppl.gamma("item_taste", 1.0, self.prior_rate, (data.shape[1], self.factors))
        poisson_factorization(ppl, data, users, items)
"""
UPDATES = """
from zipfact.inference.posterior.families import Gamma
from zipfact.inference.protocol import State, TwoSided


class ExponentialUpdates(TwoSided):
    def start(self, counts, rng):
        users, items = ({"taste": Gamma(1 + rng.random((n, self.model.factors)), 1.0)} for n in counts.shape)
        return State(users, items, {})

    def totals(self, side, own):
        return {"taste": self.kernels.column_totals(own["taste"].mean)}

    def gather(self, side, pairs, own, other, totals, shared):
        allocated = self.kernels.allocate(pairs, own["taste"].geometric_mean, other["taste"].geometric_mean)
        return {"allocated": allocated, "reach": self.kernels.sum_known(pairs, other["taste"].mean, totals["taste"])}

    def update(self, side, statistics, own, shared, step):
        return {"taste": step("taste", Gamma(1 + statistics["allocated"], self.model.prior_rate + statistics["reach"]))}

    def log_likelihood(self, pairs, users, items, shared):
        stored = self.kernels.count_terms(pairs, users["taste"].geometric_mean, items["taste"].geometric_mean)
        return stored - self.kernels.total_rate(pairs, users["taste"].mean, items["taste"].mean)

    def divergence(self, side, own):
        return own["taste"].divergence_from_gamma(self.kernels, 1.0, self.model.prior_rate)
"""
FLAGS = (ROOT / "examples" / "visits.csv", "--model", "exponential", "--factors", 2, "--set", "prior_rate=2", "--json")


@pytest.fixture(autouse=True)
def in_the_zoo(tmp_path, monkeypatch):
    modules = []
    for package, code in ((zf.models, MODEL), (updates, UPDATES)):
        folder = tmp_path / package.__name__
        folder.mkdir()
        (folder / "exponential.py").write_text(code)
        monkeypatch.setattr(package, "__path__", [*package.__path__, str(folder)])
        modules.append(import_module(f"{package.__name__}.exponential"))
    model, closed_form = modules[0].Exponential, modules[1].ExponentialUpdates
    monkeypatch.setitem(zoo.ZOO, model, dict.fromkeys(("cavi", "svi", "gibbs"), closed_form))  # the line
    yield
    for module in modules:
        del sys.modules[module.__name__]


def test_it_is_fitted_saved_and_served_from_the_command_line(cli, tmp_path):
    assert_never_falls(json.loads(cli("fit", *FLAGS, "-o", tmp_path / "m")[1])["objective"], 1e-6)
    assert zf.load(tmp_path / "m").model.prior_rate == 2
    assert cli("recommend", tmp_path / "m", "--user", "user-0", "-n", 3)[1].count("user-0,") == 3
    newcomer = pd.DataFrame({"user": ["ana"], "item": ["venue-0"]})
    assert len(zf.recommend(zf.fold_in(zf.load(tmp_path / "m"), newcomer), "ana", n=3)) == 3


@pytest.mark.parametrize("method", ["svi", "gibbs", "pyro-svi"])
def test_it_has_the_other_methods(cli, method):
    assert json.loads(cli("fit", *FLAGS, "--method", method, "--sweeps", 20)[1])["method"] == method


@pytest.mark.slow
def test_it_is_checked(cli):
    assert json.loads(cli("check", "exponential", "--json")[1])["passed"]


@dataclass(frozen=True, kw_only=True)
class Damped(Method):
    name, updates = "damped", "cavi"


class DampedDriver(Driver):
    """Coordinate ascent by half steps. It says nothing of stopping, progress, checkpoints or Ctrl-C."""

    def begin(self, position):
        context = self.context
        self.updates = context.updates(context.model, Kernels())
        self.shards = self.updates.shards(context.counts)
        self.sweeps, self.stopping = context.sweeps or 1000, Plateau(context, 1e-5, position)
        self.state = self.first_state(self.updates, np.random.default_rng(context.seed), position)

    def states(self):
        while True:
            old = self.state.sites()
            self.state = self.updates.sweep(self.shards, self.state, partial(halfway, old))
            yield self.state

    def objective(self, state):
        return float(self.updates.objective(self.shards, state))

    def result(self, state, objective):
        return RunResult(factorised(state, self.context.model), np.array(objective), "elbo")

    def position(self, sweep, state):
        return Position(sweep, sites=state.sites())


def halfway(old, site, target):
    return old[site].blend(target, 0.5)


def test_a_new_method_is_its_driver_and_a_line(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(drivers, "DampedDriver", DampedDriver, raising=False)
    monkeypatch.setitem(zoo.DRIVERS, Damped, "drivers:DampedDriver")  # the line
    found = json.loads(cli("fit", *FLAGS, "--method", "damped", "-o", tmp_path / "m", "--checkpoint-every", 0)[1])
    assert (found["method"], found["converged"]) == ("damped", True)
    assert_never_falls(found["objective"], 1e-9)
