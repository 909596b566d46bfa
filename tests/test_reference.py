"""Every public name says what it is, and documents its arguments and its result."""

import ast
import builtins
import dataclasses
import inspect
import itertools
import re
from pathlib import Path

import pytest

import numpyro_lowmem

PACKAGE = Path(numpyro_lowmem.__file__).parent
NAMES = sorted(set(numpyro_lowmem.__all__) - {"__version__", "registry"})
# Users get these from us, so their constructors are not public.
HANDED_OUT = {"DrawArray", "Run"}


def members(cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("numpyro_lowmem")]
    found = {name: value for base in reversed(ours) for name, value in vars(base).items()}
    for name, value in found.items():
        if not name.startswith("_") or name == "__call__":
            yield name, getattr(value, "__func__", value)


def gaps(name, described, function):
    text = described.__doc__ or ""
    if not text.strip():
        yield f"{name} has no docstring"
    if function is None or ":meta private:" in text:
        return
    signature = inspect.signature(function)
    wanted = [parameter for parameter in signature.parameters if parameter not in ("self", "cls")]
    if (documented := re.findall(r":param (\w+):", text)) != wanted:
        yield f"{name} documents {documented} and takes {wanted}"
    if (signature.return_annotation is not None) != (":return:" in text):
        yield f"{name} is wrong about whether it has a result"
    for error in re.findall(r":raises (\w+):", text):
        if not (hasattr(builtins, error) or error in NAMES):
            yield f"{name} names {error}, which a user cannot import"


def fields_without_words(name):
    home = PACKAGE / f"{numpyro_lowmem._HOMES[name].replace('.', '/')}.py"
    (cls,) = (x for x in ast.parse(home.read_text()).body if getattr(x, "name", None) == name)
    for field, after in itertools.pairwise([*cls.body, None]):
        is_public = isinstance(field, ast.AnnAssign) and not field.target.id.startswith("_")
        if is_public and not isinstance(after, ast.Expr):
            yield f"{name}.{field.target.id} has no docstring"


@pytest.mark.parametrize("name", NAMES)
def test_a_public_name_is_documented_and_is_in_the_reference(name):
    value = getattr(numpyro_lowmem, name)
    if isinstance(value, type):
        is_made = not (name in HANDED_OUT or dataclasses.is_dataclass(value))
        is_made = is_made and not issubclass(value, Exception)
        found = [
            *gaps(name, value, value.__init__ if is_made else None),
            *fields_without_words(name),
        ]
        for member, own in members(value):
            if isinstance(own, property) or inspect.isfunction(own):
                found += gaps(f"{name}.{member}", own, None if isinstance(own, property) else own)
    else:
        found = list(gaps(name, value, value))
    assert not found
    pages = "".join(page.read_text() for page in (PACKAGE.parent / "docs/api").glob("*.md"))
    assert re.search(rf"^\.\. auto\w+:: {name}\b", pages, re.MULTILINE) and f"`{name}`" in pages


def test_the_source_of_every_public_object_can_be_shown():
    for value in (*(getattr(numpyro_lowmem, n) for n in NAMES), *numpyro_lowmem.registry.values()):
        assert re.search(
            rf"^(class|def) {value.__name__}\b", inspect.getsource(value), re.MULTILINE
        )


def test_the_check_finds_what_is_missing():
    def function(a, b) -> int:
        """Words.

        :param a: words.
        :raises Private: words.
        """

    assert len(list(gaps("function", function, function))) == 3
