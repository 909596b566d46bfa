"""The draws have the right distribution, by checks that catch a planted fault."""

import pytest

from benchmarks.exactness import JACOBIAN_FAULT, TARGETS, calibration, planted, stationary, worst
from numpyro_lowmem._kernels.trajectory import SKETCH_SIZE

SIZES = {"few latents": (3, 60_000), "eight times the sketch": (8 * SKETCH_SIZE, 100)}


@pytest.mark.full_but("Gaussian-few latents")
@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("target", TARGETS)
def test_chains_that_start_from_exact_draws_stay_exact(target, size):
    assert worst(stationary(target, *SIZES[size])) < 4


@pytest.mark.full
@pytest.mark.parametrize(
    ("fault", "size"),
    [
        ("a U-turn test of one end", "few latents"),
        ("a kinetic energy 10% too small", "eight times the sketch"),
    ],
)
def test_a_planted_fault_is_caught(fault, size):
    with planted(fault):
        assert worst(stationary("skewed", *SIZES[size])) > 5


@pytest.mark.full
@pytest.mark.parametrize("centred", [False, True], ids=["non-centred", "centred"])
def test_a_hierarchical_model_is_calibrated(centred):
    assert worst(calibration(300, centred=centred)) < 4


@pytest.mark.full
def test_a_fault_in_the_jacobian_of_the_map_is_caught():
    with planted(JACOBIAN_FAULT):
        assert worst(calibration(300, centred=True)) > 5


@pytest.mark.full
def test_a_fault_that_is_never_traced_is_an_error():
    with pytest.raises(AssertionError, match="never took effect"), planted(JACOBIAN_FAULT):
        pass
