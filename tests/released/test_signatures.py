"""A program that was written against a release keeps working."""

from tools.pin_release import public_signatures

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


def test_every_released_name_takes_what_it_took(release):
    now = public_signatures()
    for name, was in release.json("signatures").items():
        assert name in now
        # Users get these from us. Their constructors are documented as not public.
        if was is not None and name not in ("DrawArray", "Run"):
            assert not breaks(was, now[name]), name
