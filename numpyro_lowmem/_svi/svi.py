"""`LowMemSVI`: stock's interface on top of compiled steps."""

import contextlib
import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.stages import Compiled
from numpyro import handlers
from numpyro.infer import SVI
from numpyro.infer.autoguide import AutoGuide
from numpyro.infer.svi import SVIRunResult, SVIState

from .. import _upstream
from .._arrays.origin import remember_categories
from .._chunked.arguments import has_lazy_columns
from .._chunked.bad_rows import bad_row
from .._chunked.chunking import Chunking
from .._fingerprint.environment import in_force
from .._job.job import Job, assigned
from .._memory.auto_chunk import chunking_if_needed, forecast_with_chunks
from .._minibatch.convert import Keywords, is_of_values, naming_gaps
from .._minibatch.loader import DataLoader, make_loader
from .._minibatch.prefetch import Prefetcher
from .._minibatch.scaling import ScaleSites, describe_scales, row_scales
from .._pickles import stable
from .._runtime.devices import move_to, to_host
from .._runtime.forecast import Forecast
from .._runtime.messages import say
from .._runtime.options import current_options, whole_number
from .._runtime.timing import Timing
from .._runtime.types import Arguments, Device, DeviceName, Json, Model, PRNGKey, PyTree
from .._store.backends import StorePath
from .._store.location import Location
from .._store.target import IfExists, Target
from .._tracing.compile import ProgramCache, checked_call, require_model_arguments
from .._tracing.leaks import held
from .._tracing.model_trace import unchunked
from .fingerprint import (
    Fit,
    began_with_samples,
    coded_from_the_start,
    require_followed_from_the_start,
    run_spec,
)
from .fit import (
    FitDriver,
    FitProgress,
    FitResult,
    LossWatch,
    on_host,
    report_bad_step,
    reproducible,
)
from .loop import (
    Loop,
    PendingState,
    Rules,
    StateChanges,
    Update,
    factor_shape,
    first_state,
    owned_copy,
    stock_init,
)
from .memory import advisor_of, check_init_memory, forecast
from .support_analysis import Supports, depends_on_batch
from .update import CompiledSteps, StepCall

Started = tuple[PendingState, Loop]


