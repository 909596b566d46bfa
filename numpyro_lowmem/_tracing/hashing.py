"""Short descriptions of data and settings, which have the same meaning in another process.

They are stored data, in the fingerprints of every release.
"""

import contextlib
import contextvars
import dataclasses
import enum
import functools
import hashlib
import inspect
import numbers
import operator
import re
import sysconfig
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from .. import _upstream
from .._runtime.devices import pieces_on_host, without_keys
from .._runtime.options import MiB
from .._runtime.stored_arrays import is_stored, numpy_dtype, pieces, place_of
from .._runtime.types import PyTree
from .jaxpr import (
    AnyJaxpr,
    Traced,
    aval_of,
    inner_jaxprs,
    is_jaxpr,
    is_literal,
    own_constants,
    reader_of,
    scan_layout,
    variables,
)
from .model_trace import IN_CHUNKS

_DEEPEST = 6
_NARROW = {"float64": "float32", "int64": "int32"}
# What these do is seen by tracing them.
_NOT_SETTINGS = {"self", "model", "potential_fn"}

UNORDERED = " (unordered)"
"""Ends the digest of Python objects whose `repr` differs from one process to the next."""

_of_files: contextvars.ContextVar[dict[Any, tuple[Any, str]]] = contextvars.ContextVar("digests")


def is_array(value: Any) -> bool:
    """Whether `value` is an array of any library, a data frame included."""
    return not isinstance(value, type) and hasattr(value, "__array__") and hasattr(value, "shape")


@contextlib.contextmanager
def hashing_files_once() -> Iterator[None]:
    """Take it that no memory map or store changes within the block."""
    token = _of_files.set({})
    try:
        yield
    finally:
        _of_files.reset(token)


def array_digest(value: Any, dtype: str | None = None) -> str:
    """An array's dtype, shape and a hash of its values, as `dtype` if one is given."""
    if (known := _of_files.get(None)) is None or not is_stored(value):
        return _digest(value, dtype)
    if (key := (place_of(value), dtype)) not in known:
        known[key] = value, _digest(value, dtype)  # while it lives, no other takes its place
    return known[key][1]


def _digest(value: Any, dtype: str | None) -> str:
    if is_stored(value) and not isinstance(value, np.ndarray):
        array, in_pieces = value, pieces
    else:
        array = without_keys(value) if isinstance(value, jax.Array) else np.asarray(value)
        in_pieces = pieces_on_host
    digest, note = hashlib.sha256(), ""
    for rows in in_pieces(array, 16 * MiB):
        piece = np.ascontiguousarray(rows, dtype).reshape(-1)
        if piece.dtype.hasobject:
            items = piece.tolist()
            text, has_sets = _steady_repr(items), any(type(x) in (set, frozenset) for x in items)
            note = UNORDERED if has_sets or text != repr(items) else note
            digest.update(text.encode(errors="backslashreplace"))
        else:
            digest.update(piece.view("u1").data)
    return f"{dtype or numpy_dtype(array)}{list(array.shape)} #{digest.hexdigest()[:16]}{note}"


def tree_digest(tree: PyTree) -> str:
    """A hash of all the arrays in a pytree."""
    if tree is None:
        return "None"
    return array_digest([array_digest(leaf) for leaf in jax.tree.leaves(tree)]).partition(" ")[2]


def is_array_digest(text: str) -> bool:
    return "] #" in text


def _steady_repr(value: Any) -> str:
    """`repr`, but with sets in order and without addresses."""
    if type(value) is str:
        return repr(value)
    if type(value) is list:
        return f"[{', '.join(map(_steady_repr, value))}]"
    if isinstance(value, set | frozenset):
        return f"{{{', '.join(sorted(map(_steady_repr, value)))}}}"
    text = repr(value)
    if isinstance(value, dict | tuple) and ("{" in text[1:] or " at 0x" in text):
        return _steady_repr(list(value.items() if isinstance(value, dict) else value))
    return type(value).__name__ if " at 0x" in text else text


