"""Telling the user why a model cannot be split into chunks, and what to change."""

import linecache
import sysconfig
import traceback
from collections.abc import Iterable
from pathlib import Path

import jax

from .._runtime.messages import listing, plain
from .roles import Cause, Role

_LIBRARIES = (
    str(Path(__file__).parents[1]),
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
)
_OPENING = "The model cannot be split into chunks of rows"
_AS_COLUMN = "and pass it in as one more argument that is named in rows"
_ADVICE = {
    Cause.STATISTIC: (
        "uses a sum, a mean or another statistic of all the rows",
        "Precompute that statistic, or the centred or scaled column, outside the model, and pass "
        "it in. A statistic of latents cannot be precomputed. For a factor, give it an element for "
        "each row in the place of their sum",
    ),
    Cause.ORDER: (
        "takes values from other rows, as a cumulative sum, a lag, a sort or a slice does",
        f"Precompute that column outside the model, {_AS_COLUMN}",
    ),
    Cause.POSITIONS: (
        "uses the positions of the rows, which start again in each chunk",
        f"Precompute them outside the model, as by np.arange(n), {_AS_COLUMN}",
    ),
    Cause.NUMBER: (
        "uses the number of rows other than as the size of a plate or an array",
        "Precompute that number outside the model, and pass it in as an argument of its own",
    ),
    Cause.PAIRS: (
        "pairs every row with every other",
        "If a column of shape (n, 1) meets one of shape (n,), flatten it. Otherwise precompute "
        f"what each row needs of the others, {_AS_COLUMN}",
    ),
    Cause.RANDOM: (
        "draws random numbers for the rows itself, as dropout does, or has a latent for each row "
        "inside a scan",
        "Turn dropout off, draw them with numpyro.sample outside any scan, or precompute the noise "
        f"{_AS_COLUMN}",
    ),
    Cause.LAYOUT: (
        "has the elements of a row scattered along a flattened axis",
        "Keep the rows on an axis of their own, or flatten with the rows first",
    ),
    Cause.UNKNOWN: (
        "passes the rows to an operation that may mix them",
        f"Precompute its result outside the model, {_AS_COLUMN}",
    ),
}


def refusal(site: str | None, fault: str, remedy: str, line: str = "") -> ValueError:
    """:param site: `None` where the fault comes after the last one."""
    subject = "the model" if site is None else f"the site {site!r}"
    where = f"\n  {line}" if line else ""
    return ValueError(f"{_OPENING}: {subject} {fault}. {remedy}.{where}")


def is_refusal(error: Exception) -> bool:
    return str(error).startswith(_OPENING)


def of_coupling(site: str | None, role: Role) -> ValueError:
    fault, remedy = _ADVICE[role.cause]
    return refusal(
        site, f"{fault} ({role.operation})" if role.operation else fault, remedy, role.line
    )


def needs_values(error: BaseException) -> bool:
    """Whether it comes of using a traced array where its values are needed."""
    kinds = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)
    is_traced = isinstance(error, TypeError | ValueError) and "Tracer" in str(error)
    return isinstance(error, kinds) or is_traced


def of_python(site: str | None, error: Exception) -> ValueError:
    """For a model that needs the values of its rows while it is traced."""
    return refusal(
        site,
        "needs the values of rows in NumPy or in Python, as for a statistic, a count of groups, "
        "an `if` or a boolean index, and would see those of one chunk",
        "Precompute that outside the model, and pass it in. For what goes row by row, use "
        "jax.numpy: jnp.log(x), jnp.asarray(table)[group], or handlers.mask for a boolean index",
        line_of(error),
    )


def of_fixed_length(count: int, unlisted: list[str], error: Exception) -> ValueError:
    """For a model that runs on all its rows, and not on another number of them."""
    remedy = (
        f"The argument {listing(unlisted)} has that length. If it runs over them, add it to rows"
        if unlisted
        else "Pass every array that runs over the rows as an argument, name it in rows, and take "
        "the size of their plate from len() of one of them"
    )
    fault = f"runs on all {count:,} rows, but not on another number of them"
    return refusal(None, fault, remedy, line_of(error))


def of_subsampling(plate: str) -> ValueError:
    return refusal(
        plate,
        "subsamples the rows",
        "Chunks take every row, so leave subsample_size out, or do without chunked",
    )


def of_shared_enumeration(site: str, latent: str) -> ValueError:
    return refusal(
        site,
        f"depends on the enumerated latent {latent!r}, which the rows share, so the sum over its "
        "values does not split",
        "Sample it instead, as with DiscreteHMCGibbs, or fit the model once for each value",
    )


def of_other_numbers(site: str, is_narrowed: bool) -> ValueError:
    """For a model that passed the reading of its program, and not the trial on some rows."""
    if is_narrowed:
        return refusal(
            site,
            "comes out otherwise when its 64-bit rows are narrowed to 32 bits first, as JAX does",
            "Precompute in NumPy what needs their digits, such as the difference of large "
            "numbers, or call numpyro.enable_x64()",
        )
    return refusal(
        site,
        "comes out otherwise on a few rows as they were given than on their chunks, which are JAX "
        "arrays. JAX divides 32-bit integers in float32, for one, and NumPy in float64",
        f"Precompute what the model makes of the column outside it, {_AS_COLUMN}",
    )


def line_of(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    return users_line((frame.filename, frame.lineno or 0) for frame in reversed(frames))


def users_line(frames: Iterable[tuple[str, int]]) -> str:
    """The first of these places that is in no library, with its text."""
    for file, number in frames:
        if not file.startswith(_LIBRARIES):
            return plain(f"{file}:{number}: {linecache.getline(file, number).strip()}".rstrip(": "))
    return ""
