import numpy as np
import pytest
from numpyro import diagnostics as stock

from numpyro_lowmem._diagnostics.printing import print_summary
from numpyro_lowmem._diagnostics.summary import summary

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture
def printed(capsys):
    def run(function, *args, **kwargs):
        function(*args, **kwargs)
        return capsys.readouterr().out

    return run


@pytest.fixture
def x():
    return np.random.default_rng(0).normal(size=(4, 50, 12, 3))


@pytest.mark.parametrize("grouped", [True, False])
@pytest.mark.parametrize(
    "tree",
    [
        lambda x: {"z": x, "a": x[..., 0, 0], "count": (5 * x[..., 0]).astype(int)},
        lambda x: {"a_scalar_with_a_long_name": 1e9 * x[..., 0, 0]},
        lambda x: [x[..., 0], x],
        lambda x: {},
    ],
)
def test_the_table_is_numpyros_byte_for_byte(tree, grouped, x, printed):
    samples = tree(x if grouped else x[0])
    expected = printed(stock.print_summary, samples, 0.5, grouped)
    assert printed(print_summary, samples, 0.5, grouped) == expected


@pytest.mark.parametrize("budget", [1, None])
def test_a_long_site_shows_its_first_rows_and_its_worst(budget, x, printed, stored):
    x[0, :, 7, 2] += 3
    x[..., 9, 1] = 1
    full = printed(print_summary, {"x": x}, max_rows=None).splitlines()
    lazy, source = stored(x, (1, 10, 5, 2))
    lines = printed(print_summary, {"x": lazy}, max_rows=35, memory_budget=budget).splitlines()
    worst = {name: column[7, 2] for name, column in summary({"x": x})["x"].items()}
    assert lines[:12] == full[:12]
    assert lines[12:] == [
        f"... x has 36 elements: worst r_hat {worst['r_hat']:.2f} at x[7,2], "
        f"worst n_eff {worst['n_eff']:.2f} at x[7,2], 1 constant or not finite. "
        "For every row, pass max_rows=None or use summary().",
        "",
    ]
    assert budget or source.bytes_read == x.nbytes


def test_a_site_at_the_limit_is_printed_whole(x, printed):
    assert printed(print_summary, {"x": x}, max_rows=36) == printed(stock.print_summary, {"x": x})


def test_a_long_constant_site_has_no_worst(printed):
    text = printed(print_summary, {"x": np.ones((2, 10, 1001))})
    assert "x has 1,001 elements: 1,001 constant or not finite." in text


def test_rank_statistics_get_aligned_columns(x, printed):
    lines = printed(print_summary, {"x": x}, rank_normalized=True, max_rows=20).splitlines()
    assert lines[1].split()[-3:] == ["r_hat_rank", "ess_bulk", "ess_tail"]
    assert len({len(line) for line in lines[1:12]}) == 1
    assert "worst ess_tail" in lines[12]


def test_bad_input_prints_nothing(x, capsys):
    with pytest.raises(ValueError, match="max_rows"):
        print_summary({"x": x}, max_rows=-1)
    with pytest.raises(ValueError, match="unequal"):
        print_summary({"x": x, "y": x[:, 1:]})
    assert capsys.readouterr().out == ""
