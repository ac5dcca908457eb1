"""The members' weights, and the link from their weighted sum to the chance of a pair. Both come from held-out pairs."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from zipfact.models.core.cells import Floats

# The priors' precisions. Scores are scaled so that the top of a list has about 1.
_WEIGHT_PRECISION, _POWER_PRECISION, _LINK_PRECISION = 4.0, 20.0, 2.0
_SOFTNESS, _FLOOR = 0.1, 0.02
_STEPS = 40
MIN_LISTS = 30  # fewer cannot tell whether a member helps
_MIN_GAIN = 1.5  # in standard errors. It is measured on the lists that were fitted, where noise alone gains about 0.5
_MIN_SHARE = 0.02
_MIN_POPULARITY = 1e-3  # its least weight, so that a user of whom nothing is known still gets a sensible list


class Weight(NamedTuple):
    """A member's scores are multiplied by size × (the item's popularity)^of_item × (the user's pairs + 1)^of_user."""

    size: float
    of_item: float = 0.0
    of_user: float = 0.0


class Link(NamedTuple):
    """The odds of a pair are scale × softened(sum)^power × (the user's pairs + 1)^of_user."""

    scale: float = 1.0
    power: float = 1.5
    of_user: float = 0.0
    softness: float = 0.1


def softened(sums: Floats, softness: float) -> Floats:
    """Positive and rising: near the sum where that is large, and near 0 where it is negative."""
    outer = (np.abs(sums) + np.sqrt(sums * sums + softness**2)) / 2
    soft: Floats = np.where(sums > 0, outer, softness**2 / 4 / outer)  # the same function, without cancellation
    return soft


class Candidates(NamedTuple):
    """The likeliest items for each of some lists, the likeliest first. Arrays have shape (n_lists, n_candidates)."""

    scores: Mapping[str, Floats]  # by member
    is_offered: NDArray[np.bool_]  # False pads a short list
    is_held: NDArray[np.bool_]
    log_popularity: Floats
    log_pairs: Floats  # of each list's user, shape (n_lists, 1)
    importance: Floats  # what a hit adds to the list's NDCG, shape (n_lists, 1)


def learnt_weights(
    found: Candidates, priors: Mapping[str, Weight], optional: Sequence[str]
) -> tuple[dict[str, Weight], dict[str, float]]:
    """The weights of the members that earn one, and each one's share of the scores at the top of a list.

    They maximise the chance of the held-out items among the candidates. An `optional` member must clearly raise it.
    """
    problem = _Problem(found, priors)
    kept = [name for name in priors if problem.is_usable[name]]
    best = problem.solved(kept, problem.prior)
    if problem.n_lists >= MIN_LISTS:
        for name in sorted(set(kept) - {"popularity"}, key=problem.shares(best).__getitem__):
            is_slight = problem.shares(best)[name] < _MIN_SHARE
            if is_slight or name in optional:
                without = problem.solved(others := [other for other in kept if other != name], best)
                gains = problem.losses(without)[0] - problem.losses(best)[0]
                if gains.mean() <= _MIN_GAIN * gains.std() / np.sqrt(len(gains)):
                    kept, best = others, without
    weights, shares = problem.weights(best), problem.shares(best)
    return {name: weights[name] for name in kept if weights[name].size > 0}, {name: shares[name] for name in kept}


class _Problem:
    """The parameters are each member's size, then its two powers less their priors, and last the sum's power."""

    def __init__(self, found: Candidates, priors: Mapping[str, Weight]) -> None:
        self.names, self.priors, top = list(priors), priors, found.is_offered[:, :20]
        self.centres = [_mean(logs[:, :20], top) for logs in (found.log_popularity, found.log_pairs)]
        items, users = found.log_popularity - self.centres[0], found.log_pairs - self.centres[1]
        scores = np.array([found.scores[name] * np.exp(priors[name].of_item * items) for name in priors], np.float32)
        self.scales: Floats = np.array([_mean(np.abs(own[:, :20]), top) for own in scores])
        self.is_usable = {name: bool(scale) or not top.any() for name, scale in zip(priors, self.scales, strict=True)}
        self.scales[self.scales == 0] = 1
        self.top = np.abs(scores[..., :20] / self.scales[:, None, None]) * top, items[:, :20], users

        lists = found.is_held.any(axis=1)
        self.n_lists = int(lists.sum())
        self.scores: Any = scores[:, lists] / self.scales[:, None, None].astype(np.float32)
        self.items, self.users, self.is_offered = items[lists], users[lists], found.is_offered[lists]
        self.hits = (found.is_held * found.importance)[lists].astype(np.float32)
        sizes, zeros = np.array([prior.size for prior in priors.values()]), np.zeros(2 * len(priors))
        self.prior = np.r_[sizes / sizes.sum(), zeros, 1.5]
        self.precision = np.r_[np.full(len(priors), _WEIGHT_PRECISION), zeros + _POWER_PRECISION, _LINK_PRECISION]

    def solved(self, members: Sequence[str], start: Floats) -> Floats:
        from scipy.optimize import minimize  # slow to load, and lists do not need it

        def objective(point: Floats) -> tuple[float, Floats]:
            (losses, gradient), pull = self.losses(point), self.precision * (point - self.prior)
            return float(losses.sum() + pull @ (point - self.prior) / 2), gradient + pull

        sizes = [(_MIN_POPULARITY * (name == "popularity"), None if name in members else 0) for name in self.names]
        bounds = [*sizes, *[(-1, 1)] * 2 * len(sizes), (0.5, 5)]
        best: Floats = minimize(objective, start, jac=True, bounds=bounds, options={"maxiter": _STEPS}).x
        return best

    def losses(self, point: Floats) -> tuple[Floats, Floats]:
        """Each list's, and the gradient of their sum."""
        if not self.n_lists:
            return np.zeros(0), np.zeros_like(point)
        sizes, power = point[: len(self.names)].astype(np.float32), float(point[-1])
        parts = self._tilted(point, self.scores, self.items, self.users)
        sums = np.tensordot(sizes, parts, 1)
        soft = softened(sums, _SOFTNESS)
        logs = np.log(soft + _FLOOR)
        rates = np.exp(power * logs) * self.is_offered
        totals = rates.sum(axis=1, keepdims=True)
        residuals = self.hits.sum(axis=1, keepdims=True) * rates / totals - self.hits
        parts *= residuals * power / (soft + _FLOOR) * soft / np.sqrt(sums * sums + _SOFTNESS**2)
        by_list = parts.sum(axis=2)
        by_power = sizes * np.tensordot(parts, self.items, 2), sizes * (by_list @ self.users[:, 0])
        gradient = np.concatenate([by_list.sum(axis=1), *by_power, [np.vdot(residuals, logs)]], dtype=float)
        return (self.hits * (np.log(totals) - power * logs)).sum(axis=1, dtype=float), gradient

    def shares(self, point: Floats) -> dict[str, float]:
        parts = point[: len(self.names)] * (self._tilted(point, *self.top).sum(axis=(1, 2)) + 1e-12)
        return dict(zip(self.names, (parts / parts.sum()).tolist(), strict=True))

    def weights(self, point: Floats) -> dict[str, Weight]:
        """For the members' own scores, neither scaled nor centred."""
        sizes, of_item, of_user = point[:-1].reshape(3, -1)
        of_item = of_item + [prior.of_item for prior in self.priors.values()]
        sizes = sizes / self.scales * np.exp(-of_item * self.centres[0] - of_user * self.centres[1])
        return dict(zip(self.names, map(Weight, sizes.tolist(), of_item.tolist(), of_user.tolist()), strict=True))

    def _tilted(self, point: Floats, scores: Floats, items: Floats, users: Floats) -> Floats:
        _, of_item, of_user = point[:-1].astype(np.float32).reshape(3, -1, 1, 1)
        tilted: Floats = scores * np.exp(of_item * items + of_user * users)
        return tilted


def _mean(values: Floats, where: NDArray[np.bool_]) -> float:
    return float((values * where).sum() / max(where.sum(), 1))


class Sample(NamedTuple):
    """Every held-out pair and some of the absent ones. Each field has shape (n_cells,)."""

    sums: Floats
    is_held: NDArray[np.bool_]
    stands_for: Floats  # how many cells
    log_pairs: Floats
    offset: Floats  # of the log odds that the pair is held out


def learnt_link(sample: Sample, density: float) -> Link:
    """By logistic regression. With little to learn from, a typical cell gets the chance `density`."""
    from scipy.optimize import minimize

    weights = sample.stands_for.astype(float)

    def centred(values: Floats) -> tuple[Floats, float]:
        centre = float(weights @ values / max(weights.sum(), 1))
        return values - centre, centre

    users, user_centre = centred(sample.log_pairs)
    default = Link()
    prior = np.array([np.log(density), default.power, 0, np.log(default.softness)])
    precision = np.array([0.1, _LINK_PRECISION, _POWER_PRECISION, _LINK_PRECISION])

    def objective(point: Floats) -> float:
        logs = centred(np.log(softened(sample.sums.astype(float), np.exp(point[3]))))[0]
        log_odds = point[0] + point[1] * logs + point[2] * users + sample.offset
        loss = weights @ np.logaddexp(0, log_odds) - log_odds[sample.is_held].sum()
        return float(loss + precision @ (point - prior) ** 2 / 2) / max(int(sample.is_held.sum()), 1)

    bounds = [(-40, 10), (0.5, 4), (-2, 2), (-6, 1)]
    level, power, of_user, log_softness = minimize(objective, prior, bounds=bounds, options={"maxiter": _STEPS}).x
    softness = float(np.exp(log_softness))
    centre = centred(np.log(softened(sample.sums.astype(float), softness)))[1]
    return Link(float(np.exp(level - power * centre - of_user * user_centre)), float(power), float(of_user), softness)
