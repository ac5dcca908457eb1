"""A model's updates for some users, or for some items, with everything else frozen as a fit has it."""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

from zipfact.counts.ids import as_index
from zipfact.counts.table import Counts, Positions, subtable
from zipfact.errors import InputError
from zipfact.inference.drivers.steps import assigning, drawing
from zipfact.inference.fit import Fit
from zipfact.inference.kernels.compiled import CompiledKernels
from zipfact.inference.kernels.drawing import DrawingKernels
from zipfact.inference.limits import require_finite
from zipfact.inference.posterior.families import Factor, Point
from zipfact.inference.posterior.kinds import Draws, Factorised, Posterior
from zipfact.inference.posterior.moments import matched, moments
from zipfact.inference.posterior.quantities import restricted, sites_of
from zipfact.inference.protocol import Blocks, Side, State, Step, TwoSided, on_side
from zipfact.inference.registry import closed_forms
from zipfact.models.core.base import Model
from zipfact.models.core.cells import Floats

TOLERANCE = 1e-5  # the largest relative change of a mean in the last sweep
HUGE_VALUE = "Look for a huge value among the new counts."
# New rows follow each chain from its first draw, and the later draws share out a budget of sweeps.
_WARMUP = 100
_SWEEPS_FOR_ALL_DRAWS = 5_000
_SWEEPS_PER_DRAW = (3, 50)


