"""A data frame means in chunks what it means to pandas, or the model is refused."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest

from numpyro_lowmem import chunked
from numpyro_lowmem._chunked.frames import Series
from tests.chunked import forms
from tests.chunked.checks import assert_same_density

pytestmark = pytest.mark.usefixtures("x64")
DATA = forms.make_data(45)
GROUP, SEEN = DATA["group"], DATA["seen"]
FRAME = pd.DataFrame(
    {
        "y": DATA["y"],
        "gaps": np.where(SEEN, DATA["positive"], np.nan),
        "text": pd.Categorical.from_codes(np.where(SEEN, GROUP, -1), list("abcd")),
        "year": pd.Categorical(GROUP + 2019),
        "dose": pd.Categorical((GROUP * 10).astype(str)),
        "grade": pd.Categorical(GROUP + 1, [4, 3, 2, 1], ordered=True),
    },
    index=np.arange(45)[::-1],
)


def with_terms(*texts):
    def model(d):
        weights = numpyro.sample("weights", dist.Normal().expand([len(texts)]).to_event())
        terms = [jnp.asarray(eval(text, {"d": d, "jnp": jnp}), float) for text in texts]
        numpyro.sample("y", dist.Normal(weights @ jnp.stack(terms)), obs=d["y"].values)

    return model


def test_columns_do_what_pandas_does():
    model = with_terms(
        *("d.year.cat.codes.values", "d.year.values.codes", "d.year.to_numpy() - 2020"),
        *("d.text.cat.codes.values", "(d.text == 'b').values", "(d.text != 1).values"),
        *("d.text.isin(['a', 'c']).values", "d.text.isna().values", "(d.grade > 2).values"),
        *("d.dose.astype(int).values", "d.dose.to_numpy(dtype=float)", "d.gaps.isna().values"),
        *("d.gaps.fillna(2).values", "d.gaps.to_numpy(na_value=3)", "d.y.clip(upper=0).values"),
        *("d.y.where(d.y > 0, 1).values", "d.y.values * len(d.text.cat.categories)"),
    )
    assert_same_density(chunked(model, "d", 16), model, FRAME)


@pytest.mark.parametrize(
    "text, message",
    [
        ("d.text.to_numpy()", r"d\['text'\] are no numbers. Take its .cat.codes"),
        ("d.y.shift().values", "a column of a table has no 'shift'. Precompute"),
        ("(d.year == d.year).values", "cannot be compared with another column"),
    ],
)
def test_what_a_chunk_of_a_column_cannot_do_is_named(text, message):
    with pytest.raises((AttributeError, ValueError), match=message):
        numpyro.handlers.seed(chunked(with_terms(text), "d", 16), 0)(FRAME)


def test_a_stand_in_that_differs_from_pandas_is_found_out(monkeypatch):
    monkeypatch.setattr(Series, "clip", lambda self, upper: self)
    model = chunked(with_terms("d.y.clip(upper=0).values"), "d", 16)
    with pytest.raises(ValueError, match="site 'y' comes out otherwise"):
        numpyro.handlers.seed(model, 0)(FRAME)
