"""What drivers do with a block's target."""

from typing import Any

import numpy as np

from zipfact.inference.drivers.annealing import Heat
from zipfact.inference.kernels.drawing import DrawingKernels
from zipfact.inference.kernels.reference import Kernels
from zipfact.inference.posterior.families import Annealed, Factor, Gamma, Point
from zipfact.inference.protocol import State, Step, Updates

_MANY_DRAWS = 10_000  # from which the compiled sampler pays


def assigning(kernels: Kernels) -> Step:
    return lambda site, target: target.prepared(kernels)


def climbing(updates: Updates[Any], before: State, heat: Heat | None = None) -> Step:
    """The step of coordinate ascent from this state. Going past a target still raises the ELBO, in fewer sweeps."""
    kernels, sites = updates.kernels, before.sites()

    def step(site: str, target: Factor) -> Factor:
        if not (updates.overshoot and site in updates.overshot_sites and isinstance(target, Gamma)):
            return target.prepared(kernels)
        shape, shares = kernels.cast(target.shape), (updates.overshoot, *(heat or ()))
        rate, mean, geometric_mean = kernels.overshot_moments(shape, target.rate, sites[site].mean, *shares)
        block = Annealed(shape, rate, geometric_mean) if heat else Gamma(shape, rate)
        block.mean, block.geometric_mean = mean, geometric_mean
        return block

    return step


def drawing(kernels: DrawingKernels) -> Step:
    def step(site: str, target: Factor) -> Point:
        if isinstance(target, Gamma) and np.size(target.shape) >= _MANY_DRAWS:
            return Point(kernels.gamma_draws(target.parameters["shape"], target.rate))
        return Point(target.draw(kernels.rng))

    return step
