"""`LowMemSVI`: stock's interface on top of compiled steps."""

import contextlib
import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.infer import SVI
from numpyro.infer.svi import SVIRunResult
from numpyro.optim import Minimize

from .. import _upstream
from .._runtime import digest
from .._runtime.arguments import checked_call, require_model_arguments
from .._runtime.budget import resolve_budget
from .._runtime.devices import (
    computing_on,
    device_of,
    move_to,
    resolve_device,
    to_host,
)
from .._runtime.forecast import Forecast
from .._runtime.messages import say
from .._runtime.options import Options, current_options, options
from .._runtime.sizes import whole_number
from .._runtime.timing import Stopwatch, Timing
from .._store.location import Location, StorePath
from .._store.target import IfExists, Target
from .checkpoint import Checkpoints
from .feed import Feed, make_feed
from .fitting import FitProgress, Fitting, stack_size
from .forecast import forecast
from .lifted import factor_shape
from .loop import Loop, Rules, StateChanges
from .losses import LossWatch, report_bad_step, reproducible
from .result import FitResult, on_host
from .scaling import ScaleSites, describe_scales, row_scales
from .self_compiling import Same, SelfCompiling
from .state import Seed, first_state, owned_copy


class LowMemSVI(SVI):
    """`numpyro.infer.SVI`, with steps that compile themselves and run where the data is.

    >>> import jax, numpyro
    >>> def model(y):
    ...     mean = numpyro.sample("mean", numpyro.distributions.Normal())
    ...     numpyro.sample("y", numpyro.distributions.Normal(mean), obs=y)
    >>> guide = numpyro.infer.autoguide.AutoNormal(model)
    >>> svi = LowMemSVI(model, guide, numpyro.optim.Adam(0.05), numpyro.infer.Trace_ELBO())
    >>> data = {"y": jax.numpy.ones(1000)}
    >>> result = svi.fit(jax.random.key(0), 500, batches=data, batch_size=50, progress_bar=False)
    >>> round(float(guide.median(result.params)["mean"]))
    1

    Keywords go to the model, so the device and `jit_updates` come from `options`. A state that
    you hold always stays valid.
    """

    last_good_state: Any = None
    """After `run` has met a loss that is not finite, the state before that step."""
    timing: Timing | None = None
    """Where the time of the latest `run` or `fit` went. Print it for a table."""

    def __init__(self, model: Any, guide: Any, optim: Any, loss: Any, **static_kwargs: Any) -> None:
        super().__init__(model, guide, optim, loss, **static_kwargs)
        self._options = current_options()
        self._reset()

    def init(self, rng_key: Any, *args: Any, init_params: Any = None, **kwargs: Any) -> Any:
        """The first state. See `numpyro.infer.SVI.init`."""
        if _upstream.is_tracing():
            return super().init(rng_key, *args, init_params=init_params, **kwargs)
        with self._placed((args, kwargs)) as device:
            return move_to(self._first(rng_key, init_params, args, kwargs, device).make(), device)

    def update(
        self, svi_state: Any, *args: Any, forward_mode_differentiation: bool = False, **kwargs: Any
    ) -> tuple[Any, Any]:
        """One step, compiled. See `numpyro.infer.SVI.update`."""
        state, loss = self._step("update", forward_mode_differentiation, svi_state, args, kwargs)
        if not _upstream.is_tracing():
            self._watch.see(loss)
        return state, loss

    def stable_update(
        self, svi_state: Any, *args: Any, forward_mode_differentiation: bool = False, **kwargs: Any
    ) -> tuple[Any, Any]:
        """One step, compiled, that is skipped if it is not finite. See `SVI.stable_update`."""
        return self._step("stable_update", forward_mode_differentiation, svi_state, args, kwargs)

    def evaluate(self, svi_state: Any, *args: Any, **kwargs: Any) -> Any:
        """The loss at a state, compiled. See `numpyro.infer.SVI.evaluate`."""
        return self._step("evaluate", False, svi_state, args, kwargs)[1]

    def run(
        self,
        rng_key: Any,
        num_steps: int,
        *args: Any,
        progress_bar: bool = True,
        stable_update: bool = False,
        forward_mode_differentiation: bool = False,
        init_state: Any = None,
        init_params: Any = None,
        **kwargs: Any,
    ) -> SVIRunResult:
        """Take `num_steps` steps, many to a compiled call. See `numpyro.infer.SVI.run`."""
        if _upstream.is_tracing() or _upstream.runs_eagerly() or num_steps < 1:
            return super().run(
                rng_key,
                num_steps,
                *args,
                progress_bar=progress_bar and not _upstream.is_tracing(),
                stable_update=stable_update,
                forward_mode_differentiation=forward_mode_differentiation,
                init_state=init_state,
                init_params=init_params,
                **kwargs,
            )
        self.last_good_state = None
        with self._timed() as watch, self._placed((args, kwargs)) as device:
            args, kwargs = move_to((args, kwargs), device)
            step = self._stepper(stable_update, forward_mode_differentiation)

            def looping(seed: Seed) -> Loop:
                rules = Rules(guarded=not stable_update)
                return self._loop(
                    lambda state, _: step(state, *args, **kwargs), seed, None, rules, device, watch
                )

            seed, first = self._seed(rng_key, init_state, init_params, args, kwargs, device), []
            try:
                loop = looping(seed)
            except StateChanges:  # only the first step does that, and stock takes it as it is
                state, loss = step(seed.make(), *args, **kwargs)
                loop, first = looping(Seed.copying(self, state)), [loss]
            del seed

            def on_bad_step(step: int, loss: Any) -> bool:
                self.last_good_state = owned_copy(loop.carry.state)
                report_bad_step(
                    step + len(first),
                    loss,
                    "The run goes on, as in stock; svi.last_good_state is the state before",
                )
                return True

            rest = num_steps - len(first)
            losses, _ = Fitting(loop, rest, self.get_params, on_bad_step, progress_bar).run()
            losses = np.concatenate([first, losses]) if first else losses
            state = loop.carry.state
            return SVIRunResult(self.get_params(state), state, jnp.asarray(losses))

    def fit(
        self,
        rng_key: Any,
        num_steps: int,
        *,
        model_args: Sequence[Any] = (),
        model_kwargs: Mapping[str, Any] | None = None,
        batches: Any = None,
        batch_size: int | None = None,
        num_rows: int | None = None,
        scale_likelihood: bool = True,
        keep_best: bool = False,
        smoothing: int = 50,
        patience: int | None = None,
        callback: Callable[[FitProgress], Any] | None = None,
        callback_every: int = 100,
        store: StorePath | None = None,
        if_exists: IfExists = "error",
        device: Any = None,
        init_params: Any = None,
        stable_update: bool = False,
        progress_bar: bool = True,
    ) -> FitResult:
        """`run`, with minibatches, the best params, early stopping and resume.

        :param batches: a dict of arrays, which are passed by keyword, or a tuple, passed after
            `model_args`. They may be memory maps or TensorStore arrays, and are shuffled from the
            key. Or an iterable of such batches, which is taken in its own order.
        :param batch_size: the rows in a batch. For an iterable, by default those of its first.
        :param num_rows: the rows of the whole data set, for an iterable.
        :param scale_likelihood: scale each per-row site by `num_rows / batch_size`, unless the
            model already does.
        :param keep_best: return the params at which the smoothed loss was lowest.
        :param smoothing: the span of the loss's exponential moving average, in steps.
        :param patience: stop after this many steps without a lower smoothed loss.
        :param callback: called with a `FitProgress` every `callback_every` steps. A true result
            stops the fit.
        :param store: a path at which to commit the losses and the state.
        :param if_exists: `"error"`, `"resume"` or `"overwrite"`.
        :param device: where to compute. By default, where the data is.
        """
        if _upstream.is_tracing():
            raise ValueError("`fit` cannot run under jit or vmap. Use `run` there.")
        num_steps = whole_number(num_steps, "num_steps")
        callback_every = whole_number(callback_every, "callback_every")
        rules = Rules(
            bool(keep_best),
            whole_number(smoothing, "smoothing"),
            None if patience is None else whole_number(patience, "patience"),
            guarded=not stable_update,
        )
        if callback is not None and not callable(callback):
            raise TypeError(f"callback must be a function of one argument, not {callback!r}.")
        if batches is None and (batch_size or num_rows):
            raise ValueError("batch_size and num_rows need the data in batches=.")
        target = Target(None if store is None else Location(store), if_exists, table="fit")
        target.inspect()
        feed = (
            None if batches is None else make_feed(batches, batch_size, num_rows, to_host(rng_key))
        )
        call = checked_call(None, model_args, model_kwargs)

        with self._placed(call, device) as device, contextlib.ExitStack() as stack:
            watch = stack.enter_context(self._timed())
            call = move_to(call, device)
            example = None if feed is None else jax.device_put(feed.example())
            seed = self._seed(rng_key, None, init_params, *_joined(call, example), device)
            twin = copy.copy(self)
            twin.loss = reproducible(self.loss)
            if feed is not None:
                twin.model, twin.guide = self._scaled(call, feed, seed, scale_likelihood)
            step, size = twin._stepper(stable_update, False), stack_size(feed, resolve_budget())

            def update(state: Any, batch: Any) -> tuple[Any, Any]:
                args, kwargs = _joined(call, batch)
                return step(state, *args, **kwargs)

            stacked = jax.tree.map(
                lambda x: jax.ShapeDtypeStruct((size, *x.shape), x.dtype), example
            )
            loop = self._loop(update, seed, stacked, rules, device, watch)
            del seed
            checkpoints = None
            if target.root is not None:
                given = {"rng_key": rng_key, "model_args": call[0], "model_kwargs": call[1]}
                given |= {"init_params": init_params, **vars(rules)}
                given |= {} if feed is None else {"batch_size": feed.batch_size, **feed.describe()}
                settings = {
                    k: v for name, x in given.items() for k, v in digest.describe(x, name).items()
                }
                checkpoints = Checkpoints(target, loop, num_steps, settings, device)
                stack.callback(checkpoints.close)

            def on_bad_step(step: int, loss: Any) -> bool:
                report_bad_step(step, loss, "The fit stops, and returns the state before")
                return False

            losses, stopped = Fitting(
                loop,
                num_steps,
                self.get_params,
                on_bad_step,
                progress_bar,
                feed,
                size,
                checkpoints,
                callback,
                callback_every,
            ).run()
            last = loop.carry
            has_best = math.isfinite(last.lowest)
            params = (
                self.constrain_fn(last.best)
                if keep_best and has_best
                else self.get_params(last.state)
            )
            best_step = int(last.best_step if has_best else last.step)
            return FitResult(params, last.state, jnp.asarray(losses), best_step, stopped)

    def forecast(self, *args: Any, **kwargs: Any) -> Forecast:
        """What `run` will need with these arguments of the model. For `fit`, give one batch.

        It compiles a step, but allocates no param, and leaves the guide as it was.
        """
        require_model_arguments(self.model, args, kwargs | self.static_kwargs)
        with self._placed((args, kwargs)) as device:
            args, kwargs = move_to((args, kwargs), device)
            return forecast(self, args, kwargs, device)

    @staticmethod
    def to_host(result: Any) -> Any:
        """A result, a state or params, with every array copied to the host."""
        return jax.tree.map(on_host, result)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_compiling": SelfCompiling(), "_watch": LossWatch()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Stock may have pickled it, with `install` now leading its name here.
        self._options = current_options()
        self._reset()
        self.__dict__.update(state)

    def _reset(self) -> None:
        self._compiling = SelfCompiling()
        self._watch = LossWatch()

    def _settings(self) -> Options:
        return current_options().over(self._options)

    @contextlib.contextmanager
    def _placed(self, call: Any, device: Any = None) -> Any:
        """Work on the chosen device, or else on that of the data."""
        chosen = self._settings()
        device = resolve_device(device or chosen.device) or device_of((call, self.static_kwargs))
        with options(**vars(chosen)), computing_on(device):
            yield device

    @contextlib.contextmanager
    def _timed(self) -> Iterator[Stopwatch]:
        watch = Stopwatch()
        try:
            yield watch
        finally:
            self.timing = watch.read()

    def _step(
        self, name: str, forward: bool, state: Any, args: Any, kwargs: Any
    ) -> tuple[Any, Any]:
        def method(state: Any, /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
            if name == "evaluate":
                return None, SVI.evaluate(self, state, *args, **kwargs)
            return getattr(SVI, name)(
                self, state, *args, forward_mode_differentiation=forward, **kwargs
            )

        if _upstream.is_tracing() or _upstream.runs_eagerly():
            return method(state, *args, **kwargs)
        chosen = self._settings()
        device = resolve_device(chosen.device) or device_of((args, kwargs))
        with computing_on(device):
            state, (args, kwargs) = move_to((state, (args, kwargs)), device)
            # `Minimize` reports the loss at its optimum, which no eager evaluation could check.
            if (
                chosen.jit_updates is False
                or self._compiling.is_eager
                or isinstance(self.optim, Minimize)
            ):
                return method(state, *args, **kwargs)
            parts = (self.model, self.guide, self.optim, self.loss, self.constrain_fn)
            result = self._compiling.call(
                (name, forward, *map(Same, (*parts, *self.static_kwargs.values()))),
                method,
                (lambda *a, **k: method(*a, **k)[1]) if name == "evaluate" else self._eager_loss,
                state,
                (args, kwargs),
                lambda: factor_shape(self.guide, self.optim.get_params(state.optim_state)),
            )
        self._compiling.warn_of_recompiling()
        return result

    def _eager_loss(self, state: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The loss that `update` will report. `evaluate` would leave the mutable sites out."""
        params = {**self.get_params(state), **(state.mutable_state or {})}
        key = jax.random.split(state.rng_key)[1]
        return self.loss.loss(
            key, params, self.model, self.guide, *args, **kwargs, **self.static_kwargs
        )

    def _stepper(self, stable: bool, forward: bool) -> Callable[..., Any]:
        method = self.stable_update if stable else self.update
        return lambda state, /, *a, **k: method(
            state, *a, forward_mode_differentiation=forward, **k
        )

    def _first(self, rng_key: Any, init_params: Any, args: Any, kwargs: Any, device: Any) -> Seed:
        self._reset()
        return first_state(self, *move_to((rng_key, init_params, args, kwargs), device))

    def _seed(
        self, rng_key: Any, init_state: Any, init_params: Any, args: Any, kwargs: Any, device: Any
    ) -> Seed:
        if init_state is None and type(self).init is LowMemSVI.init:
            return self._first(rng_key, init_params, args, kwargs, device)
        if init_state is None:  # a subclass has an `init` of its own
            init_state = self.init(rng_key, *args, init_params=init_params, **kwargs)
        return Seed.copying(self, move_to(init_state, device))

    def _loop(
        self, update: Any, seed: Seed, stack: Any, rules: Rules, device: Any, watch: Stopwatch
    ) -> Loop:
        def params_of(state: Any) -> Any:
            return self.optim.get_params(state.optim_state)

        shape = factor_shape(self.guide, seed.params)
        return Loop(update, params_of, seed, stack, rules, shape, device, watch)

    def _scaled(self, call: Any, feed: Feed, seed: Seed, rescale: bool) -> tuple[Any, Any]:
        """The model and the guide, with per-row sites that stand for the whole data set."""

        def invoke(function: Callable[..., Any], batch: Any) -> Any:
            args, kwargs = _joined(call, batch)
            return function(*args, **kwargs, **self.static_kwargs)

        params = self.constrain_fn(seed.params)
        model, guide = (handlers.substitute(f, params) for f in (self.model, self.guide))
        in_model, in_guide = row_scales(
            model, guide, invoke, feed.example(), feed.batch_size, feed.num_rows, rescale
        )
        if in_model:
            say(f"in batches of {feed.batch_size:,}, {describe_scales(in_model)}.")
        return ScaleSites(self.model, in_model), ScaleSites(self.guide, in_guide)


def _joined(call: Any, batch: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The model's arguments, with a batch."""
    args, kwargs = call
    if not isinstance(batch, dict):
        return (*args, *(batch or ())), kwargs
    if both := sorted(set(kwargs) & set(batch)):
        raise ValueError(f"{both} is in both model_kwargs and batches. Leave it out of one.")
    return args, {**kwargs, **batch}
