"""The grammar of `collect_fields`."""

import jax.numpy as jnp
import numpy as np
import pytest

from numpyro_lowmem._collect.collect_fields import name_leaves, parse_rules, select_fields

SITES = ["beta_1", "beta_2", "mu", "a.b", "x[0]", "x0", "star*", "starry"]
DRAW = {**{name: np.zeros(2, np.float32) for name in SITES}, "n": np.zeros(2, np.int32)}


def kept(collect_fields):
    schema = select_fields(
        DRAW, name_leaves(DRAW, "posterior", "z"), parse_rules(collect_fields)
    ).schema
    return {field.name: field.stored or "moments" for field in schema.fields}


ALL = kept(None)


def only(*names):
    return {name: ALL[name] for name in names}


def without(*names):
    return only(*(name for name in ALL if name not in names))


@pytest.mark.parametrize(
    "collect_fields, expected",
    [
        (["z.mu", "z.beta_*"], only("mu", "beta_1", "beta_2")),
        ({"z": ["mu", "beta_*"]}, only("mu", "beta_1", "beta_2")),
        ("z.mu", only("mu")),
        ([], ALL),
        (["z"], ALL),
        ({"z": []}, {}),
        (["~z.mu"], without("mu")),
        ({"z": ["~mu"]}, without("mu")),
        (["~z.beta_2", "z.beta_*"], only("beta_1")),
        (["z.a.b", "z.x[0]", "z.star*"], only("a.b", "x[0]", "star*")),
        ({"z.beta_*": False}, without("beta_1", "beta_2")),
        ({"z.mu": True, "z.*": False}, only("mu")),
        ({"z.b*": "moments", "z.*_2": False}, {**without("beta_2"), "beta_1": "moments"}),
        ({"z.*_2": False, "z.b*": "moments"}, {**ALL, "beta_1": "moments", "beta_2": "moments"}),
        ({"z": {"mu": jnp.float16, "n": "moments"}}, {**ALL, "mu": "float16", "n": "moments"}),
        ({"z.m*": True, "z": "float16"}, {**dict.fromkeys(ALL, "float16"), **only("mu", "n")}),
        ({"z": ["mu"], "z.x0": "float16"}, {"mu": "float32", "x0": "float16"}),
        ({"z.mu": "float64"}, ALL),
    ],
)
def test_each_form_keeps_what_it_says(collect_fields, expected):
    assert kept(collect_fields) == expected


@pytest.mark.parametrize(
    "collect_fields, text",
    [
        (["mu"], "Did you mean 'z.mu'"),
        (["beta_*"], r"Did you mean 'z.beta_\*'"),
        ({"z.btea_1": False}, "Did you mean 'z.beta_1'"),
        (["z.x?"], "No site"),
        ({"z.mu": "moment"}, "Unknown rule 'moment'.*Did you mean 'moments'"),
        ({"z.mu": None}, "Unknown rule None"),
        ({"z.mu": "int8"}, "Unknown rule"),
        ({"z.mu": "bfloat16"}, "cannot open bfloat16"),
        ({"z.n": "float16"}, "integer"),
        ({"z.mu": True, "z.n": True}, "give a list"),
        ([{"z.mu": "float16"}], "must be text"),
        (3, "list of names or a dict"),
    ],
)
def test_a_mistake_is_named_with_its_remedy(collect_fields, text):
    with pytest.raises((TypeError, ValueError), match=text):
        kept(collect_fields)
