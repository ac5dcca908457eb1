"""Markov chains that run one after another, and the draws that are kept of them."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, TypeVar

import numpy as np

from zipfact.inference.drivers.base import Driver
from zipfact.inference.drivers.records import Position, RunResult, UnsuitedRecordError
from zipfact.inference.drivers.stopping import ChainsAgree
from zipfact.inference.methods import MCMC
from zipfact.inference.posterior.kinds import Draws
from zipfact.models.core.namespace import Array

M = TypeVar("M", bound=MCMC)
LOG_JOINT = "lp"


class Link(NamedTuple):
    """A chain after one sweep."""

    draw: Callable[[], Mapping[str, Array]]  # the sites, the log joint and any other statistics
    position: Callable[[], Position] | None = None  # its sites and streams, if it can be resumed from here


class ChainDriver(Driver[M, Link]):
    """A subclass gives one chain at a time."""

    @abstractmethod
    def storage(self, draws: int) -> dict[str, Array]:
        """Room for each site and statistic, of shape (n_chains, n_kept, ...). It may keep fewer than these draws."""

    @abstractmethod
    def chain(self, rng: np.random.Generator, position: Position) -> Iterator[Link]: ...

    def begin(self, position: Position) -> None:
        warmup, draws = self.method.lengths(self.context.sweeps)
        self._length, self._stored = warmup + draws, self.storage(draws)
        spaced = np.linspace(self._length - 1, warmup, self._stored[LOG_JOINT].shape[1])[::-1]
        self._places = {int(at) + 1: place for place, at in enumerate(spaced)}
        self._ended, self._position = self.chains.posterior.chains if self.chains else 0, position
        if self._ended >= self.method.chains or position.sweep > self._length:
            raise UnsuitedRecordError
        if self.chains:
            drawn = self.chains.posterior
            assert isinstance(drawn, Draws)
            for name, values in self._stored.items():
                values[: self._ended] = {**drawn.sites, **drawn.statistics}[name]
        self._filled = sum(sweep <= position.sweep for sweep in self._places)
        for name, values in self._running().items() if position.sweep else ():
            values[:] = position.array(name, values.shape)
        self.sweeps, self.stopping = self.method.chains * self._length, ChainsAgree(self.context)
        # A position at the very end has no sweep left, but the runner still needs a state to finish with.
        self.done = min(self._ended * self._length + position.sweep, self.sweeps - 1)

    def states(self) -> Iterator[Link]:
        for rng in np.random.default_rng(self.context.seed).spawn(self.method.chains)[self._ended :]:
            position, self._position = self._position, Position()
            links = self.chain(rng, position)
            for sweep in range(position.sweep + 1, self._length + 1):
                link = next(links)
                if sweep in self._places:
                    for name, value in link.draw().items():
                        self._stored[name][self._ended, self._filled] = value
                    self._filled += 1
                yield link
            self._ended, self._filled = self._ended + 1, 0
            self.chains = self.kept(slice(self._ended), slice(None))
        yield Link(dict)

    def _running(self) -> dict[str, Array]:
        return {name: values[self._ended, : self._filled] for name, values in self._stored.items()}

    def kept(self, chains: slice, draws: slice) -> RunResult:
        stored = {name: values[chains, draws] for name, values in self._stored.items()}
        return chains_result({site: stored.pop(site) for site in self.context.model.sites if site in stored}, stored)

    def result(self, state: Link, objective: list[float]) -> RunResult:
        """The chains that have all their draws; failing those, the first one's draws, or else its present state."""
        if whole := self._ended + (self._filled == len(self._places)):
            return self.chains if self.chains and whole == self._ended else self.kept(slice(whole), slice(None))
        if not self._filled:
            for name, value in state.draw().items():
                self._stored[name][0, 0] = value
        return self.kept(slice(1), slice(max(self._filled, 1)))

    def position(self, sweep: int, state: Link) -> Position | None:
        within = sweep - self._ended * self._length
        return state.position()._replace(sweep=within, arrays=self._running()) if state.position else None


def chains_result(sites: Mapping[str, Array], statistics: Mapping[str, Array]) -> RunResult:
    """From arrays of shape (n_chains, n_draws, ...)."""
    return RunResult(Draws(sites, statistics), statistics[LOG_JOINT].mean(axis=0), "log_joint")