def given_the_rest(
    fit: Fit, side: Side, counts: Counts, rows: Positions, seed: int, pool: Executor | None
) -> Posterior:
    """The sites of `side` for these rows of `counts`, in the form and the families of the fit's posterior.

    The other side of `counts` must be the fit's. Of the fit's own side only the average is read, as the start.
    """
    model, posterior, sites, rng = fit.model, fit.posterior, sites_of(fit.model, side), np.random.default_rng(seed)
    if isinstance(posterior, Draws) and "gibbs" in closed_forms(model) and not (counts.matrix.data % 1).any():
        kernels = DrawingKernels(rng, pool)
        updates, step = _closed_form(model, "gibbs")(model, kernels), drawing(kernels)
    else:
        updates = _ascent(model, "em" if fit.method == "em" else "cavi", pool)
        step = assigning(updates.kernels)
    walk = _OneSide(updates, side, counts, rows, step)
    if isinstance(posterior, Factorised):
        found = walk.swept({**posterior.factors, **walk.average(posterior.factors)}, updates.sweeps)
        return Factorised({site: _as_family(posterior.factors[site], found[site]) for site in sites})

    assert isinstance(posterior, Draws)
    sweeps = int(np.clip(_SWEEPS_FOR_ALL_DRAWS // (posterior.chains * posterior.length), *_SWEEPS_PER_DRAW))

    def swept(points: Blocks, last: Blocks | None) -> Blocks:
        return walk.swept({**points, **(last or walk.average(points))}, sweeps if last else _WARMUP)

    return along_draws(posterior, sites, swept, rng)


def along_draws(
    posterior: Draws, sites: list[str], swept: Callable[[Blocks, Blocks | None], Blocks], rng: np.random.Generator
) -> Draws:
    """New rows of these sites beside each draw. `swept` finds their blocks from the draw's and the chain's last."""
    drawn, found = dict[str, Floats](), None
    for at, points in zip(np.ndindex(posterior.chains, posterior.length), _states(posterior), strict=True):
        found = swept(dict(points), found if at[1] else None)
        for site in sites:
            values = found[site].draw(rng)
            if site not in drawn:
                drawn[site] = np.empty((posterior.chains, posterior.length, *values.shape), posterior.sites[site].dtype)
            drawn[site][at] = values
    return Draws(drawn)


def evidence_by_pair(fit: Fit, row: int) -> Iterator[Floats]:
    """What each of a user's stored pairs, and last the prior, adds to each of the user's latent factors.

    There is one array of shape (n_pairs + 1, K) for each value of `Posterior.for_means`. Each pair is given to a copy
    of the user, one more copy gets none, and the model's own update says what each copy's factors would rest on.
    """
    counts, own = fit.counts, fit.counts.matrix[[row]]
    copies = np.full(own.nnz + 1, row)
    table = subtable(counts, copies, np.arange(counts.shape[1]))
    ids, matrix = as_index(range(len(copies))), (own.data, own.indices, np.r_[: len(copies), own.nnz])
    people = table.user_attributes.set_axis(ids)
    table = replace(table, matrix=sparse.csr_array(matrix, table.shape), users=ids, user_attributes=people)
    updates = _ascent(fit.model, "cavi", None)
    targets: Blocks = {}

    def record(site: str, target: Factor) -> Factor:
        targets[site] = target
        return target.prepared(updates.kernels)

    walk = _OneSide(updates, "user", table, np.arange(len(copies)), record)
    posterior, inputs = restricted(fit.model, fit.posterior, fit.model.inputs(counts), user=copies)
    fixed = {name: Point(values) for name, values in inputs.items()}  # a copy's one pair must not move its home
    for factors in _states(posterior):
        walk.swept({**factors, **fixed}, 1)
        # The shape of a Gamma, a Dirichlet's concentration and a multiplicative step all add up over the pairs.
        evidence = next(iter(targets["user_taste"].parameters.values())).astype(float)
        yield np.vstack([np.maximum(evidence[:-1] - evidence[-1], 0), evidence[-1]])


class _OneSide:
    """Sweeps of some rows of one side. Blocks go in and out under the names of their sites."""

    def __init__(self, updates: TwoSided[Any], side: Side, counts: Counts, rows: Positions, step: Step) -> None:
        self.updates, self.side, self.step = updates, side, on_side(side, step)
        shard = updates.shards(counts)[0]
        self.pairs = (shard.by_user if side == "user" else shard.by_item).take(rows)
        # The start lends its families and its fixed inputs; its noise is never read.
        self.start = updates.start(counts, np.random.default_rng(0))
        own = self.start.users if side == "user" else self.start.items
        own.update({name: block.take(rows) for name, block in own.items()})
        self.takes_points = "gibbs" in closed_forms(updates.model)

    def average(self, fitted: Mapping[str, Factor]) -> Blocks:
        """Every row at the average of the fitted ones. With no noise, a row's result does not depend on the others."""

        def repeated(parameter: Floats) -> Any:
            return parameter.mean(axis=0, keepdims=True, dtype=float).repeat(self.pairs.n_rows, axis=0)

        return {site: fitted[site].map(repeated) for site in sites_of(self.updates.model, self.side)}

    def swept(self, given: Mapping[str, Factor], sweeps: int) -> Blocks:
        """This side's blocks once they stop moving, or after so many sweeps."""
        updates, side = self.updates, self.side
        users, items, shared = self._laid_over(given)
        own, other = (users, items) if side == "user" else (items, users)
        totals = updates.totals("item" if side == "user" else "user", other)
        with np.errstate(all="ignore"):  # an overflow gets a message of its own
            for _ in range(sweeps):
                statistics = updates.gather(side, self.pairs, own, other, totals, shared)
                old, own = own, updates.update(side, statistics, own, shared, self.step)
                if all(_stayed(old[name].mean, own[name].mean) for name in own):
                    break
            for block in own.values():
                require_finite(block.mean, HUGE_VALUE)
        return {f"{side}_{name}": block for name, block in own.items()}

    def _laid_over(self, given: Mapping[str, Factor]) -> State:
        """Where the updates cannot read a factor's family, a stand-in at its mean takes its place."""

        def choose(site: str, fresh: Factor) -> Factor:
            factor = given.get(site, fresh)
            if type(factor) is not type(fresh):
                factor = Point(factor.mean) if self.takes_points else fresh.centred_on(factor.mean)
            return factor.prepared(self.updates.kernels)

        return self.start.map(choose)


def _closed_form(model: Model, method: str) -> type[TwoSided[Any]]:
    """The updates of this method, or else of the model's default."""
    forms = {name: form for name, form in closed_forms(model).items() if issubclass(form, TwoSided)}
    if not forms:
        raise InputError(
            f"This needs closed-form updates, and {model.name} has none. Give it some with "
            "zipfact.experimental.register. To add users or items without them, fit the merged counts with init=."
        )
    return forms.get(method, next(iter(forms.values())))


def _ascent(model: Model, method: str, pool: Executor | None) -> TwoSided[Any]:
    form = _closed_form(model, method)
    return form(model, CompiledKernels(form.precision(model), pool))


def _states(posterior: Posterior) -> Iterator[Mapping[str, Factor]]:
    if isinstance(posterior, Factorised):
        return iter([posterior.factors])
    return ({site: Point(value) for site, value in sites.items()} for sites in posterior.for_means())


def _stayed(old: Floats, new: Floats) -> bool:
    return bool((abs(new - old) <= TOLERANCE * abs(old)).all())


def _as_family(like: Factor, factor: Factor) -> Factor:
    return factor if type(factor) is type(like) else matched(like, *moments(factor))
