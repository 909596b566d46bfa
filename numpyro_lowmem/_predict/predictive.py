"""`BatchedPredictive`: stock's interface on top of the batched map."""

import contextlib
import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import jax
from numpyro.infer import Predictive

from .. import _upstream
from .._collect.collector import SampleCollector
from .._collect.dispatch import watched_by
from .._collect.footprint import Intake
from .._collect.moments import Moments, read_moments
from .._collect.rules import CollectFields, parse_rules
from .._runtime.arguments import require_model_arguments
from .._runtime.budget import resolve_budget
from .._runtime.devices import computing_on, move_to, resolve_device
from .._runtime.executors import Workers, check_executor
from .._runtime.forecast import Forecast
from .._runtime.model_probe import plate_dims
from .._runtime.options import current_options, options
from .._runtime.sizes import Bytes, parse_bytes, whole_number
from .._runtime.timing import Stopwatch, Timing
from .._store.location import Address, Location, StorePath
from .._store.origin import Origin, remember
from .._store.target import IfExists, Target
from .destination import check_fingerprint, check_group, choose_target, take_fingerprint
from .draw import OneDraw
from .forecast import forecast, refuse_if_hopeless
from .gather import Gathered, fill
from .request import Plan, Request
from .samples import Guard, Samples, as_dict
from .tasks import TASKS_PER_WORKER, PredictionWork, fill_on


