"""The compiler against the two other routes to the same updates: the element-wise oracle, and the hand."""

from contextlib import nullcontext

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import sparse

import zipfact as zf
from zipfact.inference.compiler.compiling import Compiled
from zipfact.inference.compiler.engine import Engine
from zipfact.inference.elementwise.problem import Problem
from zipfact.inference.kernels.compiled import CompiledKernels
from zipfact.inference.kernels.reference import Kernels

from support.large_paths import taking_large_paths


class RandomRate:
    """A sum of random products of latents and data over the axes u, i and k, whose sizes often coincide."""

    def __init__(self, seed):
        self.rng = rng = np.random.default_rng(seed)
        self.sizes = dict(zip("uik", [3, 3, 3] if seed % 2 else rng.integers(1, 5, 3).tolist(), strict=True))
        self.shapes, self.data, self.terms = {}, {}, []
        for _ in range(rng.integers(1, 4)):
            kinds = ["uk", "ik"] if rng.random() < 0.6 else [rng.choice(["u", "i", ""])]
            kinds += list(rng.choice(["u", "i", "k", "", "uk"], rng.integers(0, 2)))
            latents = [self._latent(str(axes)) for axes in kinds]
            known = [self._known(str(rng.choice(["u", "i", "ui", "ik"])))] * (rng.random() < 0.5)
            self.terms.append((latents + known, rng.uniform(0.5, 2)))
        self.shape = self.sizes["u"], self.sizes["i"]

    def _order(self, axes):
        return "".join(self.rng.permutation(list(axes)))

    def _latent(self, axes):
        name, axes = f"x{len(self.shapes)}", self._order(axes)
        shape, groups = [self.sizes[axis] for axis in axes], None
        if axes and self.rng.random() < 0.25:
            self.data[groups := f"{name}_group"], shape[0] = self.rng.integers(2, size=shape[0]), 2
        self.shapes[name] = tuple(shape)
        return name, axes, groups

    def _known(self, axes):
        name, axes = f"c{len(self.data)}", self._order(axes)
        self.data[name] = self.rng.uniform(0.5, 2, [self.sizes[axis] for axis in axes])
        return name, axes, None

    def parts(self, arrays, out):
        """Each product, over these axes."""
        for factors, times in self.terms:
            used = "".join(axes for _, axes, _ in factors)
            operands = [arrays[name] if groups is None else arrays[name][arrays[groups]] for name, _, groups in factors]
            kept = "".join(axis for axis in out if axis in used)
            found = times * jnp.einsum(",".join(axes for _, axes, _ in factors) + "->" + kept, *operands)
            shape = [self.sizes[axis] if axis in used else 1 for axis in out]
            yield jnp.broadcast_to(found.reshape(shape), (*self.shape, *shape[2:]))

    def sample(self, prior):
        return {
            name: numpyro.sample(name, prior.expand(shape).to_event(len(shape))) for name, shape in self.shapes.items()
        }


def assert_agree(compiled, problem, q, kernels=Kernels):
    engine, elbo = Engine(compiled.joint, compiled.rules, kernels(np.float64)), problem.elbo
    assert engine.objective(engine.expectations(q)) == pytest.approx(elbo.value(problem.q).value, rel=1e-9)
    for site in q:
        state, expected = engine.expectations(q), elbo.optimum(site, problem.q, elbo.weights(problem.q), passes=1)
        engine.release()
        engine.update((site,), state, lambda _, target: target)
        for name, values in state.blocks[site].parameters.items():
            assert values == pytest.approx(expected.parameters[name], rel=1e-8), (site, name)


def poisson_case(seed, prior_shape=1.5):
    rate = RandomRate(seed)
    rng = rate.rng
    known = rng.random(rate.shape) < (0.8 if seed % 3 else 2)
    r = rng.poisson(1.5, rate.shape) * known * 1.0

    def plain(r, known, **data):
        mean = sum(rate.parts(rate.sample(dist.Gamma(prior_shape, 0.7)) | data, "ui"))
        numpyro.sample("r", dist.Poisson(mean).mask(known).to_event(2), obs=r)

    def augmented(r, known, **data):
        means = jnp.concatenate(list(rate.parts(rate.sample(dist.Gamma(1.5, 0.7)) | data, "uik")), -1)
        numpyro.sample("split", dist.Poisson(means).to_event(1).mask(known).to_event(2))

    q = {name: zf.Gamma(rng.uniform(1, 3, shape), rng.uniform(1, 3, shape)) for name, shape in rate.shapes.items()}
    data = {"r": r, "known": known, **rate.data}
    compiled = Compiled(plain, data | {"r": sparse.csr_array(r) if seed % 4 < 2 else r})
    return compiled, Problem(augmented, data, q, {"split": "r"}), q


