"""Which of a table's columns a model and its guide take, as their signatures tell."""

import dataclasses
import difflib
import dis
import functools
import inspect
from collections.abc import Collection, Iterator
from typing import Any

from numpyro.infer import SVI
from numpyro.infer.autoguide import AutoGuide

from .._runtime.messages import listing, say, suggest
from .._runtime.types import Arguments, Model

_BY_KEYWORD = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY
_BY_POSITION = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.POSITIONAL_ONLY


@dataclasses.dataclass(frozen=True, kw_only=True)
class Keywords:
    """The keywords of a model and its guide. By default, any may be passed and used."""

    named: frozenset[str] = frozenset()
    unfilled: tuple[inspect.Parameter, ...] = ()
    """The model's arguments that only a column could still fill."""
    takes_others: bool = True
    reads_others: bool = True
    """It is false for a `**unused` that the function's body never mentions."""

    @classmethod
    def of(cls, svi: SVI, call: Arguments) -> "Keywords":
        functions = [svi.model, svi.guide]
        if create_plates := getattr(svi.guide, "create_plates", None):
            functions.append(create_plates)
        try:
            own = [list(inspect.signature(f).parameters.values()) for f in functions]
            named = frozenset(name for function in functions for name in _names(function))
        except (TypeError, ValueError):  # it has no signature
            return cls()
        given = [p.name for p in own[0] if p.kind in _BY_POSITION][: len(call.args)]
        given += [*call.kwargs, *svi.static_kwargs]
        return cls(
            named=named,
            unfilled=tuple(p for p in own[0] if p.kind in _BY_KEYWORD and p.name not in given),
            takes_others=all(any(p.kind is p.VAR_KEYWORD for p in each) for each in own),
            reads_others=any(map(_reads_others, functions)),
        )

    def takes(self, name: str) -> bool:
        return name in self.named or self.takes_others

    def may_use(self, name: str) -> bool:
        return name in self.named or (self.takes_others and self.reads_others)

    def check(self, columns: Collection[str]) -> None:
        """Say which columns are left out, and refuse one that may be meant for an argument."""
        if not (left_out := [name for name in columns if not self.takes(name)]):
            return
        unfilled = [p for p in self.unfilled if p.name not in columns]
        folded = {name.casefold(): name for name in left_out}
        for parameter in unfilled:
            name = parameter.name
            if parameter.default is parameter.empty:
                raise TypeError(
                    f"The model needs {name!r}, and batches has no column of that name. Rename "
                    f"one, or pass it in model_kwargs. {suggest(name, left_out)}"
                )
            if close := difflib.get_close_matches(name.casefold(), folded, n=1):
                raise TypeError(
                    f"The model has no argument for the column {folded[close[0]]!r}, and no column "
                    f"fills its {name!r}. Rename the column if they are the same. If not, drop "
                    f"it, or pass {name!r} in model_kwargs."
                )
        if optional := [p.name for p in unfilled if p.default is None]:
            raise TypeError(
                f"The model has no argument for the column {listing(left_out)}, and no column "
                f"fills its {listing(optional)}. If a column was meant for that, rename it. If "
                "not, drop it, or pass the None in model_kwargs."
            )
        say(f"fit leaves out {listing(left_out)}, for which the model has no argument.")


def _names(function: Model | None) -> Iterator[str]:
    """Those of a function and of what it wraps, since a decorator may take some for itself."""
    while function is not None:
        parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
        yield from (p.name for p in parameters if p.kind in _BY_KEYWORD)
        function = getattr(function, "__wrapped__", None)


def _reads_others(function: Any) -> bool:
    """Whether it may look at its `**kwargs`."""
    if isinstance(function, AutoGuide):  # it hands them to the model
        return False
    function = inspect.unwrap(function)
    if isinstance(function, functools.partial):
        return _reads_others(function.func)
    if not inspect.isfunction(function) and not inspect.ismethod(function):
        return True
    others = {inspect.getfullargspec(function).varkw, "locals", "vars"} - {None}
    for instruction in dis.get_instructions(function):
        operands = instruction.argval if type(instruction.argval) is tuple else [instruction.argval]
        if any(isinstance(x, str) and x in others for x in operands):
            return True
    return False
