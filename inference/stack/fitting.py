"""Fitting a stack: hold pairs out, fit the members and choose their settings, weigh them, and fit them to all pairs."""

import math
import sys
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import fields, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
from scipy import sparse

from zipfact.counts.ids import spelled
from zipfact.counts.table import Counts, as_binary
from zipfact.counts.withheld import seen_pairs
from zipfact.errors import ConvergenceWarning, FitWarning, InputError
from zipfact.inference.kernels.threads import thread_count, thread_pool
from zipfact.inference.limits import machine_memory, require_memory
from zipfact.inference.loops import narrow
from zipfact.inference.posterior.kinds import Fitted
from zipfact.inference.stack import least_squares, links
from zipfact.inference.stack.blend import Blend, Mix
from zipfact.inference.stack.chains import Chain
from zipfact.inference.stack.descriptions import DESCRIPTIONS, has_description
from zipfact.inference.stack.factors import Factors, Means
from zipfact.inference.stack.least_squares import Alternation
from zipfact.inference.stack.validation import Trial, Validation
from zipfact.models.bpf import BPF
from zipfact.models.regional.model import Regional
from zipfact.models.regional.places import has, has_place, with_regions
from zipfact.models.regional.regions import item_regions, user_homes
from zipfact.models.stack import MEMBERS, Stack

MAX_ITEMS = 2**24 - 1
_VALIDATION_USERS, _SHARE_FOR_WEIGHTS = (200, 3_000), 0.15  # fewer than the most only under a budget
_SWEEPS = 60  # of a chain on the training part. On all pairs it makes two thirds as many more
_CHAINS, _PAIRS_IN_ALL_CHAINS = (2, 12), 8_000_000
_MAX_FACTORS, _MAX_TABLE_VALUES = 256, 100_000_000
_PAIRS_TO_SEARCH_FACTORS = 3_000_000
_WEAK = 0.55  # one chain that ranks less than this well beside the best other member is left at one
_PENALTY_STEP, _STRENGTH_STEP = 3.0, 0.75
_WALK_STEPS, _SECONDS_TO_WALK = 4, 30.0
_SECONDS_TO_WIDEN, _WORTH_WIDENING = 90.0, 1.03
_REGIONAL_TOLERANCE = 3e-5
# On one core, roughly. They only serve to keep to a budget.
_SECONDS_A_REGIONAL_VALUE, _SECONDS_A_SCORE, _SECONDS_A_LIST = 1.5e-5, 2e-7, 1.5e-3

T = TypeVar("T")


def fit_stack(
    model: Stack,
    counts: Counts,
    fit_member: Callable[..., Fitted],
    *,
    sweeps: int | None,
    seed: int,
    threads: int | None,
    shown: bool,
) -> Fitted:
    """`fit_member` is `zipfact.fit`."""
    if counts.shape[1] > MAX_ITEMS:
        raise InputError(f"A stack takes up to {MAX_ITEMS:,} items. Choose one model, such as hpf (--model).")
    counts = replace(counts, matrix=counts.matrix.tocsr())
    if not counts.nonzeros:
        raise InputError("The table has no pair with a count above 0, so there is nothing to learn from.")
    with thread_pool(threads) as pool:
        job = _Job(model, counts, fit_member, sweeps, seed, pool, thread_count(threads), shown)
        try:
            job.try_members()
            with job.stage("weights"):
                mixes, figures = job.validation.mixed(job.trial, [name for name in MEMBERS if name in job.tried])
            return job.refitted(mixes, figures)
        finally:
            job.is_stopped = True  # so that Ctrl-C does not wait for the other threads' chains


