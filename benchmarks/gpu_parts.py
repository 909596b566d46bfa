"""The parts of the GPU check, most wanted first.

Compiling takes most of a contender's time. So a part has at most three rounds: stock's timed run,
ours, and then side by side all that needs no timing.
"""

import functools
from collections.abc import Callable
from typing import Any

from .gpu_session import GpuSession
from .harness import MiB, Result

SMALL_POOL, CARD, ROOMY = 2048 * MiB, 16 * 10**9, 30 * 10**9

Job = dict[str, Any]


def cohort(session: GpuSession, method: str) -> None:
    def job(fraction: int = 1) -> Job:
        return {
            "job": "cohort",
            "chain_method": method,
            "people": session.size(40_000, 400),
            "num_chains": 4,
            "num_warmup": session.size(500, 10),
            "num_samples": session.size(1000, 20) // fraction,
        }

    name, others = f"cohort, {method}", {}
    # With one GPU, "parallel" is "sequential" to stock, so it is not timed.
    if method == "sequential":
        others["cohort, parallel"] = _capped(job()) | {"chain_method": "parallel"}
    _flat_and_no_slower(session, name, job, others)
    for other in others:
        with session.step():
            ratio = _peak(session.finished(other)) / _peak(session.finished(f"{name}, ours"))
            session.judge(f"{other}: device peak / that of sequential chains", ratio, 1.05)


def wide(session: GpuSession) -> None:
    size = {"latents": session.size(2_198_596, 2000), "steps": session.size(1000, 3)}
    job = {"job": "wide", "pool": CARD, **size}
    session.run({f"wide, {who}": job | {"who": who} for who in ("ours", "stock")}, at_once=2)
    _as_written(session, "wide, ours")
    session.judge("wide: stock finishes in 16 GB", session.result("wide, stock").extra["finished"])


def coins(session: GpuSession) -> None:
    script = {"job": "coins", "is_default": False, "steps": session.size(10_000, 10), "pool": CARD}
    session.run({"coins": _prediction(session) | script})
    _as_written(session, "coins")


def predict(session: GpuSession) -> None:
    _flat_and_no_slower(session, "coins, predicting", functools.partial(_prediction, session), {})


def precision(session: GpuSession) -> None:
    """Stock is the control: where its rounding is as small, this GPU did not use TF32."""
    job = {"job": "products", "pool": SMALL_POOL, "rows": 20_000, "draws": 500}
    session.run({f"products, {who}": job | {"who": who} for who in ("ours", "stock")}, at_once=2)
    targets = {
        "bits": ("the bits of a float in the state", 32),
        "rounding": ("the energy's rounding noise", 0.02),
        "r_hat": ("the worst R-hat", 1.02),
        "mean_gap": ("the worst miss of a mean, in deviations", 0.15),
        "sd_gap": ("the worst relative miss of a deviation", 0.15),
    }
    for who in ("ours", "stock"):
        with session.step():
            found = session.finished(f"products, {who}").extra
            for key, (what, most) in targets.items():
                what, target = f"vectorized chains, {who}: {what}", most if who == "ours" else None
                session.judge(what, found[key], target, at_any_size=True)


def tests(session: GpuSession) -> None:
    """They are dealt out to processes here, as pytest-xdist may be missing."""
    count = 8 if session.gpu_bytes else 1
    shards = {f"tests, {n + 1} of {count}": {"shard": n, "shards": count} for n in range(count)}
    session.run(shards, at_once=count, function="gpu_jobs:device_tests")


def low_rank(session: GpuSession) -> None:
    size = {"latents": session.size(1_000_000, 2000), "rank": 64, "steps": session.size(1000, 3)}
    stock, ours = _pair(session, "low rank", {"job": "low rank", **size}, pool=ROOMY)
    ratio, factor = ours.extra["step_ms"] / stock.extra["step_ms"], 4 * 64 * size["latents"] / MiB
    session.judge("low rank, a million by 64: a step's time / stock jitted", ratio, 1)
    session.judge("low rank: device peak, in factors", _peak(ours) / factor, 4)
    session.judge("low rank: stock's device peak, in factors", _peak(stock) / factor)


def crowd(session: GpuSession) -> None:
    """One temporary nearly fills the small pool."""
    _many_rows(session, "crowd", {"job": "many rows", "rows": session.size(2_000_000, 5000)})


def ledger(session: GpuSession) -> None:
    """The data exceeds the small pool."""
    from examples.ledger import write_data

    write_data(files := session.scratch / "ledger", rows := session.size(26_000_000, 5000))
    _many_rows(session, "ledger", {"job": "many rows", "rows": rows, "files": str(files)})


