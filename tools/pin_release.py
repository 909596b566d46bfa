"""Write the fixtures of a release: stopped stores, pickles and the public signatures.

Run it with that release installed: python -m tools.pin_release tests/fixtures/VERSION
It adds what the folder lacks, and replaces nothing.
"""

import inspect
import json
import pickle
import re
import shutil
import sys
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np
from numpyro.infer.reparam import NeuTraReparam

import numpyro_lowmem as lowmem
from numpyro_lowmem._store import host
from numpyro_lowmem._store.writer import DiskWriter
from tests.released import calls

HOME = Path("/tmp/numpyro-lowmem-fixtures")
"""A pickle holds the full path of its store. The tests put their own folder in place of this."""


def at_step(step: int) -> Callable[[Any], bool]:
    return lambda progress: min(progress.num_steps) >= step


def stop_after(draws: int, call: Callable[[], object]) -> None:
    """Make a call that takes no callback, and end it once its last chain has some draws."""
    commit = DiskWriter.commit

    def commit_some(self: Any, lane: int, record: Any) -> None:
        if lane == self.table.layout.num_chains - 1 and record.count > draws:
            raise InterruptedError
        commit(self, lane, record)

    with mock.patch.object(DiskWriter, "commit", commit_some):
        try:
            call()
        except InterruptedError:
            return
    raise AssertionError("the call was not stopped")


_MOMENTS = {"collect_fields": {"z.mean": "moments"}}
_TEN_STEPS = {"callback": lambda _: True, "callback_every": 10}

STOPPED: dict[str, Callable[[Path], object]] = {
    "in-warmup": lambda store: calls.sample(store=store, callback=at_step(8), **_MOMENTS),
    "in-sampling": lambda store: calls.sample(store=store, callback=at_step(20), **_MOMENTS),
    "triangle": lambda store: calls.sample(calls.triangle, (), store=store, callback=at_step(20)),
    "fit": lambda store: calls.fit(store=store, **_TEN_STEPS),
    "prediction": lambda store: stop_after(
        8, lambda: calls.predictive(store=store)(calls.KEY, calls.X)
    ),
    "products": lambda store: calls.sample(calls.plane, store=store, callback=at_step(20)),
    "low-rank-in-warmup": lambda store: calls.sample_low_rank(store=store, callback=at_step(24)),
    "low-rank-in-sampling": lambda store: calls.sample_low_rank(store=store, callback=at_step(48)),
    "low-rank-groups": lambda store: calls.sample_groups(store=store, callback=at_step(8)),
    "chunked-run": lambda store: calls.sample(calls.in_chunks(), store=store, callback=at_step(20)),
    "chunked-prediction": lambda store: stop_after(8, lambda: calls.predict_in_chunks(store=store)),
    "low-rank-fit": lambda store: calls.fit_low_rank(store=store, **_TEN_STEPS),
    "map": lambda store: stop_after(8, partial(calls.map_draws, mapped_by(store), store=store)),
}
"""For each store, what writes it at a path and stops part of the way."""


def mapped_by(store: Path) -> Path:
    """The run whose draws a stored map reads. It lies beside the map."""
    if not (source := store.with_name("mapped.zarr")).exists():
        calls.sample(store=source, collect_fields={"z.mean": False})
    return source


def later_things_to_pickle() -> dict[str, Any]:
    """What release 0.2.0 added."""
    mcmc = calls.sample_low_rank()
    mcmc.post_warmup_state = mcmc.last_state
    return {
        "low-rank-kernel": mcmc.sampler,
        "low-rank-mcmc": mcmc,
        "chunked-model": calls.in_chunks(),
        "lazy-expression": lazy_expression(),
    }


def lazy_expression() -> Any:
    draws = lowmem.open_run(mapped_by(HOME / "map.zarr")).get_samples(lazy=True)
    return (np.exp(draws["slope"] / 2) - draws["noise"])[:, None] @ np.float32([[1, 2]])


def things_to_pickle() -> dict[str, Any]:
    rules = {"z.mean": "recompute"}
    with lowmem.options(memory_budget="1GB"):
        in_memory = calls.sample(collect_fields={"z.mean": "moments"})
        stored = calls.sample(store=HOME / "whole.zarr", collect_fields=rules)
    for mcmc in (in_memory, stored):
        mcmc.post_warmup_state = mcmc.last_state
    with mock.patch.object(host, "LOADED_SITE_BYTES", 0):  # so that small sites stay lazy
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


def documented_names() -> list[str]:
    """What the API reference shows. `Name()` stands for a call of that class or function."""
    pages = (Path(lowmem.__file__).parents[1] / "docs" / "api").glob("*.md")
    text, names = "".join(page.read_text() for page in sorted(pages)), ["__version__"]
    entry = r"^\.\. (?:auto(?:class|function|exception)|data):: (\w+)(\(\))?\n((?:   :.*\n)*)"
    signatures = public_signatures()
    for name, hides_constructor, flags in re.findall(entry, text, re.MULTILINE):
        value = getattr(lowmem, name)
        names += [name] if hides_constructor or signatures[name] is None else [name, f"{name}()"]
        own = {*getattr(value, "__dict__", ()), *getattr(value, "__dataclass_fields__", ())}
        for full in signatures if ":members:" in flags else ():
            owner, _, member = full.partition(".")
            if owner != name or not member or not (member in own or ":inherited-" in flags):
                continue
            if ":meta private:" not in (getattr(value, member, None).__doc__ or ""):
                names += [full] if signatures[full] is None else [full, f"{full}()"]
    return names


def _default(value: Any) -> str:
    return getattr(value, "__name__", None) or repr(value)


def main(folder: str) -> None:
    warnings.simplefilter("ignore")
    HOME.mkdir()
    for name, write in STOPPED.items():
        write(HOME / f"{name}.zarr")
    things = things_to_pickle() | later_things_to_pickle()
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
    (HOME / "documented.json").write_text(json.dumps(documented_names(), indent=0) + "\n")
    Path(folder).mkdir(exist_ok=True)
    for made in HOME.iterdir():
        if not (kept := Path(folder, made.name)).exists():
            shutil.move(made, kept)
    shutil.rmtree(HOME)


if __name__ == "__main__":
    main(*sys.argv[1:])
