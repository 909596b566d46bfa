"""Edits that a comparison of numbers would pass, and data whose last bits a GPU has changed."""

import functools
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

from numpyro_lowmem import LowMemMCMC, LowRankNUTS, ResumeError, chunked
from numpyro_lowmem._fingerprint import environment
from numpyro_lowmem._fingerprint.functions import ConstantNamer
from numpyro_lowmem._kernels import nuts
from numpyro_lowmem._tracing.references import UserCode
from tests.job.drivers import Script, X
from tests.job.test_contract import with_an_idle_line
from tests.support import KEY, Walk, assert_identical, walk
from tools.stand_in import standing_in

HAIR = 1 + 1e-5


def written(text, name="model", **scope):
    """A function as it is after the user has edited this module's file."""
    made = {}
    exec(compile(text, __file__, "exec"), vars(sys.modules[__name__]), made)
    return functools.partial(made[name], **scope) if scope else made[name]


def test_comments_and_local_names_are_no_edit_of_the_code():
    was = UserCode.of(written("def model(x):\n  a = x + 1.5\n  return a"))
    same = 'def model(z):\n  "Says why."\n  b = (z  # a comment\n + 1.5)\n  return b'
    assert not was.edited_functions(UserCode.of(written(same)))
    for edit in ("x + 1.50001", "x - 1.5", "x + HAIR"):
        now = UserCode.of(written(f"def model(x):\n  a = {edit}\n  return a"))
        assert was.edited_functions(now) == ["the code of model has changed"]


@pytest.mark.full_but("predict")
@pytest.mark.parametrize("driver", ["sample", "predict", "fit"])
def test_an_upgrade_of_jax_does_not_hide_a_small_edit(driver, store, monkeypatch):
    getattr(Script(), driver)(store)
    monkeypatch.setattr(jax, "__version__", "9.9")
    with pytest.raises(ResumeError, match="noise has changed"):
        getattr(Script(noise=10.0001), driver)(store)


def test_an_upgrade_of_jax_does_not_hide_an_edit_of_a_kernel(store, monkeypatch):
    def kernel(shift):
        text = f"def sample(self, *a):\n  s = Walk.sample(self, *a)\n  return s._replace(i={shift})"
        return type("Own", (Walk,), {"sample": written(text, "sample"), "__module__": __name__})()

    walk(kernel=kernel("s.i + 1"), store=store)
    monkeypatch.setattr(jax, "__version__", "9.9")
    with pytest.raises(ResumeError, match="the code of sample has changed"):
        walk(kernel=kernel("s.i + 2"), store=store, if_exists="resume")


@pytest.mark.full
def test_an_upgrade_of_jax_alone_is_no_edit(store, monkeypatch):
    results = Script().fit(store)
    monkeypatch.setattr(jax, "__version__", "9.9")
    assert_identical(with_an_idle_line(Script()).fit(store), results)


@pytest.mark.full
def test_a_small_edit_inside_a_callback_is_refused(store):
    def predict(text="x * factor", factor=2.0):
        simulate = written(f"def model(x, factor):\n  return np.float32({text})", factor=factor)

        class Simulated(Script):
            def model(self):
                def model(x, notes):
                    level = numpyro.sample("level", dist.Normal())
                    made = jax.pure_callback(simulate, level, level, vmap_method="sequential")
                    numpyro.deterministic("made", made)

                return model

        return Simulated().predict(store, {"level": np.float32([1, 2, 3])})

    assert_identical(predict(), predict())
    with pytest.raises(ResumeError, match="the code of model has changed"):
        predict("x * factor * 1.00001")
    with pytest.raises(ResumeError, match="factor has changed"):
        predict(factor=2.00002)


def low_rank(store, kind=LowRankNUTS, slope=1.0):
    @jax.custom_jvp
    def same(x):
        return x

    same.defjvp(lambda primals, tangents: (primals[0], slope * tangents[0]))

    def model():
        numpyro.sample("y", dist.Normal(same(numpyro.sample("a", dist.Normal()))), obs=1.0)

    kernel = kind(model, max_tree_depth=2)
    LowMemMCMC(kernel, num_warmup=0, num_samples=2, store=store, if_exists="resume").run(KEY)


