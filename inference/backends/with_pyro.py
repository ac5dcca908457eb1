"""SVI and NUTS in Pyro, in float64, leaving its parameter store and PyTorch's settings as they were."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import pyro
import torch
from pyro import infer, poutine
from pyro.distributions import constraints
from pyro.infer import autoguide

from zipfact.inference.backends import guides
from zipfact.inference.drivers.context import RunContext, RunResult
from zipfact.inference.methods import NUTS, GenericSVI
from zipfact.inference.posterior.families import Point
from zipfact.inference.posterior.kinds import Factorised, Posterior
from zipfact.inference.posterior.mixing import chains_outcome
from zipfact.models.core.namespace import bind

# On tensors smaller than this, PyTorch's threads cost more than they save.
_THREADS_FROM_TERMS = 50_000


@contextmanager
def _isolated(job: RunContext) -> Iterator[Callable[[], None]]:
    """Yield the program, bound to the counts."""
    threads = torch.get_num_threads()
    torch.set_num_threads(job.threads if job.model.likelihood_terms(job.counts) >= _THREADS_FROM_TERMS else 1)
    try:
        with torch.random.fork_rng(devices=[]), pyro.get_param_store().scope(), pyro.validation_enabled(False):
            torch.default_generator.manual_seed(job.integer_seed)
            yield partial(job.model.program("pyro"), job.counts)
    finally:
        torch.set_num_threads(threads)


def _initialiser(job: RunContext) -> Any:
    return guides.initialiser(job, bind("pyro"), torch.distributions.biject_to, lambda _, like: torch.randn_like(like))


def run_svi(method: GenericSVI, job: RunContext) -> RunResult:
    guides.require_guide_fits(method, job)
    steps = job.sweeps or guides.STEPS
    with _isolated(job) as program, job.progress(steps) as advance:
        guide = guides.guide_class(autoguide, method)(program, init_loc_fn=_initialiser(job))
        adam = pyro.optim.ClippedAdam(
            {"lr": method.learning_rate, "lrd": guides.DECAY ** (1 / steps), "betas": guides.BETAS, "clip_norm": np.inf}
        )
        svi = infer.SVI(program, guide, adam, infer.Trace_ELBO(num_particles=method.particles))
        losses = []
        for _ in range(steps):
            losses.append(float(svi.step()))
            guides.require_finite_loss(losses[-1])
            advance(1)
        with torch.no_grad():
            posterior = _posterior(method, job, guide)
    return guides.svi_outcome(method, job, posterior, losses)


def _posterior(method: GenericSVI, job: RunContext, guide: Any) -> Posterior:
    sites = job.model.sites
    if method.guide == "point":
        return Factorised({site: Point(_numpy(guide.median()[site])) for site in sites})
    families = {
        site: guides.normal_family(guide.prototype_trace.nodes[site]["fn"].support, constraints) for site in sites
    }
    if method.guide == "mean-field" and all(families.values()):
        normals = {site: [_numpy(getattr(part, site)) for part in (guide.locs, guide.scales)] for site in sites}
        return Factorised({site: family(*normals[site]) for site, family in families.items() if family})

    def sample(n_draws: int) -> dict[str, Any]:
        drawn = [guide() for _ in range(n_draws)]
        return {site: np.array([_numpy(draw[site]) for draw in drawn]) for site in sites}

    return guides.sampled(job, sample)


def run_nuts(method: NUTS, job: RunContext) -> RunResult:
    warmup, draws = method.lengths(job.sweeps)
    chains = []
    with (
        _isolated(job) as program,
        job.progress(method.chains * (warmup + draws)) as advance,
        warnings.catch_warnings(),
    ):
        # Pyro traces the potential with torch.jit, which works but is deprecated.
        warnings.filterwarnings("ignore", message=".*torch.jit.*")
        for _ in range(method.chains):
            kernel = infer.NUTS(
                program,
                target_accept_prob=method.target_accept,
                max_tree_depth=method.max_tree_depth,
                init_strategy=_initialiser(job),
                jit_compile=True,
                ignore_jit_warnings=True,
            )
            # Pyro's own num_chains starts processes, which fails in notebooks and in scripts without a main guard.
            sampler = infer.MCMC(kernel, draws, warmup, disable_progbar=True, hook_fn=lambda *_: advance(1))
            sampler.run()
            chains.append(_record(job, program, sampler, draws))
    sites, statistics = (
        {name: np.stack([part[name] for part in parts]) for name in parts[0]} for parts in zip(*chains, strict=True)
    )
    return chains_outcome(job, sites, statistics)


def _record(
    job: RunContext, program: Callable[[], None], sampler: Any, draws: int
) -> tuple[dict[str, Any], dict[str, Any]]:
    samples = sampler.get_samples()
    conditioned = (poutine.condition(program, {s: values[at] for s, values in samples.items()}) for at in range(draws))
    log_joint = np.array([float(poutine.trace(one).get_trace().log_prob_sum()) for one in conditioned])
    diverged = sampler._diagnostics[0][
        "divergences"
    ]  # the public diagnostics() needs four draws, and adds its own R-hat
    statistics = {"lp": log_joint, "diverging": np.isin(np.arange(draws), diverged)}
    return {site: _numpy(samples[site]) for site in job.model.sites}, statistics


def _numpy(tensor: Any) -> Any:
    return tensor.detach().numpy().copy()