def describe(value: Any, name: str, depth: int = 0) -> dict[str, str]:
    """Text for each part of `value` that has the same meaning in another process, by its path."""
    if value is None or isinstance(value, bool | str | bytes):
        return {name: repr(value)}
    if isinstance(value, numbers.Real):
        return {name: repr(int(value) if isinstance(value, numbers.Integral) else float(value))}
    if is_array(value) and not _is_table(value):
        with contextlib.suppress(Exception):  # a deleted array, or one that its library guards
            return {name: array_digest(value)}
        return {}
    if isinstance(value, list | tuple) and len(value) > 16 and all(map(np.isscalar, value)):
        return {name: array_digest(np.array(value))}
    described = {}
    if str(getattr(value, "__module__", "")).startswith("numpyro.") and hasattr(value, "__name__"):
        described[name] = value.__name__
    for suffix, part in _parts(value) if depth < _DEEPEST else ():
        described.update(describe(part, name + suffix, depth + 1))
    return described


def _is_table(value: Any) -> bool:
    """As one array, a data frame of mixed columns would become millions of Python objects."""
    return hasattr(value, "columns") and hasattr(value, "items") and is_array(value)


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping) or _is_table(value):
        yield from ((f"[{k!r}]", v) for k, v in value.items() if isinstance(k, str | int | tuple))
    elif isinstance(value, list | tuple):
        yield from ((f"[{i}]", part) for i, part in enumerate(value))
    elif isinstance(value, functools.partial):
        yield "", value.func
        yield from _parts(value.args)
        yield from ((f".{key}", part) for key, part in value.keywords.items())
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield from ((f".{f.name}", getattr(value, f.name, None)) for f in dataclasses.fields(value))
    elif not callable(value):
        # Of an object that we know nothing about, only the arrays: the rest may be clocks or ids.
        attributes = getattr(value, "__dict__", {})
        yield from ((f".{key}", part) for key, part in attributes.items() if is_array(part))


def data_digests(tree: PyTree) -> list[str]:
    """The arrays in a call as JAX would see them, however and in whatever order they are passed."""
    digests = []
    for leaf in jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, dict)):
        if isinstance(leaf, dict) or _is_table(leaf):
            digests += data_digests([part for _, part in leaf.items()])
        elif is_array(leaf) and hasattr(leaf, "dtype"):
            dtype = numpy_dtype(leaf) if is_stored(leaf) else leaf.dtype
            if getattr(dtype, "kind", "O") in "biufc":
                digests.append(array_digest(leaf, _NARROW.get(str(dtype))))
    return sorted(digests)


def closed_over(function: Any, seen: set[int] | None = None) -> dict[str, str]:
    """The arrays that a function reaches through its closure, defaults and globals, by name."""
    seen = set() if seen is None else seen
    if id(function) in seen:
        return {}
    seen.add(id(function))
    found: dict[str, str] = {}
    for name, value in _references(function):
        if not callable(value):
            found.update({k: v for k, v in describe(value, name).items() if is_array_digest(v)})
        elif not isinstance(value, type):
            found.update(closed_over(value, seen))
    return found