def kernel(session: GpuSession) -> None:
    job = {"job": "leapfrogs", "latents": session.size(1_000_000, 2000)}
    stock, ours = _pair(session, "LowRankNUTS", job)
    ratio = ours.extra["leapfrog_ms"] / stock.extra["leapfrog_ms"]
    session.judge("LowRankNUTS, a million latents: a leapfrog's time / stock's NUTS", ratio)
    session.judge("LowRankNUTS: device peak / stock's NUTS", _peak(ours) / _peak(stock))


def spectrum(session: GpuSession) -> None:
    size = {"length": session.size(2500, 50), "scale": 0.01 if session.quick else 0.05}
    stock, ours = _pair(session, "spectrum", {"job": "spectrum", "passed": True, **size}, "expert")
    what = "spectrum, NUTS at a twentieth of its iterations: time / stock without a bar"
    session.judge(what, ours.wall / stock.wall, 1.05)


def _prediction(session: GpuSession, fraction: int = 1) -> Job:
    draws = session.size(2000, 20) // fraction
    return {"job": "predict", "coins": session.size(100_000, 500), "draws": draws}


def _pair(
    session: GpuSession, name: str, job: Job, stock: str = "stock", pool: int = SMALL_POOL
) -> tuple[Result, Result]:
    """Time stock, with all the room that it needs, and ours in `pool`."""
    session.run(
        {
            f"{name}, stock": job | {"who": stock, "pool": ROOMY},
            f"{name}, ours": job | {"who": "ours", "pool": pool},
        }
    )
    return session.finished(f"{name}, stock"), session.finished(f"{name}, ours")


def _flat_and_no_slower(
    session: GpuSession, name: str, job: Callable[..., Job], others: dict[str, Job]
) -> None:
    """`job` is given what to divide the draws by. The `others` join the round that is not timed."""
    with session.step():
        stock, ours = _pair(session, name, job())
        session.judge(f"{name}: time / stock without a bar", ours.wall / stock.wall, 1.05)
        copied = [result.wall + result.extra["copy_s"] for result in (ours, stock)]
        session.judge(f"{name}: the same, with stock's copy to the host", copied[0] / copied[1])
        session.judge(f"{name}: device peak / stock's", _peak(ours) / _peak(stock))
        is_same = ours.extra["digest"] == stock.extra["digest"]
        session.judge(f"{name}: has stock's bits (1 is yes)", is_same)
    tenth, capped = f"{name}, a tenth", f"{name}, stock capped"
    untimed = {tenth: _capped(job(10)), capped: _capped(job(), "stock"), **others}
    session.run(untimed, at_once=len(untimed))
    with session.step():
        ratio = _peak(session.finished(f"{name}, ours")) / _peak(session.finished(tenth))
        session.judge(f"{name}: device peak / that with a tenth of the draws", ratio, 1.05)
    _only_ours_fits(session, name)


def _many_rows(session: GpuSession, name: str, job: Job) -> None:
    with session.step():
        stock, ours = _pair(session, name, job)
        session.judge(f"{name}, chunked: time / stock's on the whole", ours.wall / stock.wall)
        session.judge(f"{name}, chunked: device peak / stock's", _peak(ours) / _peak(stock))
        gap = abs(ours.extra["energy"] / stock.extra["energy"] - 1)
        what = f"{name}, chunked: relative gap to stock's last energy"
        session.judge(what, gap, 1e-3, at_any_size=True)
    session.run({f"{name}, stock capped": _capped(job, "stock")})
    _only_ours_fits(session, name)


def _capped(job: Job, who: str = "ours") -> Job:
    return job | {"who": who, "pool": SMALL_POOL}


def _only_ours_fits(session: GpuSession, name: str) -> None:
    with session.step():
        session.finished(f"{name}, ours")
        fails = not session.result(f"{name}, stock capped").extra["finished"]
        session.judge(f"{name}: in 2 GiB ours finishes and stock fails", fails, at_least=1)


def _as_written(session: GpuSession, name: str) -> None:
    with session.step():
        found = session.finished(name)
        what = f"{name}, as written: finishes on the GPU in 16 GB"
        session.judge(what, found.extra["worked_there"], at_least=1, at_any_size=True)
        session.judge(f"{name}, as written: seconds", found.wall)
        session.judge(f"{name}, as written: device peak, MiB", _peak(found))


def _peak(result: Result) -> float:
    """The stand-in knows only what is alive at the end, which may be nothing."""
    return max(result.extra["device_mib"], 1e-3)


PARTS: dict[str, Callable[[GpuSession], None]] = {
    "cohort": functools.partial(cohort, method="vectorized"),
    "wide": wide,
    "coins": coins,
    "precision": precision,
    "tests": tests,
    "predict": predict,
    "cohort-sequential": functools.partial(cohort, method="sequential"),
    "low-rank": low_rank,
    "crowd": crowd,
    "ledger": ledger,
    "kernel": kernel,
    "spectrum": spectrum,
}
