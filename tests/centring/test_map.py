"""The conditional map is a bijection with the right Jacobian, in each way to write a model."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax.flatten_util import ravel_pytree
from jax.scipy.stats import norm
from numpyro import handlers, sample
from numpyro.contrib.control_flow import cond, scan
from numpyro.infer.reparam import LocScaleReparam, TransformReparam
from numpyro.infer.util import initialize_model

from numpyro_lowmem._centring.conditional import Surrogate
from numpyro_lowmem._centring.structure import find_structure
from numpyro_lowmem._kernels.mapped import MappedPotential, model_point
from numpyro_lowmem._kernels.trajectory import evaluator
from tests.support import KEY

Y, ERROR = np.array([1.0, -0.5, 2.0, 0.3]), np.array([0.5, 1.0, 2.0, 0.7])
GROUP = np.array([0, 1, 2, 3, 3, 0])
X = np.arange(8.0).reshape(4, 2) / 8
MODELS = {}


def expects(*effects):
    """Register a model of `mu` and `tau`, and the sites that are mapped in it."""

    def register(body):
        def model():
            body(sample("mu", dist.Normal(0, 5)), sample("tau", dist.HalfNormal()))

        MODELS[body.__name__] = model, set(effects)

    return register


def observe(mean):
    sample("y", dist.Normal(mean, ERROR), obs=Y)


def observe_groups(logits):
    sample("y", dist.Bernoulli(logits=logits), obs=GROUP % 2)


def standard(name="x", size=4):
    return sample(name, dist.Normal().expand([size]))


@expects("x")
def centred(mu, tau):
    with numpyro.plate("groups", 4):
        observe(sample("x", dist.Normal(mu, tau)))


@expects("x")
def non_centred(mu, tau):
    observe(numpyro.deterministic("effect", mu + tau * standard()))


@expects("x_decentered")
def half_centred(mu, tau):
    with handlers.reparam(config={"x": LocScaleReparam(0.5)}), numpyro.plate("groups", 4):
        x = sample("x", dist.Normal(mu, tau))
    observe(x)


@expects("x")
def affine(mu, tau):
    shift = dist.transforms.AffineTransform(mu, -tau)
    observe(sample("x", dist.TransformedDistribution(dist.Normal().expand([4]), shift)))


@expects("x_base")
def affine_reparam(mu, tau):
    shift = dist.transforms.AffineTransform(mu, tau)
    with handlers.reparam(config={"x": TransformReparam()}):
        observe(sample("x", dist.TransformedDistribution(dist.Normal().expand([4]), shift)))


@expects("x")
def by_sample_shape(mu, tau):
    observe(sample("x", dist.Normal(mu, tau), sample_shape=(4,)))


@expects("x")
def scale_declared_last(mu, tau):
    observe(standard() / sample("precision", dist.Gamma(2, 1)) - mu)


@expects("x")
def indexed_first(mu, tau):
    observe_groups(mu + standard()[GROUP] * tau + 0.1 * GROUP)


@expects("x")
def covariates_and_local_scales(mu, tau):
    local = sample("local", dist.HalfCauchy().expand([4]))
    observe(sample("x", dist.Normal(mu + X @ standard("beta", 2), tau * local).to_event()))


@expects("x", "top")
def levels(mu, tau):
    top = sample("top", dist.Normal(mu, tau).expand([2]))
    observe(sample("x", dist.Normal(top[GROUP[:4] % 2], tau)))


@expects("x", "top")
def non_centred_levels(mu, tau):
    observe((mu + tau * standard("top", 2))[GROUP[:4] % 2] + tau * standard())


@expects("x", "other")
def two_effects_of_each_row(mu, tau):
    observe(tau * standard() + mu * standard("other"))


@expects("x")
def basis_functions(mu, tau):
    observe(X @ (jnp.exp(-tau * np.arange(2)) * standard(size=2)))


@expects("x")
def masked_logits(mu, tau):
    logits = tau * standard() + np.array([0, 0, 0, -np.inf])
    numpyro.factor("choice", logits[0] - jax.nn.logsumexp(logits))


@expects("log_normal", "student", "cauchy", "laplace", "logistic", "gamma", "beta", "zero_sum")
def families(mu, tau):
    priors = {
        "log_normal": dist.LogNormal(mu, tau),
        "student": dist.StudentT(2 + tau, mu, tau),
        "cauchy": dist.Cauchy(mu, tau),
        "laplace": dist.Laplace(mu, tau),
        "logistic": dist.Logistic(mu, tau),
        "gamma": dist.Gamma(tau, 2.0),
        "beta": dist.Beta(tau, 2 * tau),
    }
    terms = [sample(name, prior.expand([4])) for name, prior in priors.items()]
    observe(sum(terms) + sample("zero_sum", dist.ZeroSumNormal(tau, (4,))))


@expects("x")
def walks(mu, tau):
    observe(mu + sample("x", dist.GaussianRandomWalk(tau * np.array([1.0, 2.0]), 4)))


@expects("x")
def correlated(mu, tau):
    tril = tau * sample("correlation", dist.LKJCholesky(3))
    with numpyro.plate("groups", 4):
        x = sample("x", dist.MultivariateNormal(mu * np.ones(3), scale_tril=tril))
    observe(x.sum(-1))


def series(step, start, **settings):
    observe(scan(step, start, None, length=4, **settings)[1])


@expects("x")
def second_order_scan(mu, tau):
    def step(last, _):
        x = sample("x", dist.Normal(jnp.sin(last[0]) - 0.3 * last[1], tau + last[0] ** 2))
        return (x, last[0]), x

    series(step, (mu, mu))


@expects("level", "trend")
def coupled_scan(mu, tau):
    def step(last, _):
        with numpyro.plate("series", 2):
            level = sample("level", dist.Normal(last[0] + last[1], tau))
            trend = sample("trend", dist.LogNormal(0.1 * level, tau))
        return (level, trend), level.sum()

    series(step, (mu * jnp.ones(2), jnp.ones(2)))


@expects()
def reversed_scan(mu, tau):
    series(lambda last, _: (x := sample("x", dist.Normal(last, tau)), x), mu, reverse=True)


@expects()
def a_branch_in_a_scan(mu, tau):
    def step(last, _):
        draw = lambda loc: sample("x", dist.Normal(loc, tau))  # noqa: E731
        return (x := cond(last > 0, draw, lambda loc: draw(0 * loc), last)), x

    series(step, mu)


@expects()
def innovations_in_a_scan(mu, tau):
    series(lambda last, _: (x := last + tau * sample("x", dist.Normal()), x), mu)


@expects("x")
def enumerated_likelihood(mu, tau):
    with numpyro.plate("groups", 4):
        x = sample("x", dist.Normal(mu, tau))
        observe(x + sample("k", dist.Bernoulli(0.5), infer={"enumerate": "parallel"}))


@expects()
def enumerated_prior(mu, tau):
    with numpyro.plate("groups", 4):
        k = sample("k", dist.Bernoulli(0.5), infer={"enumerate": "parallel"})
        observe(sample("x", dist.Normal(mu * k, tau)))


@expects("x")
def in_a_branch(mu, tau):
    def branch(scale):
        return lambda _: sample("x", dist.Normal(mu, scale).expand([4]))

    observe(cond(mu > 0, branch(tau), branch(2 * tau), None))


@expects()
def truncated(mu, tau):
    observe_groups(sample("x", dist.TruncatedNormal(mu, tau, low=mu).expand([4]))[GROUP])


@expects()
def regression(mu, tau):
    sample("y", dist.Normal(mu + X @ standard(size=2), tau), obs=Y)


@jax.custom_vjp
def opaque_square(x):
    return jax.lax.while_loop(lambda c: c[0] < 1, lambda c: (1, c[1] ** 2), (0, x))[1]


opaque_square.defvjp(lambda x: (opaque_square(x), x), lambda x, g: (2 * x * g,))


@expects("x")
def own_derivative(mu, tau):
    observe(sample("x", dist.Normal(mu, opaque_square(tau)).expand([4])))


def hyperprior(mu, log_tau):
    return mu**2 / 50 + jnp.exp(2 * log_tau) / 2 - log_tau


def softplus_likelihood(x):
    return jnp.logaddexp(0, x[GROUP]).sum() - (GROUP % 2) @ x[GROUP]


PRIORS = {
    "a power": lambda x, m, t: (((x - m) / jnp.exp(t)) ** 2).sum() / 2 + 4 * t,
    "scipy's": lambda x, m, t: -norm.logpdf(x, m, jnp.exp(t)).sum(),
    "NumPyro's": lambda x, m, t: -dist.Normal(m, jnp.exp(t)).log_prob(x).sum(),
    "scaled after the sum": lambda x, m, t: jnp.square(m - x).sum() * jnp.exp(-2 * t) / 2 + 4 * t,
    "a product": lambda x, m, t: (0.5 * (x - m) * (x - m) / jnp.exp(2 * t)).sum() + 4 * t,
    "a dot": lambda x, m, t: (r := (x - m) * jnp.exp(-t)) @ r / 2 + 4 * t,
    "beside a masked term": lambda x, m, t: (
        jnp.where(GROUP[:4] > 9, (x + 999) ** 2, 0).sum() + PRIORS["a power"](x, m, t)
    ),
    "a float power": lambda x, m, t: ((x - m) ** 2.0 / (2 * jnp.exp(2 * t))).sum() + 4 * t,
}


def of_model(model):
    found = initialize_model(KEY, model)
    return found.potential_fn, found.param_info.z


def mapped_potential(potential, z, is_model, precision=None, linear=None):
    """Under a random surrogate, unless one is given. Every fifth element is left as written."""
    flat, unravel = ravel_pytree(z)
    rng, size = np.random.default_rng(0), flat.size
    random = np.where(np.arange(size) % 5 == 4, -1, rng.exponential(2, size)), rng.normal(size=size)
    fields = (*random, rng.uniform(0.2, 1, size))
    if precision is not None:
        fields = precision, linear, np.ones(size)
    surrogate = Surrogate(*(jnp.asarray(x, flat.dtype) for x in fields))
    structure = find_structure(potential, z, is_model)
    return MappedPotential(evaluator(lambda x: potential(unravel(x))), structure, surrogate)


def mapped_sites(structure, z):
    numbers = ravel_pytree(z)[1](jnp.arange(float(ravel_pytree(z)[0].size)))
    starts = {int(x.ravel()[0]): name for name, x in numbers.items()}
    stages = structure.stages if structure else ()
    return {starts[effect.part.start] for stage in stages for effect in stage.effects}


def assert_exact(mapped, size):
    @jax.jit
    def both_ways(position):
        point = mapped.evaluate(position)
        slope = jax.jacrev(lambda x: mapped.evaluate(x).potential)(position) if is_plain else None
        jacobian = jax.jacrev(mapped.latents)(position)
        return point, mapped.enter(*point.aux), jnp.linalg.slogdet(jacobian)[1], slope

    is_plain = size <= 8
    position = 0.5 * np.random.default_rng(1).normal(size=size)
    point, again, log_determinant, slope = jax.device_get(both_ways(position))
    assert np.isfinite(point.gradient).all() and abs(log_determinant) > 1e-3
    assert point.potential == pytest.approx(model_point(point).potential - log_determinant, 1e-9)
    for got, expected in zip(again[:3], point[:3], strict=True):
        np.testing.assert_allclose(got, expected, 1e-8, 1e-9)
    if is_plain:
        np.testing.assert_allclose(point.gradient, slope, 1e-8, 1e-9)


def assert_standard_normal(mapped, elements, size):
    """Given the other latents, the gradient of these elements is their position."""
    for position in np.random.default_rng(2).normal(size=(2, size)):
        gradient = jax.jit(mapped.evaluate)(position).gradient
        np.testing.assert_allclose(gradient[elements], position[elements], 1e-7)


@pytest.fixture
def float64():
    with jax.enable_x64(True):
        yield


@pytest.mark.full_but("centred", "non_centred")
@pytest.mark.parametrize("name", MODELS)
def test_the_map_of_a_model_is_a_bijection_with_its_jacobian(name, float64):
    model, effects = MODELS[name]
    potential, z = of_model(model)
    mapped = mapped_potential(potential, z, is_model=True)
    assert mapped_sites(mapped.structure, z) == effects
    if effects:
        assert_exact(mapped, ravel_pytree(z)[0].size)


@pytest.mark.full
@pytest.mark.parametrize("name", ["centred", "non_centred", "half_centred", "affine"])
def test_an_exact_surrogate_leaves_a_standard_normal_in_any_spelling(name, float64):
    potential, z = of_model(MODELS[name][0])
    # The view is the standardised residual, whose likelihood is a standard normal.
    mapped = mapped_potential(potential, z, True, np.ones(6), np.zeros(6))
    assert_standard_normal(mapped, slice(2, 6), 6)


@pytest.mark.full_but("scipy's-a vector")
@pytest.mark.parametrize("latents", ["a vector", "a list", "compiled"])
@pytest.mark.parametrize("spelling", PRIORS)
def test_the_prior_of_a_potential_is_found_however_it_is_spelled(spelling, latents, float64):
    def potential(z, weight=1.0):
        mu, log_tau, x = z if latents == "a list" else (z[0], z[-5], z[2:])
        prior = hyperprior(mu, log_tau) + PRIORS[spelling](x, mu, log_tau)
        return prior + (weight and softplus_likelihood(x))

    z = [jnp.zeros(()), jnp.zeros(()), jnp.zeros(4)] if latents == "a list" else jnp.zeros(6)
    wrap = jax.jit if latents == "compiled" else lambda function: function
    assert_exact(mapped := mapped_potential(wrap(potential), z, is_model=False), 6)
    prior_alone = evaluator(lambda x: potential(ravel_pytree(z)[1](x), weight=0))
    non_centred = Surrogate(jnp.zeros(6), jnp.zeros(6), jnp.ones(6))
    assert_standard_normal(
        MappedPotential(prior_alone, mapped.structure, non_centred), slice(2, 6), 6
    )


@pytest.mark.full
def test_a_non_centred_potential_gets_the_view_of_its_likelihood(float64):
    def potential(z):
        x = z[0] + jnp.exp(z[1]) * z[2:]
        return hyperprior(z[0], z[1]) + z[2:] @ z[2:] / 2 + jnp.cosh(x).sum()

    mapped = mapped_potential(potential, jnp.zeros(6), False, np.full(6, 1e12), 1e12 * np.arange(6))
    mu, log_tau, *raw = mapped.latents(jnp.array([0.3, -1, 0, 0, 0, 0]))
    np.testing.assert_allclose(mu + np.exp(log_tau) * np.array(raw), [2, 3, 4, 5], 1e-6)


@pytest.mark.parametrize("depth", [-10, -25])
def test_in_a_neck_that_float32_cannot_resolve_the_energy_and_the_position_are_kept(depth):
    def model():
        mu, tau = sample("mu", dist.Normal(1000, 1)), sample("tau", dist.LogNormal(depth, 1))
        sample("x", dist.Normal(mu, tau).expand([20]))

    potential, z = of_model(model)
    mapped = mapped_potential(potential, z, True, np.zeros(22), np.zeros(22))
    # A fitted κ of a normal prior is 1 only up to rounding.
    mapped = mapped._replace(
        surrogate=mapped.surrogate._replace(prior_weight=jnp.full(22, 1 - 1e-7))
    )
    noise = np.random.default_rng(0).normal(size=(8, 22)).astype(np.float32)
    positions = noise + np.float32([1000, depth, *[0] * 20])

    def there_and_back(position):
        point = mapped.evaluate(position)
        return point, mapped.enter(*point.aux)

    point, again = jax.jit(lambda x: jax.lax.map(there_and_back, x))(positions)
    assert np.std(point.potential - (noise**2).sum(1) / 2) < 1e-3
    assert np.std(model_point(point).potential - 20 * positions[:, 1] - (noise**2).sum(1) / 2) > 1
    np.testing.assert_allclose(again.position, positions, atol=1e-4)
    np.testing.assert_allclose(again.potential, point.potential, atol=1e-3)
    np.testing.assert_allclose(again.gradient, noise, atol=0.1)