def _references(function: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(function, functools.partial):
        yield "func", function.func
        yield from ((f"args[{i}]", value) for i, value in enumerate(function.args))
        yield from function.keywords.items()
    elif hasattr(function, "__func__"):
        yield from (("self", function.__self__), ("method", function.__func__))
        yield from getattr(function.__self__, "__dict__", {}).items()
    elif not hasattr(function, "__code__"):  # a handler, or another callable object
        yield from getattr(function, "__dict__", {}).items()
    elif "site-packages" not in function.__code__.co_filename:
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            try:
                yield name, cell.cell_contents
            except ValueError:  # not assigned yet
                continue
        yield from (
            (f"defaults[{i}]", value) for i, value in enumerate(function.__defaults__ or ())
        )
        scope = function.__globals__
        for name in _global_names(function.__code__):
            if name in scope and not isinstance(scope[name], ModuleType):
                yield name, scope[name]
            elif name in scope and _is_users(scope[name]):  # as in `config.X`
                held = vars(scope[name])
                used = (key for key in _global_names(function.__code__) if key in held)
                yield from ((f"{name}.{key}", held[key]) for key in used)


def _is_users(module: ModuleType) -> bool:
    file = vars(module).get("__file__") or ""
    is_installed = "site-packages" in file or file.startswith(sysconfig.get_path("stdlib"))
    return bool(file) and not is_installed


def _global_names(code: Any) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if hasattr(constant, "co_names"):
            yield from _global_names(constant)


def constructor_settings(
    owner: object, prefix: str, skipped: Collection[str] = ()
) -> dict[str, str]:
    """The attributes that hold the arguments of an object's constructors, described."""
    arguments = {
        name
        for cls in type(owner).__mro__
        if inspect.isfunction(constructor := vars(cls).get("__init__"))
        for name in inspect.signature(constructor).parameters
    }
    settings = {}
    for name, value in getattr(owner, "__dict__", {}).items():
        if name.lstrip("_") in arguments - _NOT_SETTINGS and name not in skipped:
            settings.update(describe(value, prefix + name.lstrip("_")))
    return settings


def differences(was: Mapping[str, Any], now: Mapping[str, Any], shared: bool = False) -> list[str]:
    """A line for each entry that differs. With `shared`, one that a side lacks does not count."""
    return [
        f"{name} was {was.get(name, 'absent')} and is {now.get(name, 'absent')}"
        for name in {**was, **now}
        if was.get(name) != now.get(name) and not (shared and (name not in was or name not in now))
    ]


# A digest of how a traced function computes each result, which another process can compare.
#
# A value's digest is made from its operation, that operation's parameters, and the digests of its
# operands. So it follows the wiring, and owes nothing to the order of equations, to names or to
# addresses. Sums are flattened and their terms taken in any order, because NumPyro adds over sets,
# whose order differs from one process to the next.
#
# These digests are stored data. A change to how they are made needs a new fingerprint version.

_SUMS = {"add", "add_any"}
_SYMMETRIC = {"mul", "max", "min", "and", "or", "xor", "eq", "ne"}
COPIES = frozenset({"copy", "device_put", "name", "pvary", "reshard", "sharding_constraint"})
_CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2", IN_CHUNKS}
_FACTORISATIONS = {"cholesky", "eig", "eigh", "geqrf", "lu", "qr", "svd"}
# These say where or how quickly something is computed, and not what.
_UNRELATED = re.compile(r".*(sharding|layout|mesh).*|name|weak_type|unroll|donated_invars")
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
_BITS = 128


class Trait(enum.Flag):
    """What lies on the way to a value."""

    NONE = 0
    VARIES = enum.auto()
    """An argument of the function."""
    OPAQUE = enum.auto()
    """A call of Python, of which a trace shows nothing."""
    DELICATE = enum.auto()
    """A solver's loop, or a factorisation of constants. Devices agree less closely on those."""
    CHUNKED = enum.auto()
    """A call of a chunked model's."""


class Flow(NamedTuple):
    """How a value came about."""

    digest: int
    terms: int
    """The sum of its terms' digests, if it is a sum, and else its digest."""
    traits: Trait


def dataflow(
    traced: Traced, input_names: Sequence[str], name_constant: Callable[[Any], str] = array_digest
) -> list[Flow]:
    """The flow of each leaf of a function's result. `input_names` names the leaves it takes."""
    walker = _Walker(name_constant)
    constants = [walker.constant(value) for value in traced.constants]
    named = zip(input_names, traced.used, strict=True)
    inputs = [_flow(("input", name), traits=Trait.VARIES) for name, is_used in named if is_used]
    return walker.walk(_upstream.lower_jaxpr(traced.jaxpr), [*constants, *inputs])


def _flow(label: object, operands: Iterable[Flow] = (), traits: Trait = Trait.NONE) -> Flow:
    digests = []
    for operand in operands:
        digests.append(operand.digest)
        if operand.traits is not traits:
            traits |= operand.traits
    hashed = hashlib.blake2b(repr((label, digests)).encode(), digest_size=_BITS // 8)
    digest = int.from_bytes(hashed.digest())
    return Flow(digest, digest, traits)


class _Walker:
    def __init__(self, name_constant: Callable[[Any], str]) -> None:
        self._name_constant = name_constant

    def constant(self, value: Any) -> Flow:
        return _flow(("constant", self._name_constant(value)))

    def walk(self, jaxpr: AnyJaxpr, operands: Sequence[Flow]) -> list[Flow]:
        constants, inputs, outputs = variables(jaxpr)
        flows = (*map(self.constant, own_constants(jaxpr)), *operands)
        known = dict(zip((*constants, *inputs), flows, strict=True))

        def read(atom: Any) -> Flow:
            if not is_literal(atom):
                return known[atom]
            is_plain = isinstance(aval_of(atom).dtype, np.dtype)
            return self.constant(
                np.asarray(atom.val, aval_of(atom).dtype) if is_plain else atom.val
            )

        for equation in jaxpr.eqns:
            results = self._apply(equation, [read(atom) for atom in equation.invars])
            known.update(zip(equation.outvars, results, strict=True))
        return [read(atom) for atom in outputs]

    def _apply(self, equation: JaxprEqn, operands: list[Flow]) -> list[Flow]:
        name, kinds = equation.primitive.name, [_kind(var) for var in equation.outvars]
        if name in COPIES or (
            name == "convert_element_type" and kinds == [_kind(equation.invars[0])]
        ):
            return operands
        if name in _CALLS:
            results = self.walk(next(inner_jaxprs(equation)), operands)
            if name == IN_CHUNKS:
                return [flow._replace(traits=flow.traits | Trait.CHUNKED) for flow in results]
            return results
        if name in _SUMS:
            terms = sum(operand.terms for operand in operands) % 2**_BITS
            return [Flow(_flow(("sum", terms, kinds)).digest, terms, _traits(operands))]
        if name == "cond":
            # Operands come in the order in which they were met, so they are known by their flows.
            branches = [self.walk(body, operands[1:]) for body in inner_jaxprs(equation)]
            return [_flow("cond", [operands[0], *ways]) for ways in zip(*branches, strict=True)]
        if name == "scan":
            return self._scan(equation, operands)
        if name == "while":
            return self._while(equation, operands)
        if reader := reader_of(equation):
            if not operands:  # a whole array, which is streamed or not as the device suits
                return list(map(self.constant, reader.arrays))
            read = zip(reader.arrays, kinds, strict=True)
            return [_flow(("read", kind), [self.constant(x), *operands]) for x, kind in read]
        if name in _SYMMETRIC:
            operands = sorted(operands, key=lambda operand: operand.digest)
        traits = Trait.OPAQUE if "callback" in name else Trait.NONE
        if name in _FACTORISATIONS and Trait.VARIES not in _traits(operands):
            traits = Trait.DELICATE
        for body in inner_jaxprs(equation):
            slots = [_flow(("slot", n)) for n in range(len(variables(body)[1]))]
            operands = [*operands, *self.walk(body, slots)]
        params = _parameters(equation)
        return [_flow((name, params, n, kind), operands, traits) for n, kind in enumerate(kinds)]

    def _scan(self, equation: JaxprEqn, operands: list[Flow]) -> list[Flow]:
        fixed, carried = scan_layout(equation)
        carry = [_flow(("carry", n), [x]) for n, x in enumerate(operands[fixed : fixed + carried])]
        rows = [_flow("row", [x]) for x in operands[fixed + carried :]]
        results = self.walk(equation.params["jaxpr"], [*operands[:fixed], *carry, *rows])
        settings = equation.params["length"], equation.params["reverse"]
        loop = _flow(("scan", settings), [*carry, *results[:carried]])
        return [_flow(min(n, carried), [loop, result]) for n, result in enumerate(results)]

    def _while(self, equation: JaxprEqn, operands: list[Flow]) -> list[Flow]:
        params = equation.params
        middle, end = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        carry = [_flow(("carry", n), [x]) for n, x in enumerate(operands[end:])]
        test = self.walk(params["cond_jaxpr"], [*operands[:middle], *carry])
        results = self.walk(params["body_jaxpr"], [*operands[middle:end], *carry])
        loop = _flow("while", [*carry, *test, *results], Trait.DELICATE)
        return [_flow(n, [loop]) for n in range(len(results))]


def _traits(flows: Iterable[Flow]) -> Trait:
    return functools.reduce(operator.or_, (flow.traits for flow in flows), Trait.NONE)


def _kind(atom: Any) -> tuple[str, tuple[int, ...]]:
    return _dtype_name(getattr(atom.aval, "dtype", None)), getattr(atom.aval, "shape", ())


@functools.cache
def _dtype_name(dtype: object) -> str:
    return str(dtype)


def _parameters(equation: JaxprEqn) -> list[tuple[str, str]]:
    named = sorted(equation.params.items())
    return [(name, _text(value)) for name, value in named if not _UNRELATED.fullmatch(name)]


def _text(value: Any) -> str:
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_text, value))})"
    if isinstance(value, set | frozenset):
        return f"{{{', '.join(sorted(map(_text, value)))}}}"
    if isinstance(value, np.ndarray):
        return array_digest(value)
    if isinstance(value, int | np.integer):
        return str(int(value))
    if is_jaxpr(value) or (callable(value) and not isinstance(value, type)):
        return "code"
    return _ADDRESS.sub("", repr(value))
