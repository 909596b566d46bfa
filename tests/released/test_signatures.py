"""A program that was written against a release keeps working."""

import json

from tests.released.conftest import FIXTURES
from tools.pin_release import documented_names, public_signatures

SECOND = FIXTURES / "0.2.0" / "documented.json"
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def breaks(was, now):
    """What a caller of the signature `was` could trip over in `now`."""
    positional = [p for p in was if p[1] in POSITIONAL]
    found = [] if now[: len(positional)] == positional else ["the positional arguments moved"]
    found += [f"{p[0]} changed" for p in was if p not in now]
    is_required = [p for p in now if p[2] is None and not p[1].startswith("VAR")]
    return found + [f"{p[0]} is new and required" for p in is_required if p not in was]


def test_the_check_knows_a_break_from_an_addition():
    a, b = ["a", "POSITIONAL_OR_KEYWORD", None], ["b", "POSITIONAL_OR_KEYWORD", "1"]
    assert not breaks([a], [a, b])
    for was, now in ([a, b], [a]), ([a, b], [b, a]), ([b], [b, a]), ([b], [[*b[:2], "2"]]):
        assert breaks(was, now)


def test_every_documented_name_takes_what_it_took(release):
    # The first release had no reference. Its names are held to that of the second.
    listed = release.folder / "documented.json"
    documented = json.loads((listed if listed.exists() else SECOND).read_text())
    now = public_signatures()
    for name, was in release.json("signatures").items():
        if name in documented:
            assert name in now
        if name == "chunked":  # its `rows` had a default that was an error
            was = [[*p[:2], "None"] if p[0] == "rows" else p for p in was]
        if f"{name}()" in documented:
            assert not breaks(was, now[name]), name


def test_what_the_reference_hides_is_not_pinned():
    names = set(documented_names())
    assert {"Run", "Run.map()", "LowMemMCMC()", "Loo.elpd", "DrawArray.mean()", "registry"} <= names
    assert not {"Run()", "Loo()", "Forecast()", "Loo.of", "Forecast.with_problems"} & names
