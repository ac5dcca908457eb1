"""SVI and NUTS in NumPyro, in float64. Python owns the outer loops, so progress shows and Ctrl-C is heard."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from numpyro import infer, optim
from numpyro.distributions import biject_to, constraints
from numpyro.infer import autoguide
from numpyro.infer.util import log_density

from zipfact.inference.factors import Point
from zipfact.inference.generic import guides
from zipfact.inference.job import Job, Outcome
from zipfact.inference.methods import NUTS, GenericSVI
from zipfact.inference.mixing import chains_outcome
from zipfact.inference.posterior import Factorised, Posterior
from zipfact.models.namespace import bind

_STRETCH = 25


def _bound_program(job: Job) -> Callable[[], None]:
    return partial(job.model.program("numpyro"), job.counts)


def _initialiser(job: Job) -> Any:
    def normal(site: guides.Site, like: Any) -> Any:
        return jax.random.normal(site["kwargs"]["rng_key"], like.shape)

    return guides.initialiser(job, bind("numpyro"), biject_to, normal)


def run_svi(method: GenericSVI, job: Job) -> Outcome:
    guides.require_guide_fits(method, job)
    steps = job.sweeps or guides.STEPS
    with jax.enable_x64(True), job.progress(steps) as advance:
        program = _bound_program(job)
        guide = guides.guide_class(autoguide, method)(program, init_loc_fn=_initialiser(job))
        adam = optim.Adam(lambda step: method.learning_rate * guides.DECAY ** (step / steps), *guides.BETAS)
        svi = infer.SVI(program, guide, adam, infer.Trace_ELBO(method.particles))
        fit_key, draw_key = jax.random.split(jax.random.key(job.integer_seed))
        # Outside jit, setting up compiles hundreds of operations one by one.
        state, update = jax.jit(svi.init)(fit_key), jax.jit(svi.update)
        losses = []
        for _ in range(steps):
            state, loss = update(state)
            losses.append(float(loss))
            guides.require_finite_loss(losses[-1])
            advance(1)
        posterior = _posterior(method, job, guide, svi.get_params(state), draw_key)
    return guides.svi_outcome(method, job, posterior, losses)


def _posterior(method: GenericSVI, job: Job, guide: Any, parameters: Any, key: Any) -> Posterior:
    sites = job.model.sites
    if method.guide == "point":
        return Factorised({site: Point(np.asarray(guide.median(parameters)[site])) for site in sites})
    families = {site: guides.normal_family(guide.prototype_trace[site]["fn"].support, constraints) for site in sites}
    if method.guide == "mean-field" and all(families.values()):
        normals = {site: [np.asarray(parameters[f"{site}_auto_{p}"]) for p in ("loc", "scale")] for site in sites}
        return Factorised({site: family(*normals[site]) for site, family in families.items() if family})
    return guides.sampled(job, lambda n: jax.jit(partial(guide.sample_posterior, sample_shape=(n,)))(key, parameters))


def run_nuts(method: NUTS, job: Job) -> Outcome:
    warmup, draws = method.lengths(job.sweeps)
    with jax.enable_x64(True), job.progress(method.chains * (warmup + draws)) as advance:
        program = _bound_program(job)
        kernel = infer.NUTS(
            program,
            target_accept_prob=method.target_accept,
            max_tree_depth=method.max_tree_depth,
            init_strategy=_initialiser(job),
        )
        keys = jax.random.split(jax.random.PRNGKey(job.integer_seed), method.chains)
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

        records = []
        for done in range(0, warmup + draws, _STRETCH):
            states, made = map(list, zip(*(job.pool.map if job.pool else map)(run_stretch, states), strict=True))
            records.append(jax.tree.map(lambda *chains: np.stack(chains), *made))
            advance(method.chains * min(_STRETCH, warmup + draws - done))
    sites, statistics = jax.tree.map(
        lambda *parts: np.concatenate(parts, 1)[:, warmup : warmup + draws].copy(), *records
    )
    return chains_outcome(job, sites, statistics)
