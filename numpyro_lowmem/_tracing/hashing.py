"""Digests of data, settings and traced programs, which another process can compare.

All of them are stored data, in the fingerprints of every release. A change to how one is made needs
a new fingerprint version.
"""

import contextlib
import dataclasses
import enum
import functools
import hashlib
import inspect
import numbers
import operator
import re
import sysconfig
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from .. import _upstream
from .._runtime.devices import iter_host_rows, without_keys
from .._runtime.options import MiB
from .._runtime.stored_arrays import RowSource, buffer_key, is_stored, iter_rows, numpy_dtype
from .._runtime.types import PyTree
from .jaxpr import (
    IN_CHUNKS,
    AnyJaxpr,
    Atom,
    Traced,
    aval_of,
    inner_jaxprs,
    interpret,
    is_jaxpr,
    reader_of,
    scan_layout,
    variables,
)

_MAX_DEPTH = 6
_NARROW = {"float64": "float32", "int64": "int32"}
# Constructor arguments that are fingerprinted by tracing, and not as settings.
_NOT_SETTINGS = {"self", "model", "potential_fn"}

UNORDERED = " (unordered)"
"""Ends the digest of Python objects whose `repr` differs from one process to the next."""

_SUMS = {"add", "add_any"}
_SYMMETRIC = {"mul", "max", "min", "and", "or", "xor", "eq", "ne"}
COPIES = frozenset({"copy", "device_put", "name", "pvary", "reshard", "sharding_constraint"})
_CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2", IN_CHUNKS}
_FACTORISATIONS = {"cholesky", "eig", "eigh", "geqrf", "lu", "qr", "svd"}
# These say where or how quickly something is computed, and not what.
_UNRELATED = re.compile(r".*(sharding|layout|mesh).*|name|weak_type|unroll|donated_invars")
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
_BITS = 128

_stored_digests: ContextVar[dict[Hashable, tuple[object, str]]] = ContextVar("stored_digests")


def is_array(value: object) -> bool:
    """Return whether a value is an array of any library, or a data frame."""
    return not isinstance(value, type) and hasattr(value, "__array__") and hasattr(value, "shape")


@contextlib.contextmanager
def hashing_files_once() -> Iterator[None]:
    """Hash each memory map or store only once, assuming that none changes inside the block."""
    token = _stored_digests.set({})
    try:
        yield
    finally:
        _stored_digests.reset(token)


def array_digest(value: object, dtype: str | None = None) -> str:
    """Return an array's dtype, shape and a hash of its values, cast to `dtype` if given."""
    if (known := _stored_digests.get(None)) is None or not is_stored(value):
        return _digest(value, dtype)
    if (key := (buffer_key(value), dtype)) not in known:
        known[key] = value, _digest(value, dtype)  # while it lives, no other takes its place
    return known[key][1]


def _digest(value: Any, dtype: str | None) -> str:
    if is_stored(value) and not isinstance(value, np.ndarray):
        array, in_pieces = value, iter_rows
    else:
        array = without_keys(value) if isinstance(value, jax.Array) else np.asarray(value)
        in_pieces = iter_host_rows
    digest, note = hashlib.sha256(), ""
    for rows in in_pieces(array, 16 * MiB):
        piece = np.ascontiguousarray(rows, dtype).reshape(-1)
        if piece.dtype.hasobject:
            items = piece.tolist()
            text, has_sets = stable_repr(items), any(type(x) in (set, frozenset) for x in items)
            note = UNORDERED if has_sets or text != repr(items) else note
            digest.update(text.encode(errors="backslashreplace"))
        else:
            digest.update(piece.view("u1").data)
    return f"{dtype or numpy_dtype(array)}{list(array.shape)} #{digest.hexdigest()[:16]}{note}"


def tree_digest(tree: PyTree) -> str:
    """Hash all the arrays in a pytree."""
    if tree is None:
        return "None"
    return array_digest([array_digest(leaf) for leaf in jax.tree.leaves(tree)]).partition(" ")[2]


def is_array_digest(text: str) -> bool:
    return "] #" in text


def stable_repr(value: object) -> str:
    """Return a `repr` that is the same in every process: sets are sorted, and addresses dropped."""
    if type(value) is str:
        return repr(value)
    if type(value) is list:
        return f"[{', '.join(map(stable_repr, value))}]"
    if isinstance(value, set | frozenset):
        return f"{{{', '.join(sorted(map(stable_repr, value)))}}}"
    text = repr(value)
    if isinstance(value, dict | tuple) and ("{" in text[1:] or " at 0x" in text):
        return stable_repr(list(value.items() if isinstance(value, dict) else value))
    return type(value).__name__ if " at 0x" in text else text


