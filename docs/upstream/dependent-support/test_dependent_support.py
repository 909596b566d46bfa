import jax
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.distributions import constraints
from numpyro.infer.util import initialize_model

PRIORS = {
    "improper": lambda top: dist.ImproperUniform(constraints.interval(0, top), (), ()),
    "to_event": lambda top: dist.Uniform(0, top).expand([2]).to_event(),
    "upper bound": lambda top: dist.ImproperUniform(constraints.less_than(top), (), ()),
}


@pytest.mark.parametrize("prior", PRIORS)
def test_a_draw_lies_below_the_bound_that_was_drawn_with_it(prior):
    def model():
        numpyro.sample("b", PRIORS[prior](numpyro.sample("top", dist.LogNormal())))

    info = initialize_model(jax.random.key(0), model)
    free = info.param_info.z
    low, high = (info.postprocess_fn({**free, "top": x}) for x in (-3.0, 3.0))
    assert (low["b"] < low["top"]).all() and (high["b"] > low["b"]).all()
