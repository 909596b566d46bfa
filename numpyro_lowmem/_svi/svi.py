"""`LowMemSVI`: stock's interface on top of compiled steps."""

import contextlib
import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.stages import Compiled
from jax.typing import ArrayLike
from numpyro import handlers
from numpyro.infer import ELBO, SVI
from numpyro.infer.autoguide import AutoGuide
from numpyro.infer.svi import SVIRunResult, SVIState

from .. import _upstream
from .._arrays.origin import record_categories
from .._chunked.arguments import has_lazy_columns
from .._chunked.bad_rows import describe_bad_row
from .._chunked.chunking import Chunking
from .._job.job import Job, assign_store
from .._memory.auto_chunk import forecast_with_chunks, retry_in_chunks
from .._minibatch.convert import ModelSignature, is_validation_error, naming_missing_values
from .._minibatch.loader import DataLoader, Prefetcher, make_loader
from .._minibatch.scaling import BatchModel, ScaleSites, describe_scales, row_scales
from .._pickles import stable
from .._runtime.devices import applying_options, move_to, to_host
from .._runtime.forecast import Forecast
from .._runtime.messages import log_message
from .._runtime.options import check_count, current_options
from .._runtime.timing import Timing
from .._runtime.types import Arguments, Device, DeviceName, Json, Model, Params, PRNGKey, PyTree
from .._store.backends import StorePath
from .._store.location import Location
from .._store.target import IfExists, Target
from .._tracing.compile import ProgramCache
from .._tracing.leaks import find_instances
from .._tracing.model_args import require_model_arguments, validate_call
from .._tracing.model_trace import unchunked
from .fingerprint import (
    began_with_sampled_digests,
    check_stored_supports,
    run_spec,
    stored_code_filter,
)
from .fit import (
    FitDriver,
    FitProgress,
    FitRequest,
    FitResult,
    FitSetup,
    LossWatch,
    copy_to_host,
    make_reproducible,
    report_bad_step,
)
from .initial_state import PendingState, copy_tree, init_pending, stock_init, with_static_kwargs
from .loop import FitLoop, LossRules, StateStructureError, Update
from .memory import check_init_memory, forecast, make_advisor
from .support_analysis import Supports, batch_dependence_error
from .update import CompiledSteps, StepCall, StepResult

Tree = TypeVar("Tree")

