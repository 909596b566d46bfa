"""Write the fixtures of a release: stopped stores, pickles and the public signatures.

Run it once, with that release installed: python -m tools.pin_release tests/fixtures/VERSION
"""

import inspect
import json
import pickle
import shutil
import sys
import warnings
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np
from numpyro.infer.reparam import NeuTraReparam

import numpyro_lowmem as lowmem
from numpyro_lowmem._store import reading
from numpyro_lowmem._store.writer import DiskWriter
from tests.released import calls

HOME = Path("/tmp/numpyro-lowmem-fixtures")
"""A pickle holds the full path of its store. The tests put their own folder in place of this."""


def write_stopped_stores() -> None:
    def at_step(step: int) -> Any:
        return lambda progress: min(progress.num_steps) >= step

    moments = {"collect_fields": {"z.mean": "moments"}}
    calls.sample(store=HOME / "in-warmup.zarr", callback=at_step(8), **moments)
    calls.sample(store=HOME / "in-sampling.zarr", callback=at_step(20), **moments)
    calls.sample(calls.triangle, (), store=HOME / "triangle.zarr", callback=at_step(20))
    calls.fit(store=HOME / "fit.zarr", callback=lambda _: True, callback_every=10)

    commit = DiskWriter.commit

    def commit_two_blocks(self: Any, lane: int, record: Any) -> None:
        if record.count > 8:
            raise InterruptedError
        commit(self, lane, record)

    with mock.patch.object(DiskWriter, "commit", commit_two_blocks):
        try:
            calls.predictive(store=HOME / "prediction.zarr")(calls.KEY, calls.X)
        except InterruptedError:
            return
    raise AssertionError("the prediction was not stopped")


def things_to_pickle() -> dict[str, Any]:
    rules = {"z.mean": "recompute"}
    with lowmem.options(memory_budget="1GB"):
        in_memory = calls.sample(collect_fields={"z.mean": "moments"})
        stored = calls.sample(store=HOME / "whole.zarr", collect_fields=rules)
    for mcmc in (in_memory, stored):
        mcmc.post_warmup_state = mcmc.last_state
    with mock.patch.object(reading, "LOADED_SITE_BYTES", 0):  # so that small sites stay lazy
        run = lowmem.open_run(stored.path, model=calls.line, model_args=(calls.X, calls.Y))
        lazy = run.get_samples()
        temporary = calls.sample(memory_budget=1500)
        copied = temporary.get_samples()
    svi = calls.low_rank_svi()
    state, _ = svi.update(svi.init(calls.KEY, calls.X, calls.Y), calls.X, calls.Y)
    params = svi.get_params(state)
    predictive = calls.predictive(collect_fields={"y": "float16"}, memory_budget="1GB")
    predictive(calls.KEY, calls.X)
    (report := run.report(HOME / "report.html")).path.unlink()
    return {
        "mcmc-in-memory": in_memory,
        "mcmc-stored": stored,
        "mcmc-temporary": temporary,
        "samples-stored": lazy,
        "samples-temporary": copied,
        "svi": (svi, state),
        "others": {
            "run": run,
            "selection": run.select(sites="slope", chains=0),
            "report": report,
            "predictive": predictive,
            "moments": in_memory.get_moments(),
            "loo": lowmem.loo(calls.line, run, model_args=(calls.X, calls.Y)),
            "fit": calls.fit(),
            "forecast": predictive.forecast(calls.X),
            "timing": stored.timing,
            "callback": lowmem.until_converged(ess=10),
            "posterior": svi.guide.get_posterior(params),
            "neutra": NeuTraReparam(svi.guide, params),
            "collector": lowmem.SampleCollector(3, collect_fields={"x": "float16"}),
            "names": [getattr(lowmem, n) for n in lowmem.__all__ if n not in _NOT_BY_NAME],
        },
    }


_NOT_BY_NAME = ("__version__", "registry")


def public_signatures() -> dict[str, Any]:
    """For each public function, class and member, its parameters; `None` for an attribute."""

    def parameters(value: Any) -> list[list[str | None]] | None:
        if not callable(value) or (isinstance(value, type) and issubclass(value, BaseException)):
            return None
        return [
            [p.name, p.kind.name, None if p.default is p.empty else _default(p.default)]
            for p in inspect.signature(value).parameters.values()
        ]

    found = {}
    for name in lowmem.__all__:
        found[name] = parameters(value := getattr(lowmem, name))
        if isinstance(value, type):
            bases = (cls for cls in value.__mro__ if cls.__module__.startswith("numpyro_lowmem"))
            own = [member for cls in bases for member in vars(cls)]
            own += getattr(value, "__dataclass_fields__", {})
            for member in (member for member in own if not member.startswith("_")):
                found[f"{name}.{member}"] = parameters(getattr(value, member, None))
    return found


def _default(value: Any) -> str:
    return getattr(value, "__name__", None) or repr(value)


def main(folder: str) -> None:
    warnings.simplefilter("ignore")
    HOME.mkdir()
    write_stopped_stores()
    things = things_to_pickle()
    for name, thing in things.items():
        (HOME / f"{name}.pkl").write_bytes(pickle.dumps(thing))
    svi, state = things["svi"]
    expected = {
        "draws": calls.sample().get_samples(),
        "next loss": svi.update(state, calls.X, calls.Y)[1],
        "elpd": things["others"]["loo"].elpd,
    }
    plain = jax.tree.map(lambda x: np.asarray(x).tolist(), expected)
    (HOME / "expected.json").write_text(json.dumps(plain))
    lines = (f"{json.dumps(k)}: {json.dumps(v)}" for k, v in public_signatures().items())
    (HOME / "signatures.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    shutil.move(HOME, folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
