"""SVI and NUTS in NumPyro, in float64. Python owns the outer loops, so progress shows and work is kept."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
from numpyro import infer, optim
from numpyro.distributions import biject_to, constraints
from numpyro.infer import autoguide
from numpyro.infer.util import log_density

from zipfact.inference.backends import guides
from zipfact.inference.backends.indicators import with_indicators
from zipfact.inference.drivers.context import RunContext, RunResult
from zipfact.inference.drivers.runner import Position, Snapshot
from zipfact.inference.methods import NUTS, GenericSVI
from zipfact.inference.posterior.families import Point
from zipfact.inference.posterior.kinds import Draws, Factorised, Posterior
from zipfact.inference.posterior.mixing import chains_outcome
from zipfact.models.core.namespace import Array, bind

_STRETCH = 25


def _bound_program(job: RunContext) -> Callable[[], None]:
    return partial(job.model.program("numpyro"), job.counts)


def _initialiser(job: RunContext) -> Any:
    def normal(site: guides.Site, like: Any) -> Any:
        return jax.random.normal(site["kwargs"]["rng_key"], like.shape)

    return guides.initialiser(job, bind("numpyro"), biject_to, normal)


def _is_key(leaf: Any) -> bool:
    return bool(jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key))


def _leaves(state: Any) -> dict[str, Array]:
    plain = (jax.random.key_data(leaf) if _is_key(leaf) else leaf for leaf in jax.tree.leaves(state))
    return {f"state/{at}": leaf for at, leaf in enumerate(plain)}


def _resumed(job: RunContext, position: Position, fresh: Any) -> Any:
    """NumPyro's state as the checkpoint has it, if there is one."""
    if not position.sweep:
        return fresh
    likes, structure = jax.tree.flatten(fresh)
    saved = (job.keeper.array(position, name, like.shape) for name, like in _leaves(fresh).items())
    leaves = (jax.random.wrap_key_data(one) if _is_key(like) else one for one, like in zip(saved, likes, strict=True))
    return jax.tree.unflatten(structure, leaves)


def _snapshot(job: RunContext, outcome: RunResult, position: Position) -> Snapshot:
    served = with_indicators(outcome._replace(converged=False), replace(job, model=job.keeper.model))
    return Snapshot(served, replace(job.keeper.record, position=position))


def run_svi(method: GenericSVI, job: RunContext) -> RunResult:
    guides.require_guide_fits(method, job)
    steps = job.sweeps or guides.STEPS
    position = job.keeper.take_position(before=steps)
    with jax.enable_x64(True), job.progress(steps, position.sweep) as advance:
        program = _bound_program(job)
        guide = guides.guide_class(autoguide, method)(program, init_loc_fn=_initialiser(job))
        adam = optim.Adam(lambda step: method.learning_rate * guides.DECAY ** (step / steps), *guides.BETAS)
        svi = infer.SVI(program, guide, adam, infer.Trace_ELBO(method.particles))
        fit_key, draw_key = jax.random.split(jax.random.key(job.integer_seed))
        # Outside jit, setting up compiles hundreds of operations one by one.
        state, update = _resumed(job, position, jax.jit(svi.init)(fit_key)), jax.jit(svi.update)
        losses = position.objective

        def outcome(state: Any) -> RunResult:
            posterior = _posterior(method, job, guide, svi.get_params(state), draw_key)
            return guides.svi_outcome(method, job, posterior, losses)

        def snapshot(step: int, state: Any) -> Snapshot:
            return _snapshot(job, outcome(state), Position(step, losses, {}, _leaves(state)))

        for step in range(position.sweep + 1, steps + 1):
            state, loss = update(state)
            losses.append(float(loss))
            guides.require_finite_loss(losses[-1])
            advance(1)
            if step < steps:
                job.keeper.offer(snapshot, step, state)
        return outcome(state)