class BatchedPredictive(Predictive):
    """`numpyro.infer.Predictive` with the same results, computed a batch of draws at a time.

    >>> import jax, numpyro
    >>> def model():
    ...     numpyro.sample("y", numpyro.distributions.Normal().expand([3]))
    >>> BatchedPredictive(model, num_samples=100, batch_size=32)(jax.random.key(0))["y"].shape
    (100, 3)

    It takes every stock argument, with `posterior_samples` as arrays, `DrawArray`s or a `Run`.
    `collect_fields` (with site names), `store`, `if_exists` and `memory_budget` are as in
    `LowMemMCMC`, and `store` may be the run's own.

    :param batch_size: the most draws in a batch. By default, what the budget and the device allow.
    :param device: where to compute. Results always come back to the host.
    :param group: the name of the predictions in a store. By default `"posterior_predictive"`, or
        `"prior_predictive"` without draws or a guide.
    :param redraw: latents that the run did not keep, and that are to be drawn from their prior.
    :param progress_bar: whether work that takes more than a few seconds shows a bar.
    :param executor: a `dask.distributed.Client` or a `concurrent.futures.Executor`, whose workers
        compute ranges of draws and write them to the store.
    """

    timing: Timing | None = None
    """Where the time of the latest call went. Print it for a table."""
    _executor: Any = None

    def __init__(
        self,
        model: Callable[..., Any],
        posterior_samples: Any = None,
        *,
        guide: Callable[..., Any] | None = None,
        params: dict[str, Any] | None = None,
        num_samples: int | None = None,
        return_sites: Sequence[str] | None = None,
        infer_discrete: bool = False,
        parallel: bool = False,
        batch_ndims: int | None = None,
        condition_deterministic: bool | None = None,
        exclude_deterministic: bool | None = None,
        batch_size: int | None = None,
        collect_fields: CollectFields = None,
        store: StorePath | None = None,
        if_exists: IfExists = "error",
        memory_budget: Bytes | None = None,
        device: Any = None,
        group: str | None = None,
        redraw: Collection[str] | str = (),
        progress_bar: bool = True,
        executor: Any = None,
    ) -> None:
        if isinstance(return_sites, str):
            raise TypeError(f"return_sites must be a list of names: [{return_sites!r}].")
        super().__init__(
            model,
            None if posterior_samples is None else as_dict(posterior_samples, batch_ndims == 2),
            guide=guide,
            params=params,
            num_samples=num_samples,
            return_sites=return_sites,
            infer_discrete=infer_discrete,
            parallel=parallel,
            batch_ndims=batch_ndims,
            **_upstream.deterministic_keywords(condition_deterministic, exclude_deterministic),
        )
        self._configure(
            batch_size, collect_fields, store, if_exists, memory_budget, device, group, redraw
        )
        self._progress_bar, self._executor = progress_bar, check_executor(executor)

    def _configure(
        self,
        batch_size: int | None = None,
        collect_fields: CollectFields = None,
        store: StorePath | None = None,
        if_exists: IfExists = "error",
        memory_budget: Bytes | None = None,
        device: Any = None,
        group: str | None = None,
        redraw: Collection[str] | str = (),
    ) -> None:
        self._batch_size = None if batch_size is None else whole_number(batch_size, "batch_size")
        self._rules = parse_rules(collect_fields)
        self._target = Target(None if store is None else Location(store), if_exists)
        self._memory_budget = None if memory_budget is None else parse_bytes(memory_budget)
        self._device = resolve_device(device)
        self._group = check_group(group)
        self._redraw = (redraw,) if isinstance(redraw, str) else tuple(redraw)
        self._options = current_options()
        self._calls = 0
        self._executables: dict[Any, Any] = {}
        self._gathered: Gathered | None = None
        self._path: Address | None = None

    @property
    def path(self) -> Address | None:
        """The store of the latest predictions, temporary or not. `None` if they are in memory."""
        return self._path

    def __call__(self, rng_key: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Predict. The result is as from `LowMemMCMC.get_samples`, with stock's shapes."""
        if _upstream.is_tracing() or _upstream.runs_eagerly():
            return self._as_stock(rng_key, args, kwargs)
        watch = Stopwatch()
        with self._placed() as device:
            try:
                return self._predict(device, watch, *move_to((rng_key, args, kwargs), device))
            finally:
                self.timing = watch.read()

    def forecast(self, *args: Any, **kwargs: Any) -> Forecast:
        """What a call will need with these arguments, which are its own without the key.

        It compiles a batch, but computes none and leaves the store alone.
        """
        require_model_arguments(self.model, args, kwargs)
        with self._placed() as device:
            call = move_to((jax.random.key(0), args, kwargs), device)
            request, target = self._request(device, *call)
            plan = request.trace()
            intake = self._intake(plan, request.samples, target, 1)
            mapper = plan.mapper(intake.budget, device, self._executables)
            return forecast(mapper, intake, device, exact=self._batch_size is not None)

    def get_moments(self, group_by_chain: bool = False) -> dict[str, Moments]:
        """The mean and variance of each site that the latest call kept as `"moments"`."""
        if self._gathered is None:
            raise RuntimeError('Call the predictive first, with a site kept as "moments".')
        return read_moments(self._gathered.draws.table, group_by_chain)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_executables": {}, "_gathered": None, "_executor": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_rules" not in state:  # stock pickled it, and `install` has led its name here
            self._configure()
            self._progress_bar = True
        self.__dict__.update(state)

    @contextlib.contextmanager
    def _placed(self) -> Iterator[Any]:
        chosen = current_options().over(self._options)
        device = self._device or resolve_device(chosen.device)
        with options(**vars(chosen)), computing_on(device):
            yield device

    def _samples(self) -> Samples:
        batch_shape = _upstream.batch_shape(self)
        return Samples.of(self.posterior_samples, len(batch_shape), batch_shape)

    def _as_stock(self, rng_key: Any, args: Any, kwargs: Any) -> dict[str, Any]:
        if self._rules or self._target.root is not None or self._executor is not None:
            raise ValueError(
                "Under jit or vmap, or with compilation off, this is stock NumPyro's Predictive, "
                "which cannot honour store or collect_fields, nor an executor. Call it outside, "
                "or leave them out."
            )
        stock = copy.copy(self)
        stock.model = Guard(self.model, self._samples(), self._redraw)
        return Predictive.__call__(stock, rng_key, *args, **kwargs)

    def _request(self, device: Any, rng_key: Any, args: Any, kwargs: Any) -> tuple[Request, Target]:
        samples = self._samples()
        is_posterior = bool(samples.arrays) or self.guide is not None
        group = self._group or ("posterior_predictive" if is_posterior else "prior_predictive")
        target = choose_target(self._target, group, self._calls, samples)
        many_params = self.guide is not None and self.batch_ndims != 0 and self.params != {}
        if many_params and self.batch_ndims != 1:
            raise NotImplementedError("With a guide and params, batch_ndims must be 0 or 1.")
        draw = OneDraw(
            self.model,
            self.guide,
            move_to(self.params, device),
            many_params,
            self.return_sites,
            self.infer_discrete,
            _upstream.excludes_deterministic(self),
            args,
            kwargs,
        )
        rest = (self._redraw, self._rules, target.table, self.parallel)
        return Request(draw, samples, rng_key, *rest), target

    def _intake(self, plan: Plan, samples: Samples, target: Target, workers: int) -> Intake:
        chains, on_workers = samples.num_chains, self._executor is not None
        intake = Intake(
            plan.selection,
            chains,
            samples.count // chains,
            dataclasses.replace(target, block_per_shard=on_workers),
            resolve_budget(self._memory_budget),
            self._batch_size,
            on_disk=on_workers,
        )
        if on_workers and self._batch_size is None:  # small results, too, must be shared out
            share = math.ceil(samples.count / (TASKS_PER_WORKER * workers))
            return dataclasses.replace(intake, block_size=min(share, intake.placement().block_size))
        return intake

    def _predict(
        self, device: Any, watch: Stopwatch, rng_key: Any, args: Any, kwargs: Any
    ) -> dict[str, Any]:
        request, target = self._request(device, rng_key, args, kwargs)
        samples, label = request.samples, "predicting" if self._progress_bar else None
        is_new = target.inspect() is None
        with contextlib.ExitStack() as stack:
            workers = None
            if self._executor is not None:
                budget = self._memory_budget or current_options().memory_budget
                parts = {"the model's arguments": (args, kwargs), "the model": self.model}
                work = PredictionWork(request, budget, self._batch_size)
                workers = Workers(self._executor, work, parts | {"the guide": self.guide})
                stack.enter_context(workers)
            plan = request.trace()
            intake = self._intake(plan, samples, target, workers.size if workers else 1)
            mapper = plan.mapper(intake.budget, device, self._executables)
            exact = self._batch_size is not None
            if is_new and workers is None:
                refuse_if_hopeless(mapper, intake, device, exact)

            dims = {} if request.draw.many_params else plate_dims(plan.guard.sites)
            call = {"key": rng_key, "args": args, "kwargs": kwargs, "params": self.params}
            fingerprint = functools.cache(lambda: take_fingerprint(mapper, samples, call, device))
            described = dataclasses.replace(
                intake.target,
                describe=lambda: {
                    "kind": "prediction",
                    "facts": {"dims": dims},
                    "fingerprint": fingerprint(),
                },
                check=lambda stored: check_fingerprint(target, stored, fingerprint()),
            )
            collector, most = SampleCollector._opened(
                intake, described if workers is None else watched_by(workers, described)
            )
            self._gathered = None
            with collector:
                if workers is None:
                    fill(mapper, collector, most, label, watch, exact)
                else:
                    fill_on(workers, collector, fingerprint(), label, watch)
        gathered = Gathered(collector._draws(), samples.batch_shape)
        self._calls, self._path = self._calls + 1, collector.path
        if any(field.stored is None for field in plan.selection.schema.fields):
            self._gathered = gathered  # otherwise the results live only as long as the user's dict
        return remember(gathered.tree(), Origin(intake.num_chains, intake.num_draws, dims))
