import numpy as np
import pytest

from numpyro_lowmem import options
from numpyro_lowmem._runtime import budget
from numpyro_lowmem._runtime.options import format_bytes, parse_bytes


@pytest.mark.parametrize(
    "typed, meant",
    [
        ("2GB", 2 * 10**9),
        ("2 gb", 2 * 10**9),
        (" 1.5GiB ", 3 * 2**29),
        ("512m", 2**29),
        ("4Gi", 2**32),
        ("2e9", 2 * 10**9),
        (".5 kB", 500),
        ("1_000 bytes", 1000),
        (2e9, 2 * 10**9),
        (np.int64(4096), 4096),
    ],
)
def test_budgets_are_read_as_people_type_them(typed, meant):
    assert parse_bytes(typed) == meant


@pytest.mark.parametrize(
    "typed", ["", "lots", "1,5GB", "2 GBs", "-1GB", 0, -5, True, np.nan, np.inf]
)
def test_a_budget_that_cannot_be_read_gets_examples(typed):
    with pytest.raises(ValueError, match='such as "2GB"'):
        parse_bytes(typed)


def test_sizes_are_written_in_the_unit_that_suits():
    assert [format_bytes(n) for n in (12, 2048, 64e9)] == ["12 B", "2.0 KiB", "59.6 GiB"]


def test_an_argument_beats_an_inner_option_beats_an_outer_one():
    with options(memory_budget="1GB"):
        with options(store_dir="."):
            assert budget.Budget.of(None).nbytes == 10**9
        with options(memory_budget="1MB"):
            assert (budget.Budget.of(None).nbytes, budget.Budget.of(5).nbytes) == (10**6, 5)
    assert 0 < budget.Budget.of(None).nbytes < budget.available_memory()