# Only release 0.1.0 had the last.
_NOT_PICKLED = ("_steps", "_loops", "_watch", "_compiling")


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
    """How the latest `run` or `fit` was chunked automatically. Later steps are chunked alike."""

    def __init__(
        self, model: Model, guide: Model, optim: object, loss: ELBO, **static_kwargs: object
    ) -> None:
        super().__init__(model, guide, optim, loss, **static_kwargs)
        self._options = current_options()
        self._reset_programs()

    def init(
        self, rng_key: PRNGKey, *args: object, init_params: Params | None = None, **kwargs: object
    ) -> SVIState:
        """Return the first state, for a loop over `update`.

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
            applying_options(self._options, data=(call, self.static_kwargs)) as device,
            self._in_chunks(chunking),
        ):
            check_init_memory(self, rng_key, init_params, call, device, takes_steps=False)
            return move_to(self._init_pending(rng_key, init_params, call, device).make(), device)

    def update(
        self,
        svi_state: SVIState,
        *args: object,
        forward_mode_differentiation: bool = False,
        **kwargs: object,
    ) -> tuple[SVIState, jax.Array]:
        """Take one step. It is traced at every call, and compiled when the trace has changed.

        :param svi_state: from `init` or from the step before. It stays valid.
        :param args: the model's arguments.
        :param forward_mode_differentiation: whether to differentiate in forward mode.
        :param kwargs: the model's keywords.
        :return: the new state, and the loss.
        """
        step_call = StepCall("update", forward_mode_differentiation, Arguments(args, kwargs))
        state, loss = self._step(step_call, svi_state)
        if not _upstream.is_tracing():
            self._watch.observe(loss)
        return state, loss

    def stable_update(
        self,
        svi_state: SVIState,
        *args: object,
        forward_mode_differentiation: bool = False,
        **kwargs: object,
    ) -> tuple[SVIState, jax.Array]:
        """Take one step as `update` does, but skip it if its loss or params are not finite.

        :param svi_state: from `init` or from the step before. It stays valid.
        :param args: the model's arguments.
        :param forward_mode_differentiation: whether to differentiate in forward mode.
        :param kwargs: the model's keywords.
        :return: the new state and the loss, or else the old params and NaN.
        """
        step_call = StepCall("stable_update", forward_mode_differentiation, Arguments(args, kwargs))
        return self._step(step_call, svi_state)

    def evaluate(self, svi_state: SVIState, *args: object, **kwargs: object) -> jax.Array:
        """Return the loss at a state, without taking a step.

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
        *args: object,
        progress_bar: bool = True,
        stable_update: bool = False,
        forward_mode_differentiation: bool = False,
        init_state: SVIState | None = None,
        init_params: Params | None = None,
        **kwargs: object,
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
        call, target = (
            Arguments(args, kwargs),
            assign_store(Target(table="fit"), self._options, "fit"),
        )
        request = FitRequest(
            rng_key=rng_key,
            num_steps=num_steps,
            call=call,
            rules=LossRules(guarded=not stable_update),
            init_params=init_params,
            init_state=init_state,
            forward_mode=forward_mode_differentiation,
            is_run=True,
        )
        with self._driving(request, target, progress_bar) as driver:
            loop, eager_losses = driver.loop, driver.eager_losses

            def on_bad_step(step: int, loss: ArrayLike) -> None:
                self._require_valid_start(step, call)
                self.last_good_state = copy_tree(loop.carry.state)
                outcome = "The run goes on, as in stock; svi.last_good_state is the state before"
                report_bad_step(step + len(eager_losses), loss, outcome)

            driver.on_bad_step = on_bad_step
            losses, _ = driver.run()
            losses = np.concatenate([eager_losses, losses]) if eager_losses else losses
            state = loop.carry.state
            return SVIRunResult(self.get_params(state), state, jnp.asarray(losses))

    def fit(
        self,
        rng_key: PRNGKey,
        num_steps: int,
        *,
        model_args: Sequence[object] = (),
        model_kwargs: Mapping[str, object] | None = None,
        batches: object = None,
        batch_size: int | None = None,
        num_rows: int | None = None,
        scale_likelihood: bool = True,
        keep_best: bool = False,
        smoothing: int = 50,
        patience: int | None = None,
        callback: Callable[[FitProgress], object] | None = None,
        callback_every: int = 100,
        store: StorePath | None = None,
        if_exists: IfExists = "error",
        device: DeviceName | None = None,
        init_params: Params | None = None,
        stable_update: bool = False,
        progress_bar: bool = True,
    ) -> FitResult:
        """Take steps as `run` does, with minibatches, the best params, early stopping and resume.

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
        :param num_rows: the rows of the full_call data set, for an iterable that is not a list.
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
        :raises ValueError: if the batches do not suit the model or contradict `num_rows`, or it is
            called under `jit` or `vmap`.
        :raises MemoryError: if one step cannot fit. It names the cause and the remedy.
        :raises FileExistsError: if the store is there already and `if_exists` is `"error"`, or the
            path holds something else.
        :raises ResumeError: if the store to resume holds a different call.
        :raises StoreError: if the store cannot be written.
        """
        if _upstream.is_tracing():
            raise ValueError("`fit` cannot run under jit or vmap. Use `run` there.")
        num_steps = check_count(num_steps, "num_steps")
        callback_every = check_count(callback_every, "callback_every")
        rules = LossRules(
            bool(keep_best),
            check_count(smoothing, "smoothing"),
            None if patience is None else check_count(patience, "patience"),
            guarded=not stable_update,
        )
        if callback is not None and not callable(callback):
            raise TypeError(f"callback must be a function of one argument, not {callback!r}.")
        if batches is None and (batch_size or num_rows):
            raise ValueError("batch_size and num_rows need the data in batches=.")
        target = Target(None if store is None else Location(store), if_exists, table="fit")
        target = assign_store(target, self._options, "fit")
        stored = target.inspect()  # before the first batch is taken from a generator
        call, loader = validate_call(None, model_args, model_kwargs), None
        if batches is not None:
            signature = ModelSignature.of(self, call)
            store_dir = current_options().over(self._options).store_dir
            rows = num_rows if scale_likelihood else None  # it serves nothing else
            seed, may_code = to_host(rng_key), stored_code_filter(stored)
            loader = make_loader(batches, batch_size, rows, seed, signature, store_dir, may_code)
        request = FitRequest(
            rng_key=rng_key,
            num_steps=num_steps,
            call=call,
            rules=rules,
            init_params=init_params,
            loader=loader,
            scale_likelihood=scale_likelihood,
        )
        with self._driving(request, target, progress_bar, device, batches) as driver:
            driver.callback, driver.callback_every = callback, callback_every
            losses, stopped = driver.run()
            last, params = driver.loop.carry, driver.result_params()
            best_step = int(last.best_step if math.isfinite(last.lowest) else last.step)
            record_categories(categories := driver.prefetcher.categories, params, self.model)
            labels = tuple((name, tuple(values)) for name, values in categories.items())
            return FitResult(params, last.state, jnp.asarray(losses), best_step, stopped, labels)

    def forecast(self, *args: object, **kwargs: object) -> Forecast:
        """Estimate the memory of `run` with these model arguments. For `fit`, give one batch.

        It compiles a step, but makes no large array, and leaves the guide as it was.

        :param args: the model's arguments.
        :param kwargs: the model's keywords.
        :return: a `Forecast`. What would not fit is among its `problems`, and is not raised.
        """
        call = Arguments(args, kwargs)
        require_model_arguments(self.model, with_static_kwargs(self, call))
        with applying_options(self._options, data=(call, self.static_kwargs)) as device:

            def attempt(chunking: Chunking) -> Forecast:
                with self._in_chunks(chunking):
                    return forecast(self, move_to(call, device), device)

            chunking, full_call = self._chunking_of(call), with_static_kwargs(self, call)
            return forecast_with_chunks(attempt, chunking, self.model, full_call, device)

    @staticmethod
    def to_host(result: Tree) -> Tree:
        """Copy results off an accelerator.

        :param result: the result of a fit, a state or params.
        :return: the same, with every array on the host.
        """
        return jax.tree.map(copy_to_host, result)

    def __getstate__(self) -> dict[str, object]:
        return {name: x for name, x in vars(self).items() if name not in _NOT_PICKLED}

    def __setstate__(self, state: dict[str, object]) -> None:
        # Stock may have pickled it, with `install` now leading its name here.
        self._options = current_options()
        self.__dict__.update({name: x for name, x in state.items() if name not in _NOT_PICKLED})
        self._reset_programs()

    def _reset_programs(self) -> None:
        self._steps, self._watch = CompiledSteps(), LossWatch()
        self._loops: ProgramCache[Compiled] = ProgramCache()

    @contextlib.contextmanager
    def _in_chunks(self, chunking: Chunking) -> Iterator[None]:
        """Apply a chunking inside the block. A guide that is set up there keeps a chunked model."""
        guides = find_instances(AutoGuide, self.guide) if chunking.is_unasked else []
        places = [(self, "model"), *([(guide, "model") for guide in guides] or [(self, "guide")])]
        unset = [guide for guide in guides if guide.prototype_trace is None]
        before, self._chunking = self._chunking, chunking
        try:
            with chunking.wrap_attributes(places):
                yield
        finally:
            self._chunking = before
            for guide in unset:
                if guide.prototype_trace is not None:
                    guide.model = chunking.wrapped(guide.model)

    def _chunking_of(self, call: Arguments, stored: Json | None = None) -> Chunking:
        return Chunking.of(self.model, self.guide, call=with_static_kwargs(self, call), info=stored)

    @contextlib.contextmanager
    def _driving(
        self,
        request: FitRequest,
        target: Target,
        show_bar: bool,
        device: DeviceName | None = None,
        batches: object = None,
    ) -> Iterator[FitDriver]:
        """Set up a call of `run` or `fit`, and yield its driver, restored from any store.

        The call computes on the chosen device, or else on that of the data.
        """
        data, loader = (request.call, self.static_kwargs, batches), request.loader
        with (
            Job(self._options, target=target, device=device, data=data) as job,
            contextlib.ExitStack() as stack,
        ):
            stack.callback(lambda: setattr(self, "timing", job.watch.read()))
            request = dataclasses.replace(request, call=move_to(request.call, job.device))
            prefetcher = Prefetcher(loader, job.budget, job.device)
            setup = self._set_up_with_chunking(request, job, prefetcher.shapes, stack)
            driver = FitDriver(
                job=job,
                loop=setup.loop,
                num_steps=setup.loop_steps,
                eager_losses=setup.eager_losses,
                prefetcher=prefetcher,
                svi=self,
                show_bar=show_bar,
            )
            if target.root is not None and setup.loop_steps:
                if loader is not None and began_with_sampled_digests(job.stored):
                    loader.hash_by_sample()
                check_stored_supports(job, self._supports)
                driver.open(functools.partial(run_spec, setup, job.device))
            del setup  # it holds the first params
            yield driver

    def _set_up_with_chunking(
        self, request: FitRequest, job: Job, stack_shapes: PyTree, scope: contextlib.ExitStack
    ) -> FitSetup:
        """Set up a fit, again in chunks if a step is too large. `scope` ends the chunking."""
        batch = None if request.loader is None else jax.device_put(request.loader.example())
        example, chunks = _with_batch(request.call, batch), contextlib.ExitStack()
        scope.enter_context(chunks)

        def attempt(chunking: Chunking) -> FitSetup:
            chunks.close()
            chunks.enter_context(self._in_chunks(chunking))
            return self._set_up(request, job, example, stack_shapes, chunking)

        chunking = self._chunking_of(example, job.stored_info)
        full_call = with_static_kwargs(self, example)
        setup = retry_in_chunks(attempt, chunking, self.model, full_call, job.stored is None)
        setup.chunking.announce()
        self._chunked_as = setup.chunking.info if setup.chunking.is_unasked else None
        return setup

    def _set_up(
        self,
        request: FitRequest,
        job: Job,
        example: Arguments,
        stack_shapes: PyTree,
        chunking: Chunking,
    ) -> FitSetup:
        """Find the first state, scale the likelihood, and trace the loop."""
        with self._naming_columns(request):
            first = self._first_state(request, example, job.device)
        scaled = self
        if not request.is_run or job.target.root is not None:
            scaled = copy.copy(self)
            scaled.loss = make_reproducible(self.loss)
        if request.loader is not None:
            self._check_batch_supports(request.loader, request.call)
            with unchunked():
                scaled.model, scaled.guide = self._scale_to_all_rows(request, request.loader, first)
        is_stable = not request.rules.guarded
        update = scaled._update_function(request.call, is_stable, request.forward_mode)
        make_loop = functools.partial(
            FitLoop,
            svi=self,
            update=update,
            stack=stack_shapes,
            rules=request.rules,
            device=job.device,
            watch=job.watch,
            cache=self._loops,
            advisor=make_advisor(self, example),
        )
        try:
            loop, eager_losses = make_loop(first=first), []
        except StateStructureError:  # only the first step does that, and stock takes it as it is
            if not request.is_run:
                raise
            state, loss = update(first.make(), None)
            first = PendingState.from_state(self, state)
            loop, eager_losses = make_loop(first=first), [loss]
        if job.stored is None:
            loop.check_memory()
        return FitSetup(
            request=request,
            svi=self,
            scaled=scaled,
            chunking=chunking,
            example_call=example,
            first=first,
            loop=loop,
            eager_losses=eager_losses,
        )

    def _first_state(
        self, request: FitRequest, call: Arguments, device: Device | None
    ) -> PendingState:
        """Return the state that was given, or else that of our `init` or of a subclass's."""
        state, rng_key, init_params = request.init_state, request.rng_key, request.init_params
        if state is None and type(self).init is LowMemSVI.init:
            check_init_memory(self, rng_key, init_params, call, device, takes_steps=True)
            return self._init_pending(rng_key, init_params, call, device)
        if state is None:
            state = self.init(rng_key, *call.args, init_params=init_params, **call.kwargs)
        return PendingState.from_state(self, move_to(state, device))

    def _init_pending(
        self, rng_key: PRNGKey, init_params: Params | None, call: Arguments, device: Device | None
    ) -> PendingState:
        self._steps.begin_fit()
        self._watch = LossWatch()
        return init_pending(self, *move_to((rng_key, init_params, call), device))

    def _of_batch(self, function: Model, call: Arguments) -> BatchModel:
        """Return a model or a guide as a function of a batch alone."""

        def of_batch(batch: PyTree) -> object:
            args, kwargs = _with_batch(call, batch)
            return function(*args, **kwargs, **self.static_kwargs)

        return of_batch

    @contextlib.contextmanager
    def _naming_columns(self, request: FitRequest) -> Iterator[None]:
        """Make an error of `init` name the column whose missing values or downcast caused it."""
        if (loader := request.loader) is None:
            yield
            return
        with naming_missing_values(loader.example(), loader.converter.cast_to_float):
            try:
                yield
            except (RuntimeError, ValueError) as error:
                if is_validation_error(error):
                    with contextlib.suppress(jax.errors.JAXTypeError):
                        loader.check_downcast(self._of_batch(self.model, request.call))
                raise

    def _check_batch_supports(self, loader: DataLoader, call: Arguments) -> None:
        """Raise if the support of an automatic guide's latent is computed from the batch."""

        def check(batch: PyTree) -> None:
            full_call = with_static_kwargs(self, _with_batch(call, batch))
            for supports in self._supports:
                if unknown := supports.require_same(self.model, full_call):
                    raise batch_dependence_error(unknown)

        if self._supports and loader.batch_size != loader.num_rows:
            jax.eval_shape(check, loader.example())

    def _scale_to_all_rows(
        self, request: FitRequest, loader: DataLoader, first: PendingState
    ) -> tuple[Model, Model]:
        """Return the model and the guide, with per-row sites that stand for the whole data set."""
        params = self.constrain_fn(first.params)

        def at_first_state(function: Model) -> BatchModel:
            def substituted(batch: PyTree) -> object:
                # A module writes into the dict that holds its state, so each call gets its own.
                state = jax.tree.map(lambda leaf: leaf, first.mutable_state or {})
                given = handlers.substitute(function, params | state)
                return self._of_batch(given, request.call)(batch)

            return substituted

        model, guide = at_first_state(self.model), at_first_state(self.guide)
        is_automatic, size = isinstance(self.guide, AutoGuide), loader.batch_size
        rescale = request.scale_likelihood
        in_model, in_guide = row_scales(
            model, guide, loader.example(), size, loader.num_rows, rescale, is_automatic
        )
        readers = [model] if is_automatic else [model, guide]
        loader.check_downcast(lambda batch: [function(batch) for function in readers])
        if in_model:
            log_message(f"in batches of {size:,}, {describe_scales(in_model)}.")
        return ScaleSites(self.model, in_model), ScaleSites(self.guide, in_guide)

    def _require_valid_start(self, step: int, call: Arguments) -> None:
        """Raise the error of an automatic guide's set-up, which it cannot raise when traced."""
        is_traced = self._chunking and self._chunking.is_on and isinstance(self.guide, AutoGuide)
        if (
            not step
            and is_traced
            and (row := describe_bad_row(self.model, with_static_kwargs(self, call)))
        ):
            raise RuntimeError(f"Cannot find valid initial parameters. {row}")

    def _step(self, step_call: StepCall, state: SVIState) -> StepResult:
        is_unasked = self._chunked_as or has_lazy_columns(with_static_kwargs(self, step_call.call))
        if self._chunking is None and is_unasked:
            with self._in_chunks(self._chunking_of(step_call.call, self._chunked_as)):
                return self._step(step_call, state)
        # The loss of a fitted guide is right on any data.
        for supports in self._supports if step_call.method != "evaluate" else ():
            unknown = supports.require_same(self.model, with_static_kwargs(self, step_call.call))
            state = state._replace(
                optim_state=supports.add_runtime_check(unknown, state.optim_state)
            )
        if _upstream.is_tracing() or _upstream.runs_eagerly():
            return step_call.run_stock(self, state)
        with applying_options(self._options, data=step_call.call) as device:
            state, call = move_to((state, step_call.call), device)
            step_call = dataclasses.replace(step_call, call=call)
            if current_options().jit_updates is False:
                return jax.block_until_ready(step_call.run_stock(self, state))
            return self._steps.take(self, step_call, state)

    def _update_function(self, call: Arguments, stable: bool, forward: bool) -> Update:
        method = self.stable_update if stable else self.update

        def update(state: SVIState, batch: PyTree) -> tuple[SVIState, jax.Array]:
            args, kwargs = _with_batch(call, batch)
            return method(state, *args, forward_mode_differentiation=forward, **kwargs)

        return update if self._chunking is None else self._chunking.cut(update, is_step=True)


def _with_batch(call: Arguments, batch: PyTree) -> Arguments:
    """Return the model's arguments with a batch added."""
    if not isinstance(batch, dict):
        return Arguments((*call.args, *(batch or ())), call.kwargs)
    if both := sorted(set(call.kwargs) & set(batch)):
        raise ValueError(f"{both} is in both model_kwargs and batches. Leave it out of one.")
    return Arguments(call.args, {**call.kwargs, **batch})
