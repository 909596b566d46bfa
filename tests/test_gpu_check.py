"""The GPU check still runs, on the stand-in, and a failure costs only its own figures."""

import json
import os
import time

import jax
import pytest

from benchmarks import gpu, gpu_jobs
from benchmarks.gpu_parts import PARTS
from benchmarks.gpu_session import GpuSession
from benchmarks.harness import Result, Session

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="the check itself runs here")


def records(folder):
    return [json.loads(line) for line in (folder / "gpu.jsonl").read_text().splitlines()]


@pytest.fixture
def once_for_each_job(tmp_path, monkeypatch):
    """Only ours runs, in this process: compiling every contender takes minutes."""
    found = {}

    def run(session, function, settings):
        name = settings.get("job")
        if name not in found:
            if settings.get("who"):
                settings = settings | {"who": "ours"}
            steps = getattr(gpu_jobs, function.partition(":")[2])(tmp_path / "job", **settings)
            found[name] = list(steps)[-1] or {}
        return Result(1, 1, 1, 1, found[name], [])

    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(jax, "clear_caches", lambda: None)
    monkeypatch.setattr(Session, "_run", run)


OTHERS = [pytest.param(p, marks=pytest.mark.slow) for p in PARTS if p not in ("predict", "tests")]


@pytest.mark.parametrize("part", ["predict", *OTHERS])
def test_a_part_gives_its_figures(part, once_for_each_job, tmp_path, capsys):
    assert gpu.main([part, "--out", str(tmp_path)]) == 0
    figures, printed = (
        [x["what"] for x in records(tmp_path) if "what" in x],
        capsys.readouterr().out,
    )
    assert figures and all(what in printed for what in figures)


@pytest.mark.full
def test_it_goes_on_past_a_failure_and_has_saved_what_came_before(
    once_for_each_job, tmp_path, monkeypatch
):
    def working(folder):
        yield

    def broken(folder):
        assert [x["what"] for x in records(tmp_path) if "what" in x] == ["first"]
        raise ZeroDivisionError("the cause")

    def first(session):
        session.judge("first", 2, at_most=1, at_any_size=True)
        session.run({name: {"job": name, "pool": 1} for name in ("broken", "working")})
        session.judge("lost", session.finished("broken").wall)

    monkeypatch.setattr(gpu_jobs, "JOBS", {"working": working, "broken": broken})
    monkeypatch.setattr(gpu, "PARTS", {"a": first, "b": lambda session: session.judge("last", 1)})
    assert gpu.main(["--out", str(tmp_path)]) == 1
    saved = records(tmp_path)
    assert [(x["what"], x["met"]) for x in saved if "what" in x] == [
        ("first", False),
        ("last", None),
    ]
    assert [x["contender"] for x in saved if "contender" in x] == ["working"]
    (failure,) = (x for x in saved if "failed" in x)
    assert failure["failed"] == "broken" and "ZeroDivisionError: the cause" in failure["error"]


@pytest.mark.full
def test_a_contender_is_killed_when_its_part_runs_out_of_time(tmp_path):
    session = GpuSession(
        True, tmp_path, deadline=time.monotonic() + 0.3, log=tmp_path / "gpu.jsonl"
    )
    job = {"job": "wide", "who": "ours", "pool": 2**30, "latents": 2000, "steps": 10**9}
    session.run({"endless": job, "next": job})
    assert [x["failed"] for x in records(tmp_path) if " time" in x["error"]] == ["endless", "next"]
