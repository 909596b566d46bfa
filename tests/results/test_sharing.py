"""A file for others has the observations, or what gives them away, only when that is asked."""

import json

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray
from numpyro.infer import BarkerMH

from numpyro_lowmem import BatchedPredictive, LowMemMCMC, concat, loo, open_run
from numpyro_lowmem._fingerprint import compare
from tests.support import KEY, assert_same_run

SALARIES = np.float32([31.0625, 42.1875, 99.3125])
BONUSES = [7.4375, 8.5625, 9.6875]
pytestmark = pytest.mark.filterwarnings("ignore:Pareto k")
FORMATS = pytest.mark.parametrize("name", ["copy.nc", "copy.zarr"])


def pay(salary, bonus, mask=None):
    mean = numpyro.sample("mean", dist.Normal(0, 100))
    with numpyro.plate("person", 3):
        numpyro.sample(
            "salary", dist.Normal(mean + np.float32(bonus), 30), obs=salary, obs_mask=mask
        )


def sampled(*args, **settings):
    size = {"num_warmup": 30, "num_samples": 40, "progress_bar": False}
    mcmc = LowMemMCMC(BarkerMH(pay), **size, **settings)
    mcmc.run(KEY, SALARIES, BONUSES, *args)
    return mcmc


@pytest.fixture(scope="module")
def private(tmp_path_factory):
    """Its store does not keep the data, but has a prediction that was given it, and LOO."""
    store = tmp_path_factory.mktemp("private") / "run.zarr"
    mcmc = sampled(store=store)
    BatchedPredictive(pay, mcmc, store=store)(KEY, None, BONUSES)
    for group, sites in {"given": ["salary"], "both": ["salary", "mean"]}.items():
        BatchedPredictive(pay, mcmc, store=store, group=group, return_sites=sites)(
            KEY, SALARIES, BONUSES
        )
    loo(pay, mcmc, model_args=(SALARIES, BONUSES), store=store)
    return mcmc


@pytest.fixture(scope="module")
def kept(tmp_path_factory):
    return sampled(store=tmp_path_factory.mktemp("kept") / "run.zarr", keep_observed=True)


def has_salary(path):
    files = [path] if path.is_file() else filter(lambda x: x.is_file(), path.rglob("*"))
    return any(SALARIES[0].tobytes() in file.read_bytes() for file in files)


def tree_at(path):
    return xarray.load_datatree(path) if path.suffix == ".nc" else open_run(path).to_datatree()


def derived(run):
    return run.select(draws=slice(9)), concat(
        [run.select(draws=slice(9)), run.select(draws=slice(9, 18))]
    )


@pytest.mark.full_but("copy.zarr")
@FORMATS
def test_a_run_that_has_its_model_shares_them_only_when_asked(name, private, tmp_path):
    path, whole = tmp_path / name, private.to_run()
    opened = open_run(private.path, model=pay, model_args=(SALARIES, BONUSES))
    for run in (whole, opened, *derived(whole)):
        run.save(path, "overwrite")
        assert not has_salary(path) and "observed_data" not in tree_at(path).children
        run.save(path, "overwrite", observed=True)
        assert has_salary(path)
        assert tree_at(path).observed_data["salary"].sel(person=1) == SALARIES[1]


@pytest.mark.full
@FORMATS
def test_a_store_that_keeps_them_shares_them_and_so_do_its_parts(name, kept, tmp_path):
    path, whole = tmp_path / name, open_run(kept.path)
    for run in (whole, *derived(whole)):
        for observed, expected in ((None, True), (False, False), (True, True)):
            run.save(path, "overwrite", observed=observed)
            assert has_salary(path) == ("observed_data" in tree_at(path).children) == expected


def test_predictions_that_repeat_them_and_pointwise_loo_count_as_them(private, tmp_path, capsys):
    run = open_run(private.path)
    run.save(tmp_path / "without")
    assert "'given', 'both/salary', 'loo-0' would give" in capsys.readouterr().err
    left = {
        name: list(x.get_samples()) for name, x in open_run(tmp_path / "without").groups.items()
    }
    assert left == {"posterior_predictive": ["salary"], "both": ["mean"]}
    private.to_run().save(tmp_path / "with", observed=True)
    copy = open_run(tmp_path / "with")
    assert set(copy.groups) == {*run.groups, "observed-data"}
    copy.save(tmp_path / "again", observed=False)
    assert not has_salary(tmp_path / "again")
    with pytest.raises(ValueError, match="gives the observations away"):
        run.groups["given"].select(chains=0).save(tmp_path / "given")


@pytest.mark.full
@FORMATS
def test_a_partly_observed_site_counts_as_them(name, masked, tmp_path):
    masked.save(path := tmp_path / name)
    assert not has_salary(path) and set(tree_at(path).posterior) == {"mean", "salary_unobserved"}
    masked.save(path, "overwrite", observed=True)
    assert (tree_at(path).posterior["salary"][..., 0] == SALARIES[0]).all()


@pytest.fixture(scope="module")
def masked():
    return sampled(np.array([True, True, False])).to_run()


@pytest.mark.full
def test_a_prediction_under_a_mask_is_left_out_only_if_it_was_given_them(masked, tmp_path):
    for name, salaries in {"given": SALARIES, "drawn": None}.items():
        predictive = BatchedPredictive(
            pay, masked, return_sites=["salary", "mean"], store=tmp_path / name
        )
        predictive(KEY, salaries, BONUSES, np.array([True, True, False]))
        open_run(tmp_path / name).save(copy := tmp_path / f"{name}.zarr")
        assert ("salary" in open_run(copy).get_samples()) == (salaries is None)


def test_asking_for_what_a_run_lacks_is_refused_before_anything_is_written(kept, tmp_path):
    with pytest.raises(ValueError, match="does not have them"):
        kept.to_run().map(dict).save(tmp_path / "copy.zarr", observed=True)
    with pytest.raises(TypeError, match="True, False or None"):
        kept.to_run().save(tmp_path / "copy.nc", observed="no")
    assert not list(tmp_path.iterdir())


def test_a_copy_has_only_hashes_of_the_data_and_still_knows_its_model(private, store, monkeypatch):
    def floats(path):
        found = []
        json.loads(text := path.read_text(), parse_float=found.append)
        return found + [x for x in BONUSES if str(x) in text]

    def opened(model, salaries=SALARIES):
        return open_run(store, model=model, model_args=(salaries, BONUSES))

    def edited(salary, bonus):
        pay(salary, [2 * x for x in bonus])

    open_run(private.path).save(store)
    assert floats(private.path / ".lowmem/draws/manifest.json")
    for manifest in store.rglob("manifest.json"):
        assert set(floats(manifest)) <= {"0.0001", "0.01"}  # tolerances
    assert_same_run(opened(pay), private)
    for wrong in ((edited,), (pay, -SALARIES)):
        with pytest.raises(ValueError, match="not the model and data"):
            opened(*wrong)
    conditions = compare.tracing_conditions
    monkeypatch.setattr(compare, "tracing_conditions", lambda d: conditions(d) | {"jax": "9"})
    assert_same_run(opened(pay), private)
    with pytest.raises(ValueError, match="cannot be checked"):
        opened(edited)
