"""`options(store=...)`: a script that names no store goes on where it was killed."""

import os
import pickle
import runpy

import jax
import numpy as np
import numpyro
import pytest
from numpyro.infer import MCMC, SVI, Trace_ELBO
from numpyro.infer.autoguide import AutoNormal

from numpyro_lowmem import BatchedPredictive, LowMemSVI, ResumeError, open_run, options
from numpyro_lowmem._cli import main
from tests import processes
from tests.support import KEY, assert_same_run, regression, walk, walk_start

SCRIPT = """
import jax, numpy as np, numpyro
from numpyro.infer import MCMC, SVI, Predictive, Trace_ELBO, autoguide
from tests.support import KEY, X, regression, walk

guide = autoguide.AutoNormal(regression)
svi = SVI(regression, guide, numpyro.optim.Adam(0.05), Trace_ELBO())
params = svi.run(KEY, 20, progress_bar=False).params
print("result", np.round(params["beta_auto_loc"], 3))
draws = walk(MCMC, size=2).get_samples()
print("result", draws["a"][-1])
print("result", Predictive(regression, {"beta": draws["a"]})(KEY, X, None)["y"][-1])
"""


@pytest.mark.full
def test_an_unedited_script_that_is_killed_prints_what_stock_prints(tmp_path, capsys):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    line = ["run", "--store", str(runs := tmp_path / "runs"), "--if-exists", "resume", str(script)]
    names = ["000-fit.zarr", "001-mcmc.zarr", "002-prediction.zarr"]
    with processes.Child(main, line) as child:
        child.wait_until(lambda: open_run(runs / names[1]))
    first = open_run(runs / names[0]).timing
    printed = [x for x in processes.run(main, line).splitlines() if x.startswith("result")]
    runpy.run_path(str(script))
    assert printed == [x for x in capsys.readouterr().out.splitlines() if x.startswith("result")]
    assert len(printed) == 3 and sorted(os.listdir(runs)) == names
    assert open_run(runs / names[0]).timing == first


def test_calls_take_stores_in_order_and_a_scripts_own_keep_their_rules(tmp_path):
    def script(if_exists, seed=1):
        with options(store=tmp_path / "runs", if_exists=if_exists):
            mcmc = walk(run=False)
            mcmc.warmup(KEY, init_params=walk_start())
            predictive = BatchedPredictive(regression, num_samples=3)
            jax.eval_shape(predictive, KEY)
            mcmc.run(jax.random.key(seed))
        return mcmc

    stock = walk(MCMC, run=False)
    stock.warmup(KEY, init_params=walk_start())
    stock.run(jax.random.key(1))
    assert script("error").path.name == "001-mcmc.zarr"
    with pytest.raises(FileExistsError, match="--if-exists resume"):
        script(None)
    with pytest.raises(ResumeError, match="set its seed"):
        script("resume", seed=2)
    assert_same_run(again := script("resume"), stock)
    assert again.timing.steps == 0

    loaded = pickle.loads(pickle.dumps(again))
    loaded.run(KEY)
    assert loaded.path is None
    elsewhere = options(store=tmp_path / "other", if_exists="overwrite")
    with elsewhere, pytest.raises(FileExistsError, match="already holds"):
        walk(store=again.path)
    with options(store=again.path), pytest.raises(FileExistsError, match="is a store itself"):
        walk()


@pytest.mark.full
def test_a_run_of_svi_is_known_by_the_state_that_it_starts_from(tmp_path):
    parts = (regression, AutoNormal(regression), numpyro.optim.Adam(0.05), Trace_ELBO())
    stock = SVI(*parts)
    state = stock.init(KEY)
    expected = stock.run(KEY, 20, init_state=state, progress_bar=False)
    (svi := LowMemSVI(*parts)).init(KEY)
    for steps in (8, 20):
        with options(store=tmp_path, if_exists="resume"):
            found = svi.run(KEY, steps, init_state=state)
    assert svi.timing.steps == 12
    np.testing.assert_allclose(found.losses, expected.losses, 1e-4)
    with (
        options(store=tmp_path, if_exists="resume"),
        pytest.raises(ResumeError, match="init_state"),
    ):
        svi.run(KEY, 20, init_state=state._replace(rng_key=jax.random.key(1)))