def describe(value: object, name: str, depth: int = 0) -> dict[str, str]:
    """Map the path of each part of `value` to text that is the same in another process."""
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
    for suffix, part in _described_parts(value) if depth < _MAX_DEPTH else ():
        described.update(describe(part, name + suffix, depth + 1))
    return described


def _is_table(value: object) -> bool:
    """Recognise a data frame. As one array, mixed columns would become Python objects."""
    return hasattr(value, "columns") and hasattr(value, "items") and is_array(value)


def _described_parts(value: Any) -> Iterator[tuple[str, object]]:
    if isinstance(value, Mapping) or _is_table(value):
        yield from ((f"[{k!r}]", v) for k, v in value.items() if isinstance(k, str | int | tuple))
    elif isinstance(value, list | tuple):
        yield from ((f"[{i}]", part) for i, part in enumerate(value))
    elif isinstance(value, functools.partial):
        yield "", value.func
        yield from _described_parts(value.args)
        yield from ((f".{key}", part) for key, part in value.keywords.items())
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield from ((f".{f.name}", getattr(value, f.name, None)) for f in dataclasses.fields(value))
    elif not callable(value):
        # Of an unknown object only the arrays count: its other attributes may be clocks or ids.
        attributes = getattr(value, "__dict__", {})
        yield from ((f".{key}", part) for key, part in attributes.items() if is_array(part))


def data_digests(tree: PyTree) -> list[str]:
    """Return sorted digests of a call's arrays as JAX sees them, however they are passed."""
    digests = []
    for leaf in jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, dict)):
        if isinstance(leaf, dict) or _is_table(leaf):
            digests += data_digests([part for _, part in leaf.items()])
        elif is_array(leaf) and hasattr(leaf, "dtype"):
            dtype = numpy_dtype(leaf) if is_stored(leaf) else leaf.dtype
            if getattr(dtype, "kind", "O") in "biufc":
                digests.append(array_digest(leaf, _NARROW.get(str(dtype))))
    return sorted(digests)


def closure_digests(function: object, seen: set[int] | None = None) -> dict[str, str]:
    """Return digests, by name, of the arrays in a function's closure, defaults and globals."""
    seen = set() if seen is None else seen
    if id(function) in seen:
        return {}
    seen.add(id(function))
    found: dict[str, str] = {}
    for name, value in direct_references(function):
        if not callable(value):
            found.update({k: v for k, v in describe(value, name).items() if is_array_digest(v)})
        elif not isinstance(value, type):
            found.update(closure_digests(value, seen))
    return found


def direct_references(function: Any) -> Iterator[tuple[str, object]]:
    """Yield the name and the value of each object that a callable refers to directly."""
    if isinstance(function, functools.partial):
        yield "func", function.func
        yield from ((f"args[{i}]", value) for i, value in enumerate(function.args))
        yield from function.keywords.items()
    elif hasattr(function, "__func__"):
        yield from (("self", function.__self__), ("method", function.__func__))
        yield from getattr(function.__self__, "__dict__", {}).items()
    elif not hasattr(function, "__code__"):  # a handler, or another callable object
        yield from getattr(function, "__dict__", {}).items()
    elif is_user_code(function.__code__.co_filename):
        yield from closure_variables(function)
        yield from (
            (f"defaults[{i}]", value) for i, value in enumerate(function.__defaults__ or ())
        )
        scope = function.__globals__
        for name in global_names(function.__code__):
            if name in scope and not isinstance(scope[name], ModuleType):
                yield name, scope[name]
            elif name in scope and is_user_module(scope[name]):  # as in `config.X`
                held = vars(scope[name])
                used = (key for key in global_names(function.__code__) if key in held)
                yield from ((f"{name}.{key}", held[key]) for key in used)


def closure_variables(function: FunctionType) -> Iterator[tuple[str, object]]:
    """Yield the name and the value of each variable in a function's closure."""
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents
        except ValueError:  # not assigned yet
            continue


def is_user_code(file: str) -> bool:
    """Return whether a source file lies outside the directories of installed packages.

    Debian, Ubuntu and Colab call theirs `dist-packages`. Python's own files count as the user's
    here, since a decorator such as `contextmanager` closes over the user's function.
    """
    return "site-packages" not in file and "dist-packages" not in file


def is_user_module(module: ModuleType) -> bool:
    """Return whether a module has a file that is neither an installed package's nor Python's."""
    file = vars(module).get("__file__") or ""
    return bool(file) and is_user_code(file) and not file.startswith(sysconfig.get_path("stdlib"))


