"""Hashes of the user's own Python code, for where a trace cannot show that it is unedited.

They are stored data, and can be compared only under the same minor version of Python.
"""

import contextlib
import dataclasses
import dis
import hashlib
import sys
import types
from collections.abc import Iterator

from numpyro.infer.mcmc import MCMCKernel

from .digests import _is_users, _references, _steady_repr

PYTHON = f"{sys.implementation.name} {sys.version_info.major}.{sys.version_info.minor}"

# These may be installed from a checkout, where nothing else tells them from the user's code.
_LIBRARIES = ("jax", "numpyro", __name__.partition(".")[0])
_DEEPEST = 24
# A longer container is data, of which the fingerprint has hashes.
_MOST_ITEMS = 256
_MOST_FLOATS = 1024


@dataclasses.dataclass
class UserCode:
    """The user's functions that can be reached from some objects, and the floats that they read."""

    functions: dict[str, str] = dataclasses.field(default_factory=dict)
    """Their names by their hashes, which owe nothing to comments or to local names."""
    floats: dict[str, str] = dataclasses.field(default_factory=dict)
    """Their hashes, since they may be data, by the way that leads to each."""

    @classmethod
    def of(cls, *roots: object) -> "UserCode":
        source, seen = cls(), dict[int, object]()

        def visit(value: object, path: str, depth: int) -> None:
            if isinstance(value, float):
                if len(source.floats) < _MOST_FLOATS:
                    source.floats[path.lstrip(".")] = _short_hash(float(value))
            elif id(value) not in seen and depth < _DEEPEST:
                seen[id(value)] = value
                if isinstance(value, types.FunctionType) and _is_users_own(value):
                    source.functions[code_hash(value.__code__)] = value.__qualname__
                with contextlib.suppress(Exception):  # an object may refuse to be looked into
                    for name, part in _parts(value):
                        visit(part, f"{path}.{name}", depth + 1)

        for root in roots:
            visit(root, "", 0)
        return source

    def edited_functions(self, now: "UserCode") -> list[str]:
        lost = (name for digest, name in self.functions.items() if digest not in now.functions)
        return [f"the code of {name} has changed" for name in lost]

    def edited_floats(self, now: "UserCode") -> list[str]:
        changed = (name for name, was in self.floats.items() if now.floats.get(name, was) != was)
        return [f"the value of {name} has changed" for name in changed]

    def without(self, other: "UserCode") -> "UserCode":
        kept = {digest: x for digest, x in self.functions.items() if digest not in other.functions}
        return UserCode(kept, self.floats)


def _is_users_own(value: object) -> bool:
    """Whether a function or a class was written in one of the user's modules."""
    name = str(getattr(value, "__module__", ""))
    module = sys.modules.get(name)
    if module is None or name.partition(".")[0] in _LIBRARIES:
        return False
    if isinstance(value, types.FunctionType) and value.__globals__ is not vars(module):
        return False  # a library's wrapper, which has taken the name of what it wraps
    return name == "__main__" or _is_users(module)


def _parts(value: object) -> Iterator[tuple[object, object]]:
    if isinstance(value, type):
        for base in filter(_is_users_own, value.__mro__):
            yield from vars(base).items()
    elif isinstance(value, property | staticmethod | classmethod):
        yield "", value.fget if isinstance(value, property) else value.__func__
    elif isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        if len(value) <= _MOST_ITEMS:
            yield from ((key, part) for key, part in items if isinstance(key, str | int))
    elif isinstance(value, types.FunctionType):
        yield from vars(value).items()
        if _is_users_own(value):
            yield from (*_references(value), *(value.__kwdefaults__ or {}).items())
    elif callable(value) or isinstance(value, MCMCKernel) or _is_users_own(type(value)):
        yield "__class__", type(value)
        yield from _references(value)


def code_hash(code: types.CodeType) -> str:
    """Hash a function's instructions, and not its docstring, its layout or its local names."""

    def operand(instruction: dis.Instruction) -> object:
        if isinstance(instruction.argval, types.CodeType):
            return code_hash(instruction.argval)
        if instruction.opcode in dis.hasconst:
            return _steady_repr(code.co_consts[instruction.arg or 0])
        if instruction.opcode in dis.hasname:
            return instruction.argval
        # Where a jump leads depends on the no-ops that the layout of the lines leaves.
        return None if instruction.opcode in dis.hasjrel else instruction.arg

    instructions = (x for x in dis.get_instructions(code) if x.opname != "NOP")
    return _short_hash([(x.opname, operand(x)) for x in instructions])


def _short_hash(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]