class _Job:
    """Without a budget nothing depends on the clock or on the number of threads."""

    def __init__(
        self,
        model: Stack,
        counts: Counts,
        fit_member: Callable[..., Fitted],
        sweeps: int | None,
        seed: int,
        pool: Executor | None,
        threads: int,
        is_shown: bool,
    ) -> None:
        self.began, self.model, self.fit_member, self.seed = time.perf_counter(), model, fit_member, seed
        self.sweeps, self.pool, self.threads, self.is_shown, self.is_stopped = sweeps, pool, threads, is_shown, False
        self.seeds, self.seconds = np.random.SeedSequence(seed), defaultdict[str, float](float)
        self.tried, self.chosen, self.notes = {"popularity"}, dict[str, Any](), list[str]()
        # Time that is promised to the steps to come. Weighing the members is the first of those.
        each = (_SECONDS_A_SCORE * counts.shape[1] / threads + _SECONDS_A_LIST) * (1 + has_place(counts))
        lists = int(np.clip(_SHARE_FOR_WEIGHTS * (model.budget or math.inf) / each, *_VALIDATION_USERS))
        self.owed = each * min(counts.shape[0], lists)

        counts, self.regional = with_regions(counts), None
        if has_place(counts) and "regional" in model.members:
            regional = Regional().for_counts(as_binary(counts))
            if model.factors and model.factors < regional.factors:
                regional = Regional(factors=model.factors).for_counts(as_binary(counts))
            placed = regional.completed(counts)
            size = counts.nonzeros + sum(map(math.prod, regional.site_shapes(placed).values())) / 10
            if self._affords("regional", _SECONDS_A_REGIONAL_VALUE * size * 2, share=0.7):
                counts, self.regional = placed, regional
        self.counts, self.validation = (
            counts,
            Validation.drawn(counts, lists, np.random.default_rng(self._seed()), pool),
        )
        self.stored = narrow(seen_pairs(self.validation.train))
        self.trial = Trial(Blend(popularity=_popularity(self.validation.train)), BPF(), {})
        self.regional_fit: Fitted | None = None
        self.chains: list[Chain] = []
        self.alternation: Alternation | None = None

    def try_members(self) -> None:
        counts, wanted = self.counts, self.model.members
        if self.regional:
            with self.stage("regional"), warnings.catch_warnings(action="ignore", category=FitWarning):
                self.regional_fit = fit = self._fit_regional(self.validation.train)
            sites = {**next(fit.posterior.for_means()), **fit.model.inputs(fit.counts)}
            self.trial = Trial(replace(self.trial.blend, affinity=fit.affinity), fit.model, sites)  # type: ignore[arg-type]
            self.tried.add("regional")
            self.owed += self.seconds["regional"] / 2
        best = 0.0
        if "least-squares" in wanted and self._affords(
            "least-squares", self._seconds_to_alternate() / self.threads, share=0.8
        ):
            with self.stage("least-squares"):
                best = self._try_least_squares()
            self.tried.add("least-squares")
        if "item-item" in wanted and self._affords_links():
            with self.stage("item-item"):
                best = max(best, self._try_links())
            has_values = counts.nonzeros and np.ptp(counts.matrix.data) > 0
            self.tried |= {"item-item", *["values"] * bool(has_values and "values" in wanted)}
        # Without places the first chain is the readable member, so there must be one.
        if "factors" in wanted or not self.regional:
            with self.stage("factors"):
                self._try_chains(best)
            self.tried |= {"factors"} & set(wanted)
        self.tried |= {
            name for name in DESCRIPTIONS if name in wanted and has_description(name, counts.item_attributes)
        }
        if "friends" in wanted and "friends" in counts.user_attributes:
            people, tables = tuple(map(spelled, counts.users)), {**self.trial.blend.tables, "friends": self.stored}
            self.trial = self.trial._replace(blend=replace(self.trial.blend, people=people, tables=tables))
            self.tried.add("friends")

    def refitted(self, mixes: tuple[Mix, ...], figures: list[dict[str, Any]]) -> Fitted:
        """The members that earned a weight, on all pairs."""
        counts, stored, tables = self.counts, narrow(seen_pairs(self.counts)), {}
        blend = Blend(mixes=mixes, popularity=_popularity(counts))
        members = blend.members
        self.trial = self.trial._replace(blend=blend)  # which frees the training part's tables
        if self.regional_fit:
            with self.stage("regional"), warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                fit = self._fit_regional(counts, init=self.regional_fit)
            lead, posterior = fit.model, fit.posterior
            blend = replace(blend, affinity=fit.affinity)  # type: ignore[arg-type]
        if self.alternation:  # even without a weight, since it gives the vectors
            with self.stage("least-squares"):
                blend = replace(blend, least_squares=self.alternation.run(stored, least_squares.MORE_SWEEPS, self.pool))
        if {"item-item", "values"} & set(members):
            with self.stage("item-item"):
                growth = links.usual_penalty(stored) / links.usual_penalty(self.stored)
                tables["item-item"] = links.item_links(stored, self.chosen["penalty"] * growth, self.pool)
        if "friends" in members:
            tables["friends"], blend = stored, replace(blend, people=tuple(map(spelled, counts.users)))
        if "factors" in members or not self.regional_fit:
            with self.stage("factors"):
                means = self._go_on(self.chains if "factors" in members else self.chains[:1], stored)
            if "factors" in members:
                factors, of_users = Factors.of(means)
                blend = replace(blend, factors=factors, of_users=of_users)
            if not self.regional_fit:
                lead, posterior = means[0].as_bpf()
        if blend.least_squares:
            self.chosen["rank"] = blend.least_squares.items.shape[1]
        chosen = {**self.chosen, "values": "values" in members}
        report: dict[str, Any] = {"validation": dict(zip(("home", "trips"), figures, strict=False)), "chosen": chosen}
        report |= {"seconds": dict(self.seconds), "notes": self.notes}
        settings = {"name": lead.name, **{setting.name: getattr(lead, setting.name) for setting in fields(lead)}}
        return Fitted(
            model=replace(self.model, factors=self.chosen.get("factors", self.model.factors), lead_settings=settings),
            counts=counts,
            method=self.model.name,
            posterior=posterior,
            objective=np.array([figures[0]["ndcg"]]),
            objective_name="validation_ndcg",
            converged=True,
            seconds=time.perf_counter() - self.began,
            seed=self.seed,
            affinity=replace(blend, tables=tables, report=report),
        )

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        began = time.perf_counter()
        if self.is_shown:
            print(f"{began - self.began:5.0f} s  {name}{', on all pairs' * (name in self.seconds)}", file=sys.stderr)
        yield
        self.seconds[name] += time.perf_counter() - began

    def _fit_regional(self, counts: Counts, init: Fitted | None = None) -> Fitted:
        options = {"sweeps": self.sweeps, "tol": _REGIONAL_TOLERANCE, "threads": self.threads, "seed": self.seed}
        return self.fit_member(self.regional, as_binary(counts), init=init, progress=False, **options)

    def _affords_links(self) -> bool:
        if 8 * min(*self.stored.shape, links.MAX_DENSE) ** 2 > machine_memory():
            self.notes.append("item-item was left out: there is too little memory for its inverse.")
            return False
        return self._affords("item-item", 2 * links.seconds_for_links(self.stored), share=0.8)

    def _try_links(self) -> float:
        def tried(penalty: float) -> tuple[Blend, float]:
            return replace(
                self.trial.blend, tables={"item-item": links.item_links(self.stored, penalty, self.pool)}
            ), penalty

        start, seconds = links.usual_penalty(self.stored), links.seconds_for_links(self.stored)
        ndcg, self.chosen["penalty"] = self._walk("item-item", tried, start, _PENALTY_STEP, seconds)
        return ndcg

    def _seconds_to_alternate(self) -> float:
        factors = least_squares.affordable_factors(self.stored, least_squares.USUAL_FACTORS)
        return least_squares.SWEEPS * least_squares.seconds_for_sweep(self.stored, factors)

    def _try_least_squares(self) -> float:
        """Choose the penalty. If that leaves room for more factors, and they rank clearly better, take those."""
        seed, stored = self._seed(), self.stored

        def run(alternation: Alternation, sweeps: int) -> tuple[Blend, Alternation]:
            member = alternation.run(stored, sweeps, self.pool, self._clock(time.perf_counter() + 0.6 * self._left()))
            return replace(self.trial.blend, least_squares=member), alternation

        def tried(strength: float) -> tuple[Blend, Alternation]:
            return run(Alternation(stored, strength, np.random.default_rng(seed)), least_squares.SWEEPS)

        start, seconds = least_squares.USUAL_STRENGTH, self._seconds_to_alternate()
        ndcg, best = self._walk("least-squares", tried, start, _STRENGTH_STEP, seconds)
        factors, sweeps = (
            least_squares.affordable_factors(stored, least_squares.MAX_FACTORS),
            least_squares.SWEEPS_WHEN_WIDENED,
        )
        seconds = sweeps * least_squares.seconds_for_sweep(stored, factors)
        if best.is_full and factors > best.items.shape[1] and seconds < min(_SECONDS_TO_WIDEN, self._left() / 4):
            blend, wider = run(best.widened(factors, np.random.default_rng(seed.spawn(1)[0])), sweeps)
            trial = self.trial._replace(blend=blend)
            if (found := self.validation.ndcg_of(trial, "least-squares")) > _WORTH_WIDENING * ndcg:
                ndcg, best, self.trial, self.owed = found, wider, trial, self.owed + seconds / 2
        self.alternation, self.chosen["strength"] = best, round(best.strength, 4)
        return ndcg

    def _walk(
        self, name: str, tried: Callable[[float], tuple[Blend, T]], setting: float, step: float, seconds: float
    ) -> tuple[float, T]:
        """Step a member's setting for as long as its lists improve, and keep the best fit, which takes about `seconds`.

        `tried` gives the blend with that member, and something of it to return with the NDCG.
        """

        def scored(setting: float) -> tuple[float, Trial, T]:
            blend, kept = tried(setting)
            trial = self.trial._replace(blend=blend)
            return self.validation.ndcg_of(trial, name), trial, kept

        began, best = time.perf_counter(), scored(setting)
        self.owed += (once := time.perf_counter() - began)
        for steps in range(1, int(min(_WALK_STEPS, _SECONDS_TO_WALK / seconds))):
            if self._left() < 4 * once:
                break
            if (found := scored(setting * step))[0] > best[0]:
                best, setting = found, setting * step
            elif steps == 1:
                step = 1 / step
            else:
                break
        self.trial = best[1]
        return best[0], best[2]

    def _try_chains(self, rival: float) -> None:
        """Double the factors until one chain ranks worse, and keep that number: an average bears more than a chain."""
        stored, sweeps = self.stored, self.sweeps or _SWEEPS
        deadline = time.perf_counter() + 0.55 * self._left()  # the rest is for their sweeps on all pairs

        def started(factors: int, seed: np.random.SeedSequence) -> tuple[Chain, Means]:
            chain = Chain(stored, factors, seed)
            return chain, chain.run(stored, sweeps // 2, sweeps - sweeps // 2, self._clock(deadline))

        def with_chains(runs: Iterable[tuple[Chain, Means]]) -> Trial:
            factors, of_users = Factors.of([means for _, means in runs])
            return self.trial._replace(blend=replace(self.trial.blend, factors=factors, of_users=of_users))

        sizes, best, once = self._sizes(), -1.0, 0.0
        require_memory(24 * sum(stored.shape) * sizes[-1], "The stack's factors", "Use fewer factors.")
        usual = int(np.clip(_PAIRS_IN_ALL_CHAINS // (stored.nnz + 1), *_CHAINS))
        # With nothing to choose, idle threads start the next chains, which are the same whenever they start.
        at_once = min(self.threads, self.model.chains or usual) if len(sizes) == 1 else 1
        for factors in sizes:
            began = time.perf_counter()
            runs = self._map(partial(started, factors), self.seeds.spawn(at_once))
            ndcg, once = self.validation.ndcg_of(with_chains(runs[:1]), "factors"), time.perf_counter() - began
            if ndcg <= best or time.perf_counter() + 4 * once > deadline:
                break
            best = ndcg
        is_weak = max(best, ndcg) < _WEAK * rival or "factors" not in self.model.members
        wanted = self.model.chains or (1 if is_weak else usual)
        if self.model.budget:
            rounds = max(int((deadline - time.perf_counter()) // once), 0)
            if (affordable := len(runs) + rounds * self.threads) < wanted or runs[0][0].sweeps < sweeps:
                wanted = min(affordable, wanted)
                self.notes.append(f"The budget cut factors short: chains {wanted}, sweeps {runs[0][0].sweeps}.")
        runs = runs[:wanted] + self._map(partial(started, factors), self.seeds.spawn(max(wanted - len(runs), 0)))
        self.chains, self.trial = [chain for chain, _ in runs], with_chains(runs)
        self.chosen |= {"factors": factors, "chains": wanted}

    def _sizes(self) -> list[int]:
        """The numbers of factors to try, in order."""
        if self.model.factors:
            return [self.model.factors]
        pairs = self.stored.nnz
        most = max(min(_MAX_FACTORS, _MAX_TABLE_VALUES // sum(self.stored.shape), min(self.stored.shape) // 2), 2)
        sizes = [2 << power for power in range(8) if 2 << power <= most]
        sizes = [size for size in sizes if size >= min(math.sqrt(pairs) / 16, 64, sizes[-1])]
        return sizes if pairs <= _PAIRS_TO_SEARCH_FACTORS else sizes[:2][-1:]

    def _go_on(self, chains: list[Chain], stored: sparse.csr_array) -> list[Means]:
        sweeps, self.owed = max((self.sweeps or _SWEEPS) * 2 // 3, 1), 0.0
        seconds = 0.9 * self._left() / math.ceil(len(chains) / self.threads)

        def finished(chain: Chain) -> Means:
            chain.extend(self.validation.is_kept)
            return chain.run(stored, sweeps // 4, sweeps - sweeps // 4, self._clock(time.perf_counter() + seconds))

        return self._map(finished, chains)

    def _map(self, work: Callable[[Any], T], values: Iterable[Any]) -> list[T]:
        return list((self.pool.map if self.pool else map)(work, values))

    def _clock(self, deadline: float) -> Callable[[], bool]:
        return lambda: self.is_stopped or time.perf_counter() > deadline

    def _seed(self) -> np.random.SeedSequence:
        return self.seeds.spawn(1)[0]

    def _left(self) -> float:
        """The seconds of the budget that are neither spent nor promised."""
        return (self.model.budget or math.inf) - (time.perf_counter() - self.began) - self.owed

    def _affords(self, name: str, seconds: float, share: float) -> bool:
        if seconds <= share * self._left():
            return True
        self.notes.append(
            f"{name} was left out: it needs about {math.ceil(seconds):,} s, which the budget does not leave."
        )
        return False


def _popularity(counts: Counts) -> Any:
    pairs, n_items = counts.matrix.tocoo(), counts.shape[1]
    is_visit = user_homes(counts)[pairs.row] != item_regions(counts)[0][pairs.col] if has(counts, "region") else None
    return np.array([np.bincount(pairs.col, weights, n_items) for weights in (None, is_visit)], np.float32)