def global_names(code: CodeType) -> Iterator[str]:
    """Yield the globals and attributes that some code, or a function inside it, names."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from global_names(constant)


def constructor_settings(
    owner: object, prefix: str, skipped: Collection[str] = ()
) -> dict[str, str]:
    """Describe the attributes that hold the arguments of an object's constructors."""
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


def differences(
    was: Mapping[str, object], now: Mapping[str, object], shared: bool = False
) -> list[str]:
    """Return a line for each entry that differs. With `shared`, only those that both have."""
    return [
        f"{name} was {was.get(name, 'absent')} and is {now.get(name, 'absent')}"
        for name in {**was, **now}
        if was.get(name) != now.get(name) and not (shared and (name not in was or name not in now))
    ]


# Dataflow digests


class Trait(enum.Flag):
    """The kinds of operation that a value depends on."""

    NONE = 0
    VARIES = enum.auto()
    """An argument of the function."""
    OPAQUE = enum.auto()
    """A Python callback, whose code a trace does not show."""
    DELICATE = enum.auto()
    """A solver's loop, or a factorisation of constants. Devices agree less closely on those."""
    CHUNKED = enum.auto()
    """A call of a chunked model."""


class Flow(NamedTuple):
    """A digest of how a value is computed."""

    digest: int
    terms: int
    """For a sum, the sum of its terms' digests. Otherwise the same as `digest`."""
    traits: Trait


def dataflow(
    traced: Traced,
    input_names: Sequence[str],
    name_constant: Callable[[Any], str] = array_digest,
) -> list[Flow]:
    """Return the flow of each leaf of a function's result, given names for its arguments' leaves.

    A value's digest hashes its operation, that operation's parameters, and its operands' digests.
    So it does not depend on the order of equations, on names or on addresses. Sums are flattened
    and their terms taken in any order, because NumPyro adds over sets, whose order varies.
    """
    hasher = _DataflowHasher(name_constant)
    constants = [hasher.constant(value) for value in traced.constants]
    named = zip(input_names, traced.used, strict=True)
    inputs = [_flow(("input", name), traits=Trait.VARIES) for name, is_used in named if is_used]
    return hasher.walk(_upstream.lower_jaxpr(traced.jaxpr), [*constants, *inputs])


def _flow(label: object, operands: Iterable[Flow] = (), traits: Trait = Trait.NONE) -> Flow:
    digests = []
    for operand in operands:
        digests.append(operand.digest)
        if operand.traits is not traits:
            traits |= operand.traits
    hashed = hashlib.blake2b(repr((label, digests)).encode(), digest_size=_BITS // 8)
    digest = int.from_bytes(hashed.digest())
    return Flow(digest, digest, traits)


class _DataflowHasher:
    def __init__(self, name_constant: Callable[[Any], str]) -> None:
        self._name_constant = name_constant

    def constant(self, value: RowSource) -> Flow:
        return _flow(("constant", self._name_constant(value)))

    def literal(self, atom: Literal) -> Flow:
        dtype = aval_of(atom).dtype
        is_plain = isinstance(dtype, np.dtype)
        return self.constant(np.asarray(atom.val, dtype) if is_plain else atom.val)

    def walk(self, jaxpr: AnyJaxpr, operands: Sequence[Flow]) -> list[Flow]:
        return interpret(jaxpr, operands, self._apply, self.literal, self.constant)

    def _apply(self, equation: JaxprEqn, operands: list[Flow]) -> list[Flow]:
        name, kinds = equation.primitive.name, [_type_of(var) for var in equation.outvars]
        if name in COPIES or (
            name == "convert_element_type" and kinds == [_type_of(equation.invars[0])]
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


def _type_of(atom: Atom) -> tuple[str, tuple[int, ...]]:
    return _dtype_name(getattr(atom.aval, "dtype", None)), getattr(atom.aval, "shape", ())


@functools.cache
def _dtype_name(dtype: object) -> str:
    return str(dtype)


def _parameters(equation: JaxprEqn) -> list[tuple[str, str]]:
    named = sorted(equation.params.items())
    return [(name, _param_text(value)) for name, value in named if not _UNRELATED.fullmatch(name)]


def _param_text(value: object) -> str:
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_param_text, value))})"
    if isinstance(value, set | frozenset):
        return f"{{{', '.join(sorted(map(_param_text, value)))}}}"
    if isinstance(value, np.ndarray):
        return array_digest(value)
    if isinstance(value, int | np.integer):
        return str(int(value))
    if is_jaxpr(value) or (callable(value) and not isinstance(value, type)):
        return "code"
    return _ADDRESS.sub("", repr(value))
