"""Time and the device's own peak on a GPU, beside stock, in pools that are capped.

With no GPU the same jobs run at a small size on the stand-in, and no target applies.
"""

import functools
from collections.abc import Callable
from typing import Any

from .harness import MiB, Result, Session

SMALL_POOL, CARD, ROOMY = 2048 * MiB, 16 * 10**9, 30 * 10**9
METHODS = ("sequential", "vectorized", "parallel")

Measure = Callable[..., dict[str, Result]]


def suite(session: Session) -> None:
    (found,) = session.measure("gpu_jobs:describe", {"GPU": {}}).values()
    if not found.extra:
        print("  JAX finds no GPU. This is its stand-in, at a small size.")
        session.quick = True
    measure = functools.partial(
        session.measure, "gpu_jobs:in_pool", gpu_bytes=found.extra.get("bytes", 0)
    )
    rows = _many_rows(session)
    _peaks(session, measure, _times(session, measure, rows), rows)


def _many_rows(session: Session) -> dict[str, dict[str, Any]]:
    """One temporary of *crowd* nearly fills the small pool, and the data of *ledger* exceeds it."""
    from examples.ledger import write_data

    crowd, ledger = session.size(2_000_000, 5000), session.size(26_000_000, 5000)
    write_data(files := session.scratch / "ledger", ledger)
    return {
        "crowd": {"job": "many rows", "rows": crowd},
        "ledger": {"job": "many rows", "rows": ledger, "files": str(files)},
    }


def _cohort(session: Session, method: str, fraction: int = 1) -> dict[str, Any]:
    return {
        "job": "cohort",
        "chain_method": method,
        "people": session.size(40_000, 400),
        "num_chains": 4,
        "num_warmup": session.size(500, 10),
        "num_samples": session.size(1000, 20) // fraction,
    }


def _predict(session: Session, fraction: int = 1) -> dict[str, Any]:
    draws = session.size(2000, 20) // fraction
    return {"job": "predict", "coins": session.size(100_000, 500), "draws": draws}


def _times(session: Session, measure: Measure, rows: dict[str, Any]) -> dict[str, Result]:
    """On a GPU, one at a time. Stock has all the room that it needs, and ours the small pool."""
    ours_of = {}

    def pair(name: str, stock: str = "stock", pool: int = SMALL_POOL, **job: Any) -> list[Result]:
        contenders = {
            f"{name}, stock": {"who": stock, "pool": ROOMY},
            f"{name}, ours": {"who": "ours", "pool": pool},
        }
        at_once = session.size(1, 2)
        results = list(measure(contenders, is_timed=True, at_once=at_once, **job).values())
        assert all(result.extra["finished"] for result in results), f"{name} ran out of memory"
        ours_of[name] = results[1]
        return results

    # With one GPU, "parallel" is "sequential" to stock, so it is not timed again.
    jobs = {f"cohort, {method}": _cohort(session, method) for method in METHODS[:2]}
    for name, job in (jobs | {"coins, predicting": _predict(session)}).items():
        stock, ours = pair(name, **job)
        session.judge(f"{name}: time / stock without a bar", ours.wall / stock.wall, 1.05)
        copied = [result.wall + result.extra["copy_s"] for result in (ours, stock)]
        session.judge(f"{name}: the same, with stock's copy to the host", copied[0] / copied[1])
        session.judge(f"{name}: device peak / stock's", _peak(ours) / _peak(stock))
        is_same = ours.extra["digest"] == stock.extra["digest"]
        session.judge(f"{name}: has stock's bits (1 is yes)", is_same)

    size = {"length": session.size(2500, 50), "scale": 0.01 if session.quick else 0.1}
    stock, ours = pair("spectrum", "expert", job="spectrum", passed=True, **size)
    what = "spectrum, NUTS at a tenth of its iterations: time / stock without a bar"
    session.judge(what, ours.wall / stock.wall, 1.05)

    size = {"latents": session.size(1_000_000, 2000), "rank": 64, "steps": session.size(1000, 3)}
    stock, ours = pair("low rank", pool=ROOMY, job="low rank", **size)
    ratio, factor = ours.extra["step_ms"] / stock.extra["step_ms"], 4 * 64 * size["latents"] / MiB
    session.judge("low rank, a million by 64: a step's time / stock jitted", ratio, 1)
    session.judge("low rank: device peak, in factors", _peak(ours) / factor, 4)
    session.judge("low rank: stock's device peak, in factors", _peak(stock) / factor)

    for name, job in rows.items():
        stock, ours = pair(name, **job)
        session.judge(f"{name}, chunked: time / stock's on the whole", ours.wall / stock.wall)
        session.judge(f"{name}, chunked: device peak / stock's", _peak(ours) / _peak(stock))
        gap = abs(ours.extra["energy"] / stock.extra["energy"] - 1)
        session.judge(f"{name}, chunked: relative gap to stock's last energy", gap, 1e-3)

    stock, ours = pair("LowRankNUTS", job="leapfrogs", latents=session.size(1_000_000, 2000))
    ratio = ours.extra["leapfrog_ms"] / stock.extra["leapfrog_ms"]
    session.judge("LowRankNUTS, a million latents: a leapfrog's time / stock's NUTS", ratio)
    session.judge("LowRankNUTS: device peak / stock's NUTS", _peak(ours) / _peak(stock))
    return ours_of


def _peaks(
    session: Session, measure: Measure, timed: dict[str, Result], rows: dict[str, Any]
) -> None:
    """These are not timed, so they share the GPU."""
    sizes = {f"cohort, {m}": functools.partial(_cohort, session, m) for m in METHODS}
    sizes["coins, predicting"] = functools.partial(_predict, session)
    wide = {"job": "wide", "latents": session.size(2_198_596, 2000), "steps": session.size(1000, 3)}
    coins = {"job": "coins", "is_default": False, "steps": session.size(10_000, 10)}
    contenders = {
        "coins": _predict(session) | coins | {"pool": CARD},
        "wide": wide | {"who": "ours", "pool": CARD},
        "wide, stock": wide | {"who": "stock", "pool": CARD},
    }
    for name, size in sizes.items():
        contenders[f"{name}, a tenth"] = size(10) | {"who": "ours"}
        contenders[f"{name}, stock capped"] = size() | {"who": "stock"}
        if name not in timed:
            contenders[name] = size() | {"who": "ours"}
    contenders |= {f"{name}, stock capped": job | {"who": "stock"} for name, job in rows.items()}
    found = timed | measure(contenders, at_once=session.size(6, 2), pool=SMALL_POOL)

    for name in sizes:
        what = f"{name}: device peak / that with a tenth of the draws"
        session.judge(what, _peak(found[name]) / _peak(found[f"{name}, a tenth"]), 1.05)
    for name in (*sizes, *rows):
        ours, stock = found[name], found[f"{name}, stock capped"]
        is_shown = ours.extra["finished"] and not stock.extra["finished"]
        session.judge(f"{name}: in 2 GiB ours finishes and stock fails", is_shown, at_least=1)
    for name in ("wide", "coins"):
        is_done = found[name].extra.get("worked_there", False)
        session.judge(f"{name} as written: finishes on the GPU in 16 GB", is_done, at_least=1)
        session.judge(f"{name} as written: device peak, MiB", _peak(found[name]))
    session.judge(
        "wide as written: stock finishes in 16 GB", found["wide, stock"].extra["finished"]
    )


def _peak(result: Result) -> float:
    """The stand-in knows only what is alive at the end, which may be nothing."""
    return max(result.extra["device_mib"], 1e-3)