@pytest.mark.full
def test_the_users_code_in_and_around_our_kernel_is_exact_when_ours_changes(store, monkeypatch):
    def shrinking(factor):
        class Shrinking(LowRankNUTS):
            def sample(self, *args):
                state = super().sample(*args)
                return state._replace(energy=factor * state.energy)

        return Shrinking

    low_rank(store, shrinking(0.5))
    step = nuts.next_state
    monkeypatch.setattr(
        nuts, "next_state", lambda *a, **k: step(*a, **k)._replace(i=1 + a[0].i * 1)
    )
    low_rank(store, shrinking(0.5))
    with pytest.raises(ResumeError, match="differs in the kernel's step"):
        low_rank(store, shrinking(0.5 * HAIR))
    with pytest.raises(ResumeError, match="differs in the gradient of the model"):
        low_rank(store, shrinking(0.5), slope=HAIR)


@pytest.mark.full
def test_rows_in_a_file_are_fingerprinted_without_the_loop(store, tmp_path, monkeypatch):
    def predict(noise=10.0):
        class Streamed(Script):
            def model(self):
                return chunked(super().model(), "x", 8)

        return Streamed(x=np.load(tmp_path / "x.npy", mmap_mode="r"), noise=noise).predict(store)

    np.save(tmp_path / "x.npy", X)
    results = predict()
    monkeypatch.setattr("numpyro_lowmem._tiling.streaming._CPU_SLAB_BYTES", 64)
    assert_identical(predict(), results)
    with pytest.raises(ResumeError, match="the traced program differs .*'y'"):
        predict(10 * HAIR)


def scattered(seed, groups, width=40):
    """Sums by group, added in an order that depends on the seed, as a GPU's does on chance."""
    terms = np.random.default_rng(0).normal(size=groups * width).astype("f4")
    order = np.random.default_rng(seed).permutation(terms.size)
    return jax.ops.segment_sum(terms[order], order % groups, groups)


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:Resuming in another environment")
@pytest.mark.parametrize(
    "driver, given", [("sample", jnp.asarray), ("predict", np.array), ("fit", np.float64)]
)
def test_on_an_accelerator_data_may_be_added_up_in_another_order(driver, given, store):
    def run(store, seed, edit=1.0):
        x = scattered(seed, X.size).reshape(X.shape).at[3, 0].multiply(edit)
        return getattr(Script(x=given(x)), driver)(store)

    assert not np.array_equal(scattered(1, X.size), scattered(2, X.size))
    with standing_in():
        results = run(store, 1)
        with pytest.raises(ResumeError, match=r"args\[0\]"):
            run(store, 2, edit=1.001)
        assert_identical(run(store, 2), results)


def test_among_many_rounded_values_one_that_is_edited_is_seen():
    first = ConstantNamer({}, {}, on_accelerator=True)
    name = first.name(scattered(1, 100_000, 8))

    def named(array):
        return ConstantNamer(first.sketches, first.stripes, on_accelerator=True).name(array)

    again = scattered(2, 100_000, 8)
    assert named(again) == name
    for place in np.flatnonzero(np.abs(again) > 1)[::20_000]:
        assert named(again.at[place].multiply(1.002)) != name


@pytest.mark.parametrize(
    ("directory", "is_installed"),
    [("site-packages", True), ("dist-packages", True), ("project", False)],
)
def test_an_installed_library_without_a_version_attribute_has_its_version_recorded(
    directory, is_installed, tmp_path, monkeypatch
):
    """Or else an upgrade of it would be taken for an edit of the model, and refused."""
    name, root = f"library_in_{directory.replace('-', '_')}", tmp_path / directory
    (metadata := root / f"{name}-1.2.dist-info").mkdir(parents=True)
    (metadata / "METADATA").write_text(f"Name: {name}\nVersion: 1.2\n")
    module = types.ModuleType(name)
    module.jax, module.__file__ = jax, str(root / f"{name}.py")
    monkeypatch.syspath_prepend(root)
    monkeypatch.setitem(sys.modules, name, module)
    assert environment.tracing_conditions(None).get(name) == ("1.2" if is_installed else None)
