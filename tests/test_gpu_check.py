"""The benchmarks of `make gpu-check` still run, on the stand-in and in this process."""

import os
from concurrent.futures import ThreadPoolExecutor

import jax
import pytest

from benchmarks import gpu, gpu_jobs
from benchmarks.harness import Result, Session


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="`make gpu-check` runs them here")
def test_each_job_finishes_and_the_table_is_made(tmp_path, monkeypatch):
    found = {}

    def once_for_each_job(session, function, settings):
        """Compiling every contender takes five minutes."""
        name = settings.get("job")
        if name not in found:
            if settings.get("who"):
                settings = settings | {"who": "ours"}
            steps = getattr(gpu_jobs, function.partition(":")[2])(tmp_path / "job", **settings)
            found[name] = list(steps)[-1] or {}
        return Result(1, 1, 1, 1, found[name], [])

    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(jax, "clear_caches", lambda: None)
    monkeypatch.setattr(Session, "_run", once_for_each_job)
    monkeypatch.setattr("benchmarks.harness.ThreadPoolExecutor", lambda _: ThreadPoolExecutor(1))
    gpu.suite(session := Session(quick=False, scratch=tmp_path))

    assert session.quick and all(found[name]["finished"] for name in gpu_jobs.JOBS)
    rows = {row["what"]: row["value"] for row in session.rows}
    assert rows["wide as written: finishes on the GPU in 16 GB"]
    assert rows["coins as written: finishes on the GPU in 16 GB"]