def _posterior(method: GenericSVI, job: RunContext, guide: Any, parameters: Any, key: Any) -> Posterior:
    sites = job.model.sites
    if method.guide == "point":
        return Factorised({site: Point(np.asarray(guide.median(parameters)[site])) for site in sites})
    families = {site: guides.normal_family(guide.prototype_trace[site]["fn"].support, constraints) for site in sites}
    if method.guide == "mean-field" and all(families.values()):
        normals = {site: [np.asarray(parameters[f"{site}_auto_{p}"]) for p in ("loc", "scale")] for site in sites}
        return Factorised({site: family(*normals[site]) for site, family in families.items() if family})
    return guides.sampled(job, lambda n: jax.jit(partial(guide.sample_posterior, sample_shape=(n,)))(key, parameters))


def run_nuts(method: NUTS, job: RunContext) -> RunResult:
    warmup, draws = method.lengths(job.sweeps)
    length, chains = warmup + draws, method.chains
    position = job.keeper.take_position(before=length)
    with jax.enable_x64(True), job.progress(chains * length, chains * position.sweep) as advance:
        program = _bound_program(job)
        kernel = infer.NUTS(
            program,
            target_accept_prob=method.target_accept,
            max_tree_depth=method.max_tree_depth,
            init_strategy=_initialiser(job),
        )
        keys = jax.random.split(jax.random.PRNGKey(job.integer_seed), chains)
        states = list(map(jax.jit(lambda key: kernel.init(key, warmup, None, (), {})), keys))

        def transition(state: Any, _: None) -> tuple[Any, Any]:
            state = kernel.sample(state, (), {})
            values = kernel.postprocess_fn((), {})(state.z)
            statistics = {
                "lp": log_density(program, (), {}, values)[0],
                "diverging": state.diverging,
                "energy": state.energy,
                "n_steps": state.num_steps,
                "acceptance_rate": state.accept_prob,
            }
            return state, ({site: values[site] for site in job.model.sites}, statistics)

        # Compile here, once: NumPyro's handlers must not be traced from several threads.
        stretch = jax.jit(lambda state: jax.lax.scan(transition, state, length=_STRETCH)).lower(states[0]).compile()

        def run_stretch(state: Any) -> tuple[Any, Any]:
            with jax.enable_x64(True):
                state, record = stretch(state)
                return state, jax.device_get(record)

        def blank(like: Any) -> Array:
            return np.zeros((chains, draws, *like.shape[1:]), like.dtype)

        def snapshot(done: int, states: Any, latest: Any) -> Snapshot:
            so_far = jax.tree.map(lambda values: values[:, : max(done - warmup, 0)], stored)
            sites, statistics = so_far if done > warmup else jax.tree.map(lambda values: values[:, -1:], latest)
            outcome = RunResult(Draws(sites, statistics), statistics["lp"].mean(axis=0), "log_joint", False)
            return _snapshot(job, outcome, Position(done, [], {}, _leaves((states, so_far))))

        # The sites and the statistics, each of shape (n_chains, n_draws, ...). The warm-up is not kept.
        stored = jax.tree.map(blank, stretch.out_info[1])
        filled = jax.tree.map(lambda values: values[:, : max(position.sweep - warmup, 0)], stored)
        states, so_far = _resumed(job, position, (states, filled))
        jax.tree.map(np.copyto, filled, so_far)
        for first in range(position.sweep, length, _STRETCH):
            states, made = map(list, zip(*(job.pool.map if job.pool else map)(run_stretch, states), strict=True))
            latest, done = jax.tree.map(lambda *each: np.stack(each), *made), min(first + _STRETCH, length)
            sampled = np.arange(max(first, warmup), done)
            for values, new in zip(jax.tree.leaves(stored), jax.tree.leaves(latest), strict=True):
                values[:, sampled - warmup] = new[:, sampled - first]
            advance(chains * (done - first))
            if done < length:
                job.keeper.offer(snapshot, done, states, latest)
    return chains_outcome(job, *stored)
