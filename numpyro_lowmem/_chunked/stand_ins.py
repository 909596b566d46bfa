"""What a model gets in the place of arguments that cannot hold, or be indexed by, traced rows."""

from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from .._runtime.columns import Unusable


class Lookup(np.ndarray):  # type: ignore[type-arg]
    """A NumPy array that a traced column can index, as in `uranium[county]`."""

    @classmethod
    def of(cls, value: Any) -> Any:
        if type(value) is dict:
            return {key: cls.of(part) for key, part in value.items()}
        is_table = type(value) is np.ndarray and value.ndim and value.dtype.kind in "biuf"
        return value.view(cls) if is_table else value

    def __getitem__(self, index: Any) -> Any:
        parts = index if isinstance(index, tuple) else (index,)
        if any(isinstance(part, jax.core.Tracer) for part in parts):
            return jnp.asarray(self.view(np.ndarray))[index]
        return super().__getitem__(index)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array.view(Lookup) if array.ndim else array[()]


class Withheld(Unusable):
    """What a chunked model returns in the place of a value that runs over the rows."""

    def __init__(self) -> None:
        super().__init__("", "")

    def error(self) -> Exception:
        return ValueError(
            "A chunked model does not return what it computes for the rows. Record that with "
            "numpyro.deterministic, and take it from the trace or from Predictive."
        )

    def __repr__(self) -> str:
        return "<a value for each row, which a chunked model does not return>"

    def __len__(self) -> NoReturn:
        raise self.error()