@stable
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

    :param model: a NumPyro model.
    :param guide: a guide with the model's arguments.
    :param optim: an optimiser of NumPyro or optax, such as `factored_adam`.
    :param loss: an ELBO, such as `Trace_ELBO()`.
    :param static_kwargs: keywords that the model and the guide get at every step.
    """

    last_good_state: SVIState | None = None
    """After `run` has met a loss that is not finite, the state before that step."""
    timing: Timing | None = None
    """Where the time of the latest `run` or `fit` went. Print it for a table."""
    _supports: Sequence[Supports] = ()
    _chunking: Chunking | None = None
    _chunked_as: Json | None = None
    """How the latest `run` or `fit` was chunked unasked. Steps that go on from it are too."""

    def __init__(
        self, model: Model, guide: Model, optim: Any, loss: Any, **static_kwargs: Any
    ) -> None:
        super().__init__(model, guide, optim, loss, **static_kwargs)
        self._options = current_options()
        self._forget_programs()

    def init(self, rng_key: PRNGKey, *args: Any, init_params: PyTree = None, **kwargs: Any) -> Any:
        """The first state, for a loop over `update`.

        :param rng_key: a key from `jax.random.key`.
        :param args: the model's arguments.
        :param init_params: values that take the place of the params' initial ones.
        :param kwargs: the model's keywords.
        :return: an `SVIState`.
        :raises MemoryError: if one step cannot fit. It names the cause and the remedy.
        """
        call = Arguments(args, kwargs)
        if _upstream.is_tracing():
            return stock_init(self, rng_key, init_params, call)
        chunking, self._chunked_as = self._chunking or self._chunking_of(call), None
        with (
            in_force(self._options, data=(call, self.static_kwargs)) as device,
            self._in_chunks(chunking),
        ):
            check_init_memory(self, rng_key, init_params, call, device, takes_steps=False)
            return move_to(self._first(rng_key, init_params, call, device).make(), device)

    def update(
        self,
        svi_state: SVIState,
        *args: Any,
        forward_mode_differentiation: bool = False,
        **kwargs: Any,
    ) -> tuple[Any, Any]:
        """Take one step. It is traced at every call, and compiled when the trace has changed.

        :param svi_state: from `init` or from the step before. It stays valid.
        :param args: the model's arguments.
        :param forward_mode_differentiation: whether to differentiate in forward mode.
        :param kwargs: the model's keywords.
        :return: the new state, and the loss.
        """
        asked = StepCall("update", forward_mode_differentiation, Arguments(args, kwargs))
        state, loss = self._step(asked, svi_state)
        if not _upstream.is_tracing():
            self._watch.see(loss)
        return state, loss

    def stable_update(
        self,
        svi_state: SVIState,
        *args: Any,
        forward_mode_differentiation: bool = False,
        **kwargs: Any,
    ) -> tuple[Any, Any]:
        """`update`, but a step whose loss or params are not finite is skipped.

        :param svi_state: from `init` or from the step before. It stays valid.
        :param args: the model's arguments.
        :param forward_mode_differentiation: whether to differentiate in forward mode.
        :param kwargs: the model's keywords.
        :return: the new state and the loss, or else the old params and NaN.
        """
        asked = StepCall("stable_update", forward_mode_differentiation, Arguments(args, kwargs))
        return self._step(asked, svi_state)

    def evaluate(self, svi_state: SVIState, *args: Any, **kwargs: Any) -> Any:
        """The loss at a state, with no step taken.

        :param svi_state: from `init` or from the step before. It stays valid.
        :param args: the model's arguments.
        :param kwargs: the model's keywords.
        :return: the loss.
        """
        return self._step(StepCall("evaluate", False, Arguments(args, kwargs)), svi_state)[1]

    def run(
        self,
        rng_key: PRNGKey,
        num_steps: int,
        *args: Any,
        progress_bar: bool = True,
        stable_update: bool = False,
        forward_mode_differentiation: bool = False,
        init_state: SVIState | None = None,
        init_params: PyTree = None,
        **kwargs: Any,
    ) -> SVIRunResult:
        """Take `num_steps` steps, many to a compiled call.

        :param rng_key: a key from `jax.random.key`.
        :param num_steps: the number of steps.
        :param args: the model's arguments.
        :param progress_bar: whether to show a bar. It costs no time.
        :param stable_update: whether steps that are not finite are skipped.
        :param forward_mode_differentiation: whether to differentiate in forward mode.
        :param init_state: a state to go on from, in place of `init`'s.
        :param init_params: values that take the place of the params' initial ones.
        :param kwargs: the model's keywords.
        :return: stock's `SVIRunResult`, with `params`, `state` and `losses`.
        :raises MemoryError: if one step cannot fit. It names the cause and the remedy.
        """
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
        target = assigned(Target(table="fit"), self._options, "fit")
        with self._job(Arguments(args, kwargs), target) as job, contextlib.ExitStack() as stack:
            call, stepper = move_to(Arguments(args, kwargs), job.device), self
            rules, taken = Rules(guarded=not stable_update), list[jax.Array]()

            def start(chunking: Chunking) -> Started:
                nonlocal stepper
                stack.close()
                stack.enter_context(self._in_chunks(chunking))
                first = self._first_of(rng_key, init_state, init_params, call, job.device)
                if target.root is not None:
                    stepper = copy.copy(self)
                    stepper.loss = reproducible(self.loss)
                update = stepper._update(call, stable_update, forward_mode_differentiation)
                try:
                    return first, self._loop(job, update, first, None, rules, call)
                except StateChanges:  # only the first step does that, and stock takes it as it is
                    state, loss = update(first.make(), None)
                    first, taken[:] = PendingState.copying(self, state), [loss]
                    return first, self._loop(job, update, first, None, rules, call)

            first, loop = self._chunking_if_needed(start, job, call)

            def on_bad_step(step: int, loss: Any) -> bool:
                self._require_valid_start(step, call)
                self.last_good_state = owned_copy(loop.carry.state)
                outcome = "The run goes on, as in stock; svi.last_good_state is the state before"
                report_bad_step(step + len(taken), loss, outcome)
                return True

            fitting = FitDriver(
                job=job,
                loop=loop,
                num_steps=num_steps - len(taken),
                stacks=Prefetcher(None, job.budget, job.device),
                svi=self,
                on_bad_step=on_bad_step,
                show_bar=progress_bar,
            )
            if target.root is not None and fitting.num_steps:
                fit = Fit(
                    svi=self,
                    chunking=self._chunking or Chunking(),
                    scaled=stepper,
                    rng_key=rng_key,
                    num_steps=fitting.num_steps,
                    call=call,
                    example_call=call,
                    init_params=init_params,
                    feed=None,
                    loop=loop,
                    init_state=init_state,
                    forward_mode=forward_mode_differentiation,
                )
                require_followed_from_the_start(job, self._supports)
                fitting.open(functools.partial(run_spec, fit, first, job.device))
            del first
            losses, _ = fitting.run()
            losses = np.concatenate([taken, losses]) if taken else losses
            state = loop.carry.state
            return SVIRunResult(self.get_params(state), state, jnp.asarray(losses))

    def fit(
        self,
        rng_key: PRNGKey,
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
        device: DeviceName | None = None,
        init_params: PyTree = None,
        stable_update: bool = False,
        progress_bar: bool = True,
    ) -> FitResult:
        """`run`, with minibatches, the best params, early stopping and resume.

        :param rng_key: a key from `jax.random.key`.
        :param num_steps: the most steps. A larger number extends a stored fit.
        :param model_args: the model's arguments.
        :param model_kwargs: the model's keywords.
        :param batches: a dict of arrays, which are passed by keyword, or a tuple, passed after
            `model_args`. They may be memory maps or TensorStore arrays. Or a data frame, an Arrow
            table, a structured array, Parquet files or what `open_rows` returns, whose columns fill
            the arguments of their names. All these are shuffled from the key. Or an iterable of
            batches, or a function that returns one, which is taken in its own order.
        :param batch_size: the rows in a batch. For an iterable, by default those of its first.
        :param num_rows: the rows of the whole data set, for an iterable that is not a list.
        :param scale_likelihood: scale each per-row site by `num_rows / batch_size`, unless the
            model already does.
        :param keep_best: return the params at which the smoothed loss was lowest.
        :param smoothing: the span of the loss's exponential moving average, in steps.
        :param patience: stop after this many steps without a lower smoothed loss.
        :param callback: called with a `FitProgress` every `callback_every` steps. A true result
            stops the fit.
        :param callback_every: the steps between calls of `callback`.
        :param store: a path at which to commit the losses and the state.
        :param if_exists: `"error"`, `"resume"` or `"overwrite"`.
        :param device: where to compute. By default, where the data is.
        :param init_params: values that take the place of the params' initial ones.
        :param stable_update: whether steps that are not finite are skipped. If not, the first ends
            the fit.
        :param progress_bar: whether to show a bar.
        :return: a `FitResult`.
        :raises ValueError: if the batches do not suit the model or belie `num_rows`, or it is
            called under `jit` or `vmap`.
        :raises MemoryError: if one step cannot fit. It names the cause and the remedy.
        :raises FileExistsError: if the store is there already and `if_exists` is `"error"`, or the
            path holds something else.
        :raises ResumeError: if the store to resume holds a different call.
        :raises StoreError: if the store cannot be written.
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
        target = assigned(target, self._options, "fit")
        stored = target.inspect()  # before the first batch is taken from a generator
        call, feed = checked_call(None, model_args, model_kwargs), None
        if batches is not None:
            keywords = Keywords.of(self, call)
            store_dir = current_options().over(self._options).store_dir
            rows = num_rows if scale_likelihood else None  # it serves nothing else
            seed, may_code = to_host(rng_key), coded_from_the_start(stored)
            feed = make_loader(batches, batch_size, rows, seed, keywords, store_dir, may_code)

        with self._job(call, target, device, batches) as job, contextlib.ExitStack() as stack:
            call, stacks = move_to(call, job.device), Prefetcher(feed, job.budget, job.device)
            example = _joined(call, None if feed is None else jax.device_put(feed.example()))
            scaled = self

            def start(chunking: Chunking) -> Started:
                nonlocal scaled
                stack.close()
                stack.enter_context(self._in_chunks(chunking))
                with self._naming_columns(call, feed):
                    first = self._first_of(rng_key, None, init_params, example, job.device)
                scaled = copy.copy(self)
                scaled.loss = reproducible(self.loss)
                if feed is not None:
                    self._require_supports_apart_from(feed, call)
                    with unchunked():
                        scaled.model, scaled.guide = self._scaled(
                            call, feed, first, scale_likelihood
                        )
                update = scaled._update(call, stable_update, False)
                return first, self._loop(job, update, first, stacks.shapes, rules, example)

            first, loop = self._chunking_if_needed(start, job, example)
            fitting = FitDriver(
                job=job,
                loop=loop,
                num_steps=num_steps,
                stacks=stacks,
                svi=self,
                show_bar=progress_bar,
                callback=callback,
                callback_every=callback_every,
            )
            if target.root is not None:
                if feed is not None and began_with_samples(job.stored):
                    feed.hash_by_sample()
                fit = Fit(
                    svi=self,
                    chunking=self._chunking or Chunking(),
                    scaled=scaled,
                    rng_key=rng_key,
                    num_steps=num_steps,
                    call=call,
                    example_call=example,
                    init_params=init_params,
                    feed=feed,
                    loop=loop,
                )
                require_followed_from_the_start(job, self._supports)
                fitting.open(functools.partial(run_spec, fit, first, job.device))
            del first
            losses, stopped = fitting.run()
            last = loop.carry
            params = fitting.result_params()
            best_step = int(last.best_step if math.isfinite(last.lowest) else last.step)
            remember_categories(categories := stacks.categories, params, self.model)
            labels = tuple((name, tuple(own)) for name, own in categories.items())
            return FitResult(params, last.state, jnp.asarray(losses), best_step, stopped, labels)

    def forecast(self, *args: Any, **kwargs: Any) -> Forecast:
        """What `run` will need with these arguments of the model. For `fit`, give one batch.

        It compiles a step, but makes no large array, and leaves the guide as it was.

        :param args: the model's arguments.
        :param kwargs: the model's keywords.
        :return: a `Forecast`. What would not fit is among its `problems`, and is not raised.
        """
        call = Arguments(args, kwargs)
        require_model_arguments(self.model, self._with_static_kwargs(call))
        with in_force(self._options, data=(call, self.static_kwargs)) as device:

            def of(chunking: Chunking) -> Forecast:
                with self._in_chunks(chunking):
                    return forecast(self, move_to(call, device), device)

            chunking, whole = self._chunking_of(call), self._with_static_kwargs(call)
            return forecast_with_chunks(of, chunking, self.model, whole, device)

    @staticmethod
    def to_host(result: Any) -> Any:
        """Copy results off an accelerator.

        :param result: the result of a fit, a state or params.
        :return: the same, with every array on the host.
        """
        return jax.tree.map(on_host, result)

    def __getstate__(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if name not in _NOT_PICKLED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Stock may have pickled it, with `install` now leading its name here.
        self._options = current_options()
        self.__dict__.update({name: x for name, x in state.items() if name not in _NOT_PICKLED})
        self._forget_programs()

    def _forget_programs(self) -> None:
        self._steps, self._watch = CompiledSteps(), LossWatch()
        self._loops: ProgramCache[Compiled] = ProgramCache()

    @contextlib.contextmanager
    def _job(
        self,
        call: Arguments,
        target: Target | None = None,
        device: DeviceName | None = None,
        batches: Any = None,
    ) -> Iterator[Job]:
        """It works on the chosen device, or else on that of the data."""
        data = call, self.static_kwargs, batches
        with Job(self._options, target=target, device=device, data=data) as job:
            try:
                yield job
            finally:
                self.timing = job.watch.read()

    @contextlib.contextmanager
    def _in_chunks(self, chunking: Chunking) -> Iterator[None]:
        """Make one call with this chunking. A guide that sets itself up keeps a chunked model."""
        guides = held(AutoGuide, self.guide) if chunking.is_unasked else []
        places = [(self, "model"), *([(guide, "model") for guide in guides] or [(self, "guide")])]
        unset = [guide for guide in guides if guide.prototype_trace is None]
        before, self._chunking = self._chunking, chunking
        try:
            with chunking.wrapping(places):
                yield
        finally:
            self._chunking = before
            for guide in unset:
                if guide.prototype_trace is not None:
                    guide.model = chunking.wrapped(guide.model)

    def _chunking_of(self, call: Arguments, stored: Json | None = None) -> Chunking:
        return Chunking.of(self.model, self.guide, call=self._with_static_kwargs(call), info=stored)

    def _chunking_if_needed(
        self, start: Callable[[Chunking], Started], job: Job, call: Arguments
    ) -> Started:
        chunking = self._chunking_of(call, job.stored_info)
        whole = self._with_static_kwargs(call)
        started = chunking_if_needed(start, chunking, self.model, whole, job.stored is None)
        assert self._chunking is not None
        self._chunking.announce()
        self._chunked_as = self._chunking.info if self._chunking.is_unasked else None
        return started

    def _require_valid_start(self, step: int, call: Arguments) -> None:
        """An automatic guide raises so as it sets itself up, but not where that is traced."""
        is_traced = self._chunking and self._chunking.is_on and isinstance(self.guide, AutoGuide)
        if not step and is_traced and (row := bad_row(self.model, self._with_static_kwargs(call))):
            raise RuntimeError(f"Cannot find valid initial parameters. {row}")

    def _step(self, asked: StepCall, state: SVIState) -> tuple[Any, Any]:
        is_unasked = self._chunked_as or has_lazy_columns(self._with_static_kwargs(asked.call))
        if self._chunking is None and is_unasked:
            with self._in_chunks(self._chunking_of(asked.call, self._chunked_as)):
                return self._step(asked, state)
        # The loss of a fitted guide is right on any data.
        for supports in self._supports if asked.method != "evaluate" else ():
            unknown = supports.require_same(self.model, self._with_static_kwargs(asked.call))
            state = state._replace(optim_state=supports.checked(unknown, state.optim_state))
        if _upstream.is_tracing() or _upstream.runs_eagerly():
            return asked.by_stock(self, state)
        with in_force(self._options, data=asked.call) as device:
            state, call = move_to((state, asked.call), device)
            asked = dataclasses.replace(asked, call=call)
            if current_options().jit_updates is False:
                return jax.block_until_ready(asked.by_stock(self, state))
            return self._steps.take(self, asked, state)

    def _with_static_kwargs(self, call: Arguments) -> Arguments:
        return Arguments(call.args, call.kwargs | self.static_kwargs)

    @contextlib.contextmanager
    def _naming_columns(self, call: Arguments, feed: DataLoader | None) -> Iterator[None]:
        """Have an error of `init` name the column whose gaps or whose narrowing caused it."""
        if feed is None:
            yield
            return

        def model(batch: PyTree) -> object:
            args, kwargs = self._with_static_kwargs(_joined(call, batch))
            return self.model(*args, **kwargs)

        with naming_gaps(feed.example(), feed.converter.floated):
            try:
                yield
            except (RuntimeError, ValueError) as error:
                if is_of_values(error):
                    with contextlib.suppress(jax.errors.JAXTypeError):
                        feed.require_narrowable(model)
                raise

    def _require_supports_apart_from(self, feed: DataLoader, call: Arguments) -> None:
        def check(batch: PyTree) -> None:
            whole = self._with_static_kwargs(_joined(call, batch))
            for supports in self._supports:
                if unknown := supports.require_same(self.model, whole):
                    raise depends_on_batch(unknown)

        if self._supports and feed.batch_size != feed.num_rows:
            jax.eval_shape(check, feed.example())

    def _update(self, call: Arguments, stable: bool, forward: bool) -> Update:
        method = self.stable_update if stable else self.update

        def update(state: SVIState, batch: PyTree) -> tuple[SVIState, jax.Array]:
            args, kwargs = _joined(call, batch)
            return method(state, *args, forward_mode_differentiation=forward, **kwargs)

        return update if self._chunking is None else self._chunking.cut(update, is_step=True)

    def _first(
        self, rng_key: PRNGKey, init_params: PyTree, call: Arguments, device: Device | None
    ) -> PendingState:
        self._steps.begin_fit()
        self._watch = LossWatch()
        return first_state(self, *move_to((rng_key, init_params, call), device))

    def _first_of(
        self,
        rng_key: PRNGKey,
        init_state: SVIState | None,
        init_params: PyTree,
        call: Arguments,
        device: Device | None,
    ) -> PendingState:
        """The state that was given, or else that of our `init` or of a subclass's."""
        if init_state is None and type(self).init is LowMemSVI.init:
            check_init_memory(self, rng_key, init_params, call, device, takes_steps=True)
            return self._first(rng_key, init_params, call, device)
        if init_state is None:
            init_state = self.init(rng_key, *call.args, init_params=init_params, **call.kwargs)
        return PendingState.copying(self, move_to(init_state, device))

    def _loop(
        self,
        job: Job,
        update: Update,
        first: PendingState,
        stack: PyTree,
        rules: Rules,
        call: Arguments,
    ) -> Loop:
        """`call` names the data, should the step be too large."""
        loop = Loop(
            update=update,
            params_of=lambda state: self.optim.get_params(state.optim_state),
            first=first,
            stack=stack,
            rules=rules,
            factor_shape=factor_shape(self.guide, first.params),
            device=job.device,
            watch=job.watch,
            cache=self._loops,
            advisor=advisor_of(self, call),
        )
        if job.stored is None:
            loop.refuse_if_hopeless()
        return loop

    def _scaled(
        self, call: Arguments, feed: DataLoader, first: PendingState, rescale: bool
    ) -> tuple[Model, Model]:
        """The model and the guide, with per-row sites that stand for the whole data set."""
        params = self.constrain_fn(first.params)

        def at_first_state(function: Model) -> Model:
            def substituted(*args: Any, **kwargs: Any) -> object:
                # A module writes into the dict that holds its state, so each call gets its own.
                state = jax.tree.map(lambda leaf: leaf, first.mutable_state or {})
                return handlers.substitute(function, params | state)(*args, **kwargs)

            return substituted

        def invoke(function: Model, batch: PyTree) -> object:
            args, kwargs = _joined(call, batch)
            return function(*args, **kwargs, **self.static_kwargs)

        model, guide = at_first_state(self.model), at_first_state(self.guide)
        is_automatic = isinstance(self.guide, AutoGuide)
        in_model, in_guide = row_scales(
            model,
            guide,
            invoke,
            feed.example(),
            feed.batch_size,
            feed.num_rows,
            rescale,
            is_automatic,
        )
        own = [model] if is_automatic else [model, guide]
        feed.require_narrowable(lambda batch: [invoke(function, batch) for function in own])
        if in_model:
            say(f"in batches of {feed.batch_size:,}, {describe_scales(in_model)}.")
        return ScaleSites(self.model, in_model), ScaleSites(self.guide, in_guide)


# The last is what release 0.1.0 had.
_NOT_PICKLED = ("_steps", "_loops", "_watch", "_compiling")


def _joined(call: Arguments, batch: PyTree) -> Arguments:
    """The model's arguments, with a batch."""
    if not isinstance(batch, dict):
        return Arguments((*call.args, *(batch or ())), call.kwargs)
    if both := sorted(set(call.kwargs) & set(batch)):
        raise ValueError(f"{both} is in both model_kwargs and batches. Leave it out of one.")
    return Arguments(call.args, {**call.kwargs, **batch})