@pytest.mark.parametrize("seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= 3)) for seed in range(60)])
def test_random_poisson_rates(seed):
    assert_agree(*poisson_case(seed))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1, 30, 2))
def test_random_poisson_rates_as_if_they_were_large(seed):
    with taking_large_paths():
        assert_agree(*poisson_case(seed), CompiledKernels)


@pytest.mark.parametrize("as_if_large", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("shown", [0, 0.4])
def test_three_indexed_factors_and_a_covariate(shown, as_if_large):
    rng, shapes = np.random.default_rng(0), {"a": (4, 3), "b": (3, 3), "c": (2, 3), "d": (2, 3), "w": (4,)}
    data = {name: rng.integers(size, size=14) for name, size in zip("uit", (4, 3, 2), strict=True)}
    data |= {"y": rng.poisson(1.5, 14) * 1.0, "x": (rng.random(14) < shown) * rng.uniform(1, 2, 14)}

    def means(u, i, t, x):
        prior = dist.Gamma(1.5, 0.7)
        a, b, c, d, w = (numpyro.sample(name, prior.expand(one).to_event(len(one))) for name, one in shapes.items())
        return a[u] * b[i] * c[t], a[u] * b[i] * d[t], (w[u] * x)[:, None]

    def plain(y, **given):
        numpyro.sample("y", dist.Poisson(sum(one.sum(-1) for one in means(**given))).to_event(1), obs=y)

    def augmented(y, **given):
        numpyro.sample("split", dist.Poisson(jnp.concatenate(means(**given), -1)).to_event(2))

    q = {name: zf.Gamma(rng.uniform(1, 3, shape), rng.uniform(1, 3, shape)) for name, shape in shapes.items()}
    with taking_large_paths() if as_if_large else nullcontext():
        assert_agree(Compiled(plain, data), Problem(augmented, data, q, {"split": "y"}), q, CompiledKernels)


def test_the_comparison_sees_a_wrong_prior():
    with pytest.raises(AssertionError):
        assert_agree(*poisson_case(0, prior_shape=1.501))


@pytest.mark.parametrize("seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= 2)) for seed in range(20)])
def test_random_normal_means(seed):
    rate = RandomRate(seed)
    rate.terms = [
        ([one for one in factors if "k" not in one[1]] or [rate._latent("u")], times) for factors, times in rate.terms
    ]

    def program(y, **data):
        precision = numpyro.sample("precision", dist.Gamma(2.0, 1.0).expand([rate.shape[1]]).to_event(1))
        mean = sum(rate.parts(rate.sample(dist.Normal(0.3, 1.5)) | data, "ui"))
        numpyro.sample("y", dist.Normal(mean, precision**-0.5).to_event(2), obs=y)

    rng = rate.rng
    q = {name: zf.Normal(rng.normal(size=shape), rng.uniform(0.5, 1, shape)) for name, shape in rate.shapes.items()}
    q["precision"] = zf.Gamma(*rng.uniform(1, 3, (2, rate.shape[1])))
    data = {"y": rng.normal(size=rate.shape), **rate.data}
    assert_agree(Compiled(program, data), Problem(program, data, q, None), q)


@pytest.mark.parametrize("framework", ["numpyro", "pyro"])
@pytest.mark.parametrize("density", [0.05, 0.5])  # for which the zoo's programs work out the rates in two ways
@pytest.mark.parametrize("name", ["BPF", "HPF", "ZIPF", "GRZIPF"])
def test_a_zoo_models_own_program_takes_the_steps_of_its_hand_written_updates(name, density, framework):
    rng = np.random.default_rng(0)
    counts = zf.Counts.from_sparse((rng.random((20, 20)) < density) * rng.integers(1, 5, (20, 20)))
    counts = counts.hide(counts.to_frame().iloc[:3, :2])
    method = zf.methods.CAVI(dtype="float64", overshoot=0)
    start = zf.fit(getattr(zf.models, name)(factors=3), counts, method=method, sweeps=2)
    by_hand = zf.fit(start.model, counts, method=method, init=start, sweeps=4, tol=0)
    custom = zf.Custom(start.model.program(framework), dict(start.posterior.factors))
    compiled = zf.fit(custom, {"counts": counts}, method=method, sweeps=4, tol=0)
    assert compiled.objective == pytest.approx(by_hand.objective, rel=1e-9)
    for site, factor in by_hand.posterior.factors.items():
        for parameter, values in factor.parameters.items():
            assert compiled.posterior.factors[site].parameters[parameter] == pytest.approx(values, rel=1e-7)
