"""What the compiler cannot derive, or must not, it refuses with the site, the term and a way on."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import param, plate, sample
from scipy import sparse

import zipfact as zf

from support.gallery import Kit, bound, data_of_gallery

X, COUNTS, R, GROUP = (data_of_gallery()[name] for name in ("x", "counts", "r", "item"))


def normal(name, *shape):
    return sample(name, dist.Normal().expand(shape))


def gamma(name, *shape):
    return sample(name, dist.Gamma(1.0).expand(shape))


def subsampled(y):
    mean = normal("m")
    with plate("rows", 40, subsample_size=5) as rows:
        sample("y", dist.Normal(mean), obs=y[rows])


def symmetric(y):
    theta = gamma("theta", 7, 2)
    sample("y", dist.Poisson(theta @ theta.T), obs=y[:7])


@pytest.mark.parametrize(
    ("program", "y", "message"),
    [
        (
            lambda y: sample("y", dist.Poisson(jnp.exp(X @ normal("w", 3))), obs=y),
            COUNTS,
            r"'w' is not conjugate.*exp\(Σ_k w\[k\].*density of 'y'",
        ),
        (symmetric, R, "'theta' is not conjugate.*multiplies its own entries"),
        (
            lambda y: sample("y", dist.Poisson(sample("a", dist.LogNormal().expand([9, 2])) @ gamma("b", 2, 7)), obs=y),
            R,
            r"'a'.*\(log a\[.,.\]\)²",
        ),
        (lambda y: sample("y", dist.Normal(jnp.sort(normal("w", 40))), obs=y), COUNTS, "applies sort to a latent"),
        (
            lambda y: sample("y", dist.Normal(1.0 if normal("w") > 0 else 2.0), obs=y),
            COUNTS,
            "needs the value of a latent",
        ),
        (lambda y: sample("y", dist.Normal(normal("w") + param("b", 0.0)), obs=y), COUNTS, "param 'b'"),
        (lambda y: sample("y", dist.Uniform(0, 50 + gamma("top")), obs=y), COUNTS, "support that depends on a latent"),
        (lambda y: sample("y", dist.Normal(sample("n", dist.Poisson(3.0))), obs=y), COUNTS, "latent counts 'n'"),
        (subsampled, COUNTS, "subsample_size"),
    ],
)
def test_a_program_with_no_closed_form_is_sent_to_a_generic_method(program, y, message):
    for attempt in (zf.formulas, lambda *given: zf.fit(zf.Custom(given[0]), given[1])):
        with pytest.raises(zf.InputError, match=f"{message}.*numpyro-svi"):
            attempt(program, {"y": y})


@pytest.mark.slow
def test_the_generic_method_that_a_refusal_names_fits_the_program():
    def program(y):
        sample("y", dist.Poisson(sample("s", dist.HalfCauchy(1.0)) * jnp.exp(X @ normal("w", 3))), obs=y)

    fit = zf.fit(zf.Custom(program), {"y": COUNTS}, method="numpyro-svi", sweeps=300)
    assert fit.objective[-20:].mean() > fit.objective[0]
    assert fit.to_frames()["w"].shape == (3, 1)


def test_a_pyro_program_is_sent_to_pyro():
    m = Kit("pyro")
    with pytest.raises(zf.InputError, match=r"'w' is not conjugate.*pyro-svi"):
        zf.fit(
            zf.Custom(lambda x, y: m.observe("y", m.dist.Poisson((x @ m.normal("w", 3)).exp()), y)),
            {"x": X, "y": COUNTS},
        )


def test_a_numpyro_program_may_work_on_its_table_first_while_pyro_is_loaded():
    def program(r):
        mean = jnp.asarray(r).mean()
        sample("r", dist.Poisson(mean * gamma("theta", 9, 2) @ gamma("beta", 2, 7)), obs=r)

    Kit("pyro")
    found, wanted = (zf.fit(zf.Custom(program), {"r": r}, sweeps=2) for r in (sparse.csr_array(R), R))
    assert found.objective == pytest.approx(wanted.objective)


def changed(array, value):
    array = array.astype(type(value))
    array.flat[3] = value
    return array


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("factorization", {"r": changed(R, -1.0)}, "'r' observes 1 of its values missing or outside"),
        ("factorization", {"r": changed(R, np.nan)}, "'r' observes 1 of its values missing or outside"),
        ("logistic_regression", {"yes": changed(COUNTS > 3, 0.5)}, "'yes' observes 1 of its values"),
        ("logistic_regression", {"x": changed(X, np.nan)}, "reads NaN from x"),
        ("long_form", {"item": changed(GROUP, 7)}, "item holds 7, and picks from an axis of 7"),
        ("offsets_and_exposures", {"days": np.zeros(9)}, "impossible"),
        ("offsets_and_exposures", {"days": -np.ones(9)}, "impossible|not conjugate"),
        ("factorization", {"r": R[:5]}, r"program\(\*\*data\) failed"),
    ],
)
def test_bad_data_is_refused(name, changes, message):
    program, data = bound(name)
    with pytest.raises(zf.InputError, match=message):
        zf.fit(zf.Custom(program), data | changes, sweeps=2)


def test_fractions_are_for_the_variational_methods():
    program, _ = bound("factorization")
    assert np.isfinite(zf.fit(zf.Custom(program), {"r": R / 2}, sweeps=2).objective).all()
    with pytest.raises(zf.InputError, match="whole counts"):
        zf.fit(zf.Custom(program), {"r": R / 2}, method="gibbs")


def test_an_improper_posterior_is_refused():
    def program(y):
        sample("y", dist.Normal(sample("w", dist.Normal().expand([2]).mask(False))[0]), obs=y)

    with pytest.raises(zf.InputError, match="'w' have an improper posterior"):
        zf.fit(zf.Custom(program), {"y": COUNTS})


def test_names_stay_text_in_latex_and_in_source():
    name = 'a_b}\\input{x}"""\n%$'
    found = zf.formulas(lambda y: sample("y", dist.Poisson(gamma(name)), obs=y), {"y": COUNTS})
    assert r"\input" not in found.latex()
    assert found._repr_latex_().count("$") - found._repr_latex_().count(r"\$") == 4
    compile(found.source(), "generated", "exec")


def test_formulas_read_as_a_paper_prints_them():
    text = str(zf.formulas(*bound("factorization")))
    assert "shape ← 1.3 + Σ_i E[z[u,i,k]]" in text
    assert "rate ← 0.9 + Σ_i E[beta[i,k]]" in text
    assert "φ(z[u,i,k]) ∝ exp(E[log theta[u,k]] + E[log beta[i,k]])" in text
    assert r"\mathbb{E}[{\beta}_{i,k}]" in zf.formulas(*bound("factorization")).latex()
