"""`AutoLowRank` against a dense float64 Gaussian and against the stock guide."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import infer
from numpyro.infer.autoguide import AutoLowRankMultivariateNormal
from numpyro.infer.reparam import NeuTraReparam
from scipy import stats

from numpyro_lowmem import AutoLowRank, LowMemMCMC, LowMemSVI, LowMemWarning, factored_adam, options
from numpyro_lowmem._lowrank.gaussian import LowRankAffine, ScaledLowRankNormal
from numpyro_lowmem._svi.low_rank_guide import default_rank
from tests.support import KEY, regression

# The dimension, the rank, the size of the factor, and the decades that the scales span.
CASES = [(7, 1, 1, 0), (7, 3, 30, 1), (7, 7, 1, 1), (7, 11, 1, 1), (7, 3, 0, 1), (7, 3, 1, 8)]


def random_gaussian(seed, dim, rank, size, decades):
    rng = np.random.default_rng(seed)
    scale = 10 ** rng.uniform(-decades / 2, decades / 2, dim)
    return rng.normal(size=dim) * scale, size * rng.normal(size=(dim, rank)), scale


def dense_log_prob(x, loc, factor, scale):
    whitened = jnp.eye(len(loc)) + factor @ factor.T
    return (
        jax.scipy.stats.multivariate_normal.logpdf((x - loc) / scale, 0 * loc, whitened)
        - jnp.log(scale).sum()
    )


def our_log_prob(x, *parts):
    return ScaledLowRankNormal(*parts).log_prob(x)


def stock_log_prob(x, loc, factor, scale):
    return dist.LowRankMultivariateNormal(loc, factor * scale[:, None], scale**2).log_prob(x)


GRADIENTS = [
    jax.jit(jax.value_and_grad(f, (0, 1, 2, 3)))
    for f in (our_log_prob, dense_log_prob, stock_log_prob)
]


@pytest.mark.full_but("(7, 3, 0, 1)")
@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_density_its_gradients_and_the_moments_are_the_dense_gaussians(case):
    for seed in range(5):
        loc, factor, scale = parts = random_gaussian(seed, *case)
        whitened = np.eye(len(loc)) + factor @ factor.T
        with jax.enable_x64():
            ours = ScaledLowRankNormal(*parts)
            x = np.asarray(ours.sample(jax.random.key(seed)))
            mine, *others = (jax.tree.leaves(jax.device_get(f(x, *parts))) for f in GRADIENTS)
            for other in others:
                for a, b in zip(mine, other, strict=True):
                    np.testing.assert_allclose(a, b, rtol=1e-7, atol=1e-9 * np.abs(b).max() + 1e-12)
            np.testing.assert_allclose(ours.variance, np.diag(whitened) * scale**2)
            entropy = stats.multivariate_normal(cov=whitened).entropy() + np.log(scale).sum()
            np.testing.assert_allclose(ours.entropy(), entropy)
            outer = np.outer(scale, scale)
            np.testing.assert_allclose(ours.covariance_matrix / outer, whitened, atol=1e-9)
            np.testing.assert_allclose(
                ours.precision_matrix * outer, np.linalg.inv(whitened), atol=1e-9
            )

            transform = LowRankAffine(*map(jnp.asarray, parts))
            root = np.asarray((transform(np.eye(len(loc))) - loc) / scale)
            np.testing.assert_allclose(root.T @ root, whitened, atol=1e-8)
            pushed = dist.TransformedDistribution(dist.Normal(0 * loc).to_event(1), transform)
            np.testing.assert_allclose(pushed.log_prob(x), mine[0], rtol=1e-8)


@pytest.mark.full
def test_second_derivatives_are_right_too():
    with jax.enable_x64():
        loc, factor, scale = random_gaussian(0, 4, 2, 1, 1)
        ours, dense = (
            jax.jit(jax.hessian(f, 2))(loc + 1, loc, factor, scale)
            for f in (our_log_prob, dense_log_prob)
        )
        np.testing.assert_allclose(ours, dense, atol=1e-9)


@pytest.mark.full
@pytest.mark.parametrize("parallel", [False, True])
def test_float32_holds_at_two_million_latents(parallel):
    rng, dim = np.random.default_rng(0), 2_000_000
    factor = (
        rng.standard_normal((dim, 1 if parallel else 4), np.float32).repeat(4 if parallel else 1, 1)
        * 3
    )
    gaussian = ScaledLowRankNormal(jnp.zeros(dim), factor, jnp.ones(dim))
    x = np.asarray(gaussian.sample(KEY), float)
    wide = factor.astype(float)
    capacitance, shared = np.eye(4) + wide.T @ wide, wide.T @ x
    distance = x @ x - shared @ np.linalg.solve(capacitance, shared)
    exact = -(distance + np.linalg.slogdet(capacitance)[1] + dim * np.log(2 * np.pi)) / 2
    assert float(gaussian.log_prob(x)) == pytest.approx(exact, rel=1e-5)


def fitted(guide_class, elbo=None, svi_class=infer.SVI):
    guide = guide_class(regression, rank=2)
    svi = svi_class(regression, guide, numpyro.optim.Adam(0.05), elbo or infer.Trace_ELBO())
    return guide, svi.run(KEY, 30, progress_bar=False)


def assert_close(ours, theirs, rtol=2e-4):
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol, rtol), ours, theirs)


@pytest.mark.full_but("TraceEnum_ELBO")
@pytest.mark.parametrize(
    "elbo",
    [
        infer.Trace_ELBO(3),
        infer.Trace_ELBO(2, vectorize_particles=False),
        infer.TraceMeanField_ELBO(),
        infer.TraceGraph_ELBO(),
        infer.TraceEnum_ELBO(),
        infer.RenyiELBO(num_particles=3),
    ],
    ids=lambda elbo: type(elbo).__name__,
)
def test_with_stock_svi_and_each_elbo_it_fits_as_the_stock_guide_does(elbo):
    try:
        _, stock = fitted(AutoLowRankMultivariateNormal, elbo)
    except AssertionError as error:
        if numpyro.__version__ < "0.22" and "length mismatch" in str(error):
            pytest.skip("stock 0.21 cannot track provenance on this JAX")
        raise
    _, ours = fitted(AutoLowRank, elbo)
    assert_close((ours.losses, ours.params), (stock.losses, stock.params), 1e-3)


@pytest.mark.full
def test_params_move_both_ways_and_mean_the_same():
    (ours, _), (stock, result) = (
        fitted(cls) for cls in (AutoLowRank, AutoLowRankMultivariateNormal)
    )
    for use in (
        lambda guide: guide.median(result.params),
        lambda guide: guide.quantiles(result.params, [0.025, 0.5, 0.9]),
        lambda guide: guide.sample_posterior(KEY, result.params, sample_shape=(2, 3)),
        lambda guide: guide.get_posterior(result.params).covariance_matrix,
    ):
        assert_close(use(pickle.loads(pickle.dumps(ours))), use(stock))


@pytest.mark.full
def test_nothing_is_larger_than_the_factor_and_nothing_scales_it():
    dim, rank = 500, 3

    def model():
        numpyro.sample("x", dist.Normal().expand([dim]))

    guide = AutoLowRank(model, rank=rank)
    svi = LowMemSVI(model, guide, factored_adam(0.1), infer.Trace_ELBO())
    params = svi.get_params(svi.init(KEY))

    def everything(params):
        transform = guide.get_transform(params)
        return (
            infer.Trace_ELBO().loss(KEY, params, model, guide),
            guide.quantiles(params, [0.1]),
            guide.sample_posterior(KEY, params),
            transform.inv(transform(guide.get_base_dist().sample(KEY))),
        )

    text = jax.jit(everything).lower(params).as_text()
    assert f"{dim}x{dim}" not in text
    assert not [
        line for line in text.splitlines() if "multiply" in line and f"{dim}x{rank}x" in line
    ]


@pytest.mark.full
def test_neutra_samples_the_right_posterior():
    covariance = np.array([[2, 1.3, 0], [1.3, 1, 0], [0, 0, 0.01]])

    def model():
        numpyro.sample("x", dist.MultivariateNormal(jnp.arange(3.0), covariance))

    guide = AutoLowRank(model, rank=1)
    svi = LowMemSVI(model, guide, factored_adam(0.02), infer.Trace_ELBO())
    neutra = NeuTraReparam(guide, svi.run(KEY, 2000).params)
    mcmc = LowMemMCMC(infer.NUTS(neutra.reparam(model)), num_warmup=300, num_samples=5000)
    mcmc.run(KEY)
    x = neutra.transform_sample(mcmc.get_samples()["auto_shared_latent"])["x"]
    np.testing.assert_allclose(x.mean(0), [0, 1, 2], atol=0.1)
    np.testing.assert_allclose(np.cov(x.T), covariance, rtol=0.15, atol=0.01)


def test_the_default_rank_is_stocks_up_to_256_mib():
    assert default_rank(100_000, 4) == 316
    with pytest.warns(LowMemWarning, match=r"1483.*12\.1 GiB.*rank 30 \(251\.6 MiB\).*rank_for"):
        assert default_rank(2_198_596, 4) == 30


@pytest.mark.full
def test_a_rank_that_cannot_fit_is_refused_with_one_that_can():
    """The latents are many, so that the arrays of rank × rank are a small share."""

    def model():
        numpyro.sample("x", dist.Normal().expand([200_000]))

    def init(rank, optimiser):
        with options(memory_budget="200MB"):
            return LowMemSVI(
                model, AutoLowRank(model, rank=rank), optimiser, infer.Trace_ELBO()
            ).init(KEY)

    most = AutoLowRank.rank_for(200_000, "200MB", factors=3)
    with pytest.raises(MemoryError, match=f"largest rank that would fit is {most}\\."):
        init(10**9, numpyro.optim.Adam(0.1))
    init(most, numpyro.optim.Adam(0.1))
    state = init(3 * most, factored_adam(0.1))
    assert sum(leaf.size for leaf in jax.tree.leaves(state)) < 1.05 * 200_000 * 3 * most
    with pytest.raises(ValueError, match="No rank fits"):
        AutoLowRank.rank_for(10**6, "1MB")


def test_local_latents_are_refused_with_a_guide_that_can_fit_them():
    def model():
        with numpyro.plate("rows", 10, subsample_size=3):
            numpyro.sample("z", dist.Normal())

    with pytest.raises(ValueError, match="AutoNormal with create_plates"):
        LowMemSVI(model, AutoLowRank(model), factored_adam(0.1), infer.Trace_ELBO()).init(KEY)
