"""Programs as they are lowered for CUDA, where each conditional and loop turn has a cost."""

import re

import jax
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import NUTS, Trace_ELBO
from numpyro.infer.util import log_density

from examples import crowd
from numpyro_lowmem import AutoLowRank, LowMemSVI, LowRankNUTS, chunked, factored_adam
from numpyro_lowmem._svi import loop
from tests.support import KEY


def loop_turns(text):
    """The turns of each loop in a lowered program."""
    conditions = re.findall(r"cond \{(.*?)\} do", text, re.DOTALL)
    return [int(n) for condition in conditions for n in re.findall(r"dense<(\d+)>", condition)]


def conditionals(text):
    """Those that test a value. A choice of platform is a constant, and XLA drops it."""
    return len(re.findall(r'tensor<i1>\) -> tensor<i32>\n.*"stablehlo.case"', text))


@pytest.mark.full
@pytest.mark.parametrize("optimiser", [numpyro.optim.Adam, factored_adam])
def test_a_low_rank_step_for_cuda_has_few_turns(optimiser, monkeypatch):
    class Lowered(Exception):
        pass

    def lower(function, *examples, **_):
        traced = jax.jit(function).trace(*examples)
        raise Lowered(*(traced.lower(lowering_platforms=(p,)).as_text() for p in ("cuda", "cpu")))

    def model():
        numpyro.sample("x", dist.Normal().expand([1_000_000]))

    monkeypatch.setattr(loop, "compile_for", lower)
    with pytest.raises(Lowered) as caught:
        LowMemSVI(model, AutoLowRank(model, rank=1000), optimiser(0.01), Trace_ELBO()).forecast()
    # The first loop is over the steps.
    cuda, cpu = (text.partition("} do")[2] for text in caught.value.args)
    assert conditionals(cuda) == 1  # it makes the host wait, in each turn
    assert 32 <= sum(loop_turns(cuda)) <= 100 and sum(loop_turns(cpu)) > 2500


def for_cuda(function, *examples):
    return jax.jit(function).trace(*examples).lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.full
def test_a_step_of_low_rank_nuts_has_fewer_conditionals_than_stocks():
    def model():
        numpyro.sample("x", dist.Normal().expand([100_000]))

    def count(kernel):
        state = kernel.init(KEY, 0, None, (), {})
        return conditionals(for_cuda(lambda state: kernel.sample(state, (), {}), state))

    assert count(LowRankNUTS(model)) == 2 < count(NUTS(model))


def test_a_chunked_gradient_has_few_turns_and_no_conditional(accelerator):
    model, rows = chunked(crowd.model, rows=("x", "y")), 2_000_000
    shapes = [
        ((crowd.FEATURES, crowd.CLASSES), "f4"),
        ((rows, crowd.FEATURES), "f4"),
        ((rows,), "i4"),
    ]
    gradient = jax.grad(lambda w, x, y: log_density(model, (x, y), {}, {"weights": w})[0])
    text = for_cuda(gradient, *(jax.ShapeDtypeStruct(*shape) for shape in shapes))
    assert conditionals(text) == 0 and loop_turns(text) == [rows // 2**16]
