"""Markov chains that run one after another, where only those that have ended can be resumed."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

import numpy as np

from zipfact.inference.drivers.base import Driver
from zipfact.inference.drivers.records import Position, RunResult, UnsuitedRecordError
from zipfact.inference.drivers.stopping import ChainsAgree
from zipfact.inference.methods import MCMC
from zipfact.inference.posterior.kinds import Draws
from zipfact.inference.posterior.mixing import LOG_JOINT
from zipfact.models.core.namespace import Array

M = TypeVar("M", bound=MCMC)
Link = Callable[[], Mapping[str, Array]]  # a chain after one sweep: its sites, the log joint and any other statistics


class ChainDriver(Driver[M, Link]):
    """A subclass gives one chain at a time."""

    @abstractmethod
    def storage(self, draws: int) -> dict[str, Array]:
        """Room for each site and statistic, of shape (n_chains, n_draws, ...)."""

    @abstractmethod
    def chain(self, rng: np.random.Generator) -> Iterator[Link]: ...

    def begin(self, position: Position) -> None:
        self._warmup, self._draws = self.method.lengths(self.context.sweeps)
        self._stored, self._filled = self.storage(self._draws), 0
        self._ended = self.chains.posterior.chains if self.chains else 0
        if self._ended >= self.method.chains:
            raise UnsuitedRecordError
        if self.chains:
            drawn = self.chains.posterior
            assert isinstance(drawn, Draws)
            for name, values in self._stored.items():
                values[: self._ended] = {**drawn.sites, **drawn.statistics}[name]
        self.sweeps, self.stopping = self.method.chains * (self._warmup + self._draws), ChainsAgree(self.context)
        self.done = self._ended * (self._warmup + self._draws)

    def states(self) -> Iterator[Link]:
        for rng in np.random.default_rng(self.context.seed).spawn(self.method.chains)[self._ended :]:
            for number, link in zip(range(-self._warmup, self._draws), self.chain(rng), strict=False):
                if number >= 0:
                    self._store(link)
                    self._filled += 1
                yield link
            self._ended, self._filled = self._ended + 1, 0
            self.chains = self.kept(slice(self._ended), slice(None))

    def _store(self, link: Link) -> None:
        for name, value in link().items():
            self._stored[name][self._ended, self._filled] = value

    def kept(self, chains: slice, draws: slice) -> RunResult:
        stored = {name: values[chains, draws] for name, values in self._stored.items()}
        return chains_result({site: stored.pop(site) for site in self.context.model.sites if site in stored}, stored)

    def result(self, state: Link, objective: list[float]) -> RunResult:
        """The chains that have all their draws; failing those, the first one's draws, or else its present state."""
        if whole := self._ended + (self._filled == self._draws):
            return self.chains if self.chains and whole == self._ended else self.kept(slice(whole), slice(None))
        if not self._filled:
            self._store(state)
        return self.kept(slice(1), slice(max(self._filled, 1)))

    def position(self, sweep: int, state: Link) -> None:
        return None


def chains_result(sites: Mapping[str, Array], statistics: Mapping[str, Array]) -> RunResult:
    """From arrays of shape (n_chains, n_draws, ...)."""
    return RunResult(Draws(sites, statistics), statistics[LOG_JOINT].mean(axis=0), "log_joint")
