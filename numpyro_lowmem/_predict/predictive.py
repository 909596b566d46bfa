"""`BatchedPredictive`: stock's `Predictive` on top of the batched map, and its place in a store."""

import copy
import dataclasses
import functools
import math
import re
from collections.abc import Collection, Mapping, Sequence

import jax
from numpyro import handlers
from numpyro.infer import Predictive
from numpyro.infer.autoguide import AutoGuide

from .. import _upstream
from .._arrays.origin import Origin, record_origin
from .._chunked.chunking import Chunking
from .._cluster.executors import ExecutorLike, check_executor
from .._collect.collect_fields import CollectFields, parse_rules
from .._collect.moments import Moments, read_moments
from .._collect.output import Output
from .._job.job import Job, assign_store
from .._map.function import DrawsLike, HasSamples, Samples, get_draws_dict
from .._map.map_draws import Mapped, describe_progress, map_into, output_for
from .._map.mapper import CompiledBatch
from .._map.validation import require_fitted_categories
from .._memory.auto_chunk import forecast_with_chunks, retry_in_chunks
from .._pickles import stable
from .._runtime.devices import move_to, resolve_device
from .._runtime.forecast import DoesNotFit, Forecast
from .._runtime.options import Bytes, check_count, current_options, parse_bytes
from .._runtime.timing import Timing
from .._runtime.types import Arguments, DeviceName, Model, Params, PRNGKey, PyTree
from .._store import host
from .._store.backends import Address, StorePath
from .._store.location import Location
from .._store.manifest import Catalog, read_manifest, segments
from .._store.schema import is_reserved_here
from .._store.target import IfExists, Target
from .._svi.guide_supports import require_followed_supports
from .._tracing.compile import ProgramCache
from .._tracing.liveness import footprint
from .._tracing.model_args import require_model_arguments
from .._tracing.model_trace import plate_dims
from .draw import DrawPredictor, Prediction, TracedPrediction
from .fingerprint import run_spec
from .memory import check_batch_memory, check_draw_memory, forecast_prediction
from .redraw import HideGuideSites, downstream_sites, latents_to_redraw
from .remote import TASKS_PER_WORKER, PredictionWork, RangeScheduler

_RUN_GROUPS = {"posterior", "sample_stats", "draws", "segments", "fit"}


@stable
class BatchedPredictive(Predictive):
    """`numpyro.infer.Predictive` with the same results, computed a batch of draws at a time.

    >>> import jax, numpyro
    >>> def model():
    ...     numpyro.sample("y", numpyro.distributions.Normal().expand([3]))
    >>> BatchedPredictive(model, num_samples=100, batch_size=32)(jax.random.key(0))["y"].shape
    (100, 3)

    The arguments up to `exclude_deterministic` are stock's.

    :param model: a NumPyro model.
    :param posterior_samples: a dict of draws, in memory or stored; a `Run`; or a `LowMemMCMC`. Only
        the sites that the model needs are read.
    :param guide: a guide to draw the latents from.
    :param params: the fitted params of the guide and the model.
    :param num_samples: how many draws to make, where there are no `posterior_samples`.
    :param return_sites: the sites to return. By default, those that the draws do not have.
    :param infer_discrete: whether to draw enumerated latents from their posterior.
    :param parallel: whether the draws of a batch are computed at once, by `vmap`.
    :param batch_ndims: how many leading axes of `posterior_samples` run over draws.
    :param condition_deterministic: whether deterministic sites take their values from the draws.
    :param exclude_deterministic: its opposite, under the name that NumPyro 0.21 has.
    :param batch_size: the most draws in a batch. By default, what the budget and the device allow.
    :param collect_fields: what to keep, as in `LowMemMCMC` but with plain site names.
    :param store: a new path, or the run's own store, to which the predictions are then added.
    :param if_exists: `"error"`, `"resume"` or `"overwrite"`.
    :param memory_budget: the most host memory to hold, in bytes or as text such as `"2GB"`.
    :param device: where to compute. By default, where the data and the params are. Results always
        come back to the host.
    :param group: the name of the predictions in a store. By default `"posterior_predictive"`, or
        `"prior_predictive"` without draws or a guide.
    :param redraw: latents to draw afresh from their prior, as for new groups, whether the run or
        the guide has values for them or not. The deterministic sites below them follow. A
        reparameterised site goes by its own name.
    :param progress_bar: whether work that takes more than a few seconds shows a bar.
    :param executor: a `dask.distributed.Client` or a `concurrent.futures.Executor`, whose workers
        compute ranges of draws and write them to the store.
    :raises ValueError: if a rule, the budget or the group's name is not valid.
    """

    timing: Timing | None = None
    """Where the time of the latest call went. Print it for a table."""
    _executor: ExecutorLike | None = None

    def __init__(
        self,
        model: Model,
        posterior_samples: DrawsLike | None = None,
        *,
        guide: Model | None = None,
        params: Params | None = None,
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
        device: DeviceName | None = None,
        group: str | None = None,
        redraw: Collection[str] | str = (),
        progress_bar: bool = True,
        executor: ExecutorLike | None = None,
    ) -> None:
        if isinstance(return_sites, str):
            raise TypeError(f"return_sites must be a list of names: [{return_sites!r}].")
        if posterior_samples is not None:
            posterior_samples = _posterior_draws(posterior_samples, batch_ndims == 2)
        super().__init__(
            model,
            posterior_samples,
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
        device: DeviceName | None = None,
        group: str | None = None,
        redraw: Collection[str] | str = (),
    ) -> None:
        """Set the attributes that stock's class lacks. Their names are stored in pickles."""
        self._batch_size = None if batch_size is None else check_count(batch_size, "batch_size")
        self._rules = parse_rules(collect_fields)
        self._target = Target(None if store is None else Location(store), if_exists)
        self._memory_budget = None if memory_budget is None else parse_bytes(memory_budget)
        self._device = resolve_device(device)
        self._group = _check_group(group)
        self._redraw = (redraw,) if isinstance(redraw, str) else tuple(redraw)
        self._options = current_options()
        self._calls = 0
        self._programs: ProgramCache[CompiledBatch] = ProgramCache()
        self._gathered: Mapped | None = None
        self._path: Address | None = None

    @property
    def path(self) -> Address | None:
        """The store of the latest predictions, temporary or not. `None` if they are in memory."""
        return self._path

    def __call__(self, rng_key: PRNGKey, *args: object, **kwargs: object) -> dict[str, PyTree]:
        """Return the predictions for each draw.

        :param rng_key: a key from `jax.random.key`.
        :param args: the model's arguments. Leave out the observations that are to be predicted.
        :param kwargs: the model's keywords.
        :return: a dict as from `LowMemMCMC.get_samples`, with stock's shapes.
        :raises ValueError: if a site is unknown, the run did not keep a latent that is needed, or
            the draws of a latent are smaller than its site.
        :raises MemoryError: if one step cannot fit. It names the cause and the remedy.
        :raises FileExistsError: if the store is there already and `if_exists` is `"error"`, or the
            path holds something else.
        :raises ResumeError: if the store to resume holds a different call.
        :raises StoreError: if the store cannot be written.
        :raises WorkerError: if an executor's workers keep failing.
        """
        if _upstream.is_tracing() or _upstream.runs_eagerly():
            return self._as_stock(rng_key, Arguments(args, kwargs))
        samples, call = self._samples(), Arguments(args, kwargs)
        target = assign_store(self._target, self._options, "prediction")
        with self._job(target, samples, call) as job:
            try:
                mapped, origin = retry_in_chunks(
                    lambda own: self._predict(
                        job, self._prediction(job, samples, rng_key, call, own)
                    ),
                    Chunking.of(self.model, self.guide, call=call, info=job.stored_info),
                    self.model,
                    call,
                    is_new=job.stored is None,
                )
            finally:
                self.timing = job.watch.read()
        # Outside the job, since the kind of array suits the caller's default device.
        return record_origin(mapped.tree(), origin)

    def forecast(self, *args: object, **kwargs: object) -> Forecast:
        """Forecast what a call will need. It takes the call's arguments, without the key.

        It compiles a batch, but computes none and leaves the store alone.

        :param args: the model's arguments.
        :param kwargs: the model's keywords.
        :return: a `Forecast`. What would not fit is among its `problems`, and is not raised.
        """
        require_model_arguments(self.model, call := Arguments(args, kwargs))
        samples = self._samples()
        with self._job(self._target, samples, call) as job:
            output_of, exact = functools.partial(self._output, job), self._batch_size is not None

            def attempt(chunking: Chunking) -> Forecast:
                prediction = self._prediction(job, samples, jax.random.key(0), call, chunking)
                return forecast_prediction(prediction, job, output_of, self._programs, exact)

            chunking = Chunking.of(self.model, self.guide, call=call)
            return forecast_with_chunks(attempt, chunking, self.model, call, job.device)

    def get_moments(self, group_by_chain: bool = False) -> dict[str, Moments]:
        """Return the mean and variance of each site that the latest call kept as `"moments"`.

        :param group_by_chain: whether to give each chain's own. If not, they are pooled.
        :return: the `Moments` of each such site, by name.
        :raises RuntimeError: before the first call.
        """
        if self._gathered is None:
            raise RuntimeError('Call the predictive first, with a site kept as "moments".')
        return read_moments(self._gathered.draws.table, group_by_chain)

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_programs": None, "_gathered": None, "_executor": None}

    def __setstate__(self, state: dict[str, object]) -> None:
        if "_rules" not in state:  # stock pickled it, and `install` has redirected its class here
            self._configure()
            self._progress_bar = True
        self.__dict__.update(state, _programs=ProgramCache())

    def _samples(self) -> Samples:
        batch_shape = _upstream.batch_shape(self)
        return Samples.of(self.posterior_samples, len(batch_shape), batch_shape)

    def _predictor(
        self, samples: Samples, params: PyTree, call: Arguments, chunking: Chunking
    ) -> tuple[DrawPredictor, Samples, tuple[str, ...]]:
        """Return the predictor, the draws without the redrawn sites, and those sites' names."""
        require_fitted_categories(self.model, call, samples, self.params)
        has_batched_params = self.guide is not None and self.batch_ndims != 0 and self.params != {}
        if has_batched_params and self.batch_ndims != 1:
            raise NotImplementedError("With a guide and params, batch_ndims must be 0 or 1.")
        draw = DrawPredictor(
            model=chunking.wrapped(self.model),
            guide=self.guide if isinstance(self.guide, AutoGuide) else chunking.wrapped(self.guide),
            params=params,
            has_batched_params=has_batched_params,
            return_sites=self.return_sites,
            infer_discrete=self.infer_discrete,
            exclude_deterministic=_upstream.excludes_deterministic(self),
            call=call,
        )
        if not self._redraw:
            return draw, samples, ()
        model = handlers.substitute(draw.model, draw.first_params)
        redraw = latents_to_redraw(self._redraw, model, samples, call)
        samples = samples.without(redraw)
        if samples.arrays and not draw.exclude_deterministic:
            samples = samples.without(downstream_sites(redraw, model, samples, call))
        guide = None if draw.guide is None else HideGuideSites(draw.guide, redraw)
        return dataclasses.replace(draw, guide=guide), samples, redraw

    def _as_stock(self, rng_key: PRNGKey, call: Arguments) -> dict[str, PyTree]:
        """Run stock's own `Predictive` with our checks, where batches are not possible."""
        if self._rules or self._target.root is not None or self._executor is not None:
            raise ValueError(
                "Under jit or vmap, or with compilation off, this is stock NumPyro's Predictive, "
                "which cannot honour store or collect_fields, nor an executor. Call it outside, "
                "or leave them out."
            )
        stock = copy.copy(self)
        draw, samples, redraw = self._predictor(
            self._samples(), self.params, call, Chunking.of(self.model, call=call)
        )
        stock.posterior_samples = samples.arrays
        stock.model, stock.guide = draw.with_checks(samples, redraw)
        return Predictive.__call__(stock, rng_key, *call.args, **call.kwargs)

    def _job(self, target: Target, samples: Samples, call: Arguments) -> Job:
        is_posterior = bool(samples.arrays) or self.guide is not None
        group = self._group or ("posterior_predictive" if is_posterior else "prior_predictive")
        target = _choose_target(target, group, 0 if target.is_assigned else self._calls, samples)
        return Job(
            self._options,
            target=target,
            memory_budget=self._memory_budget,
            device=self._device,
            data=(call, self.params),
        )

    def _prediction(
        self, job: Job, samples: Samples, rng_key: PRNGKey, call: Arguments, chunking: Chunking
    ) -> Prediction:
        rng_key, params, call = move_to((rng_key, self.params, call), job.device)
        draw, samples, redraw = self._predictor(samples, params, call, chunking)
        return Prediction(
            draw=draw,
            samples=samples,
            rng_key=rng_key,
            redraw=redraw,
            rules=self._rules,
            group=job.target.table,
            vectorize=self.parallel,
            chunking=chunking,
        )

    def _output(self, job: Job, traced: TracedPrediction) -> Output:
        samples, by_workers = traced.prediction.samples, self._executor is not None
        output = dataclasses.replace(
            output_for(job, samples, traced.selection),
            block_size=self._batch_size,
            by_workers=by_workers,
            shares_lanes=by_workers,
        )
        if by_workers and self._batch_size is None:  # small results, too, must be shared out
            tasks = TASKS_PER_WORKER * (job.workers.size if job.workers else 1)
            share = min(math.ceil(samples.count / tasks), output.placement.block_size)
            return dataclasses.replace(output, block_size=share)
        return output

    def _predict(self, job: Job, prediction: Prediction) -> tuple[Mapped, Origin]:
        is_new, exact, draw = job.stored is None, self._batch_size is not None, prediction.draw
        if self._executor is not None:
            parts = {"the model's arguments": draw.call, "the model": draw.model}
            work = PredictionWork(prediction, exact)
            job.start_workers(
                self._executor, work, parts | {"the guide": draw.guide}, prediction.chunking
            )
        if is_new and job.workers is None:
            check_draw_memory(prediction, job.device)
        traced = prediction.trace()
        require_followed_supports(self.guide)
        output = self._output(job, traced)
        mapper = traced.mapper(job, self._programs) if job.workers is None else None
        if is_new and mapper is not None:
            check_batch_memory(prediction, mapper, output, exact)
        elif is_new and not prediction.chunking.is_on:
            needed = footprint(traced.function.jaxprs).nbytes
            if job.workers_lack_room(needed):
                raise DoesNotFit.for_workers(needed)
        prediction.chunking.announce()
        dims = {} if draw.has_batched_params else plate_dims(traced.sites)
        try:
            info = {"facts": {"dims": dims}}
            sink = job.open(output, lambda: run_spec(traced, job.device, info))
        except jax.errors.TracerArrayConversionError as error:
            if not isinstance(self.guide, AutoGuide):
                raise
            raise ValueError(
                "The guide has set itself up in this call, and `params` lacks some of its values, "
                "as when it takes a site without data for a latent. Call svi.init with the data "
                "that it was fitted to, and then predict."
            ) from error
        self._gathered = None
        job.watch.end_setup(())
        label = "predicting" if self._progress_bar else None
        if mapper is not None:
            map_into(job, mapper, label, exact)
        elif min(sink.counts) < output.num_draws:
            scheduler = RangeScheduler(job)
            job.run(lambda: scheduler.fill(label), lambda: describe_progress(job))
        mapped = Mapped(sink.draws(job.budget), prediction.samples.batch_shape)
        self._calls += 1
        self._path = None if sink.location is None else sink.location.path
        if output.schema.reduced:
            self._gathered = mapped  # otherwise the results live only as long as the user's dict
        return mapped, Origin(output.num_chains, output.num_draws, dims)


def _posterior_draws(samples: DrawsLike, group_by_chain: bool) -> Mapping[str, PyTree]:
    """Return the draws by site. A small run's are loaded, so that they outlast its store."""
    draws = get_draws_dict(samples, group_by_chain)
    if isinstance(samples, HasSamples) and not draws:
        raise ValueError(
            "This run has no draws of any site, so the predictions would be those of the prior. "
            "Use a run that keeps its latents, or leave it out and pass num_samples."
        )
    nbytes = sum(getattr(site, "nbytes", 0) for site in draws.values())
    if isinstance(samples, HasSamples) and nbytes <= host.LOADED_SITE_BYTES:
        return samples.get_samples(group_by_chain=group_by_chain)
    return draws


def _check_group(group: str | None) -> str | None:
    """Validate a `group` argument and return it."""
    if group is None:
        return None
    is_valid = re.fullmatch(r"[a-z][a-z0-9_]*", str(group))
    if not is_valid or group in _RUN_GROUPS or "warmup" in group:
        raise ValueError(
            f"group={group!r} cannot name predictions. Use lower-case letters, digits and '_', as "
            "in 'posterior_predictive' or 'predictions', and not a name of the run's own groups."
        )
    if is_reserved_here(group):
        raise ValueError(f"group={group!r} is the name of a device on Windows. Choose another.")
    return group


def _choose_target(first: Target, group: str, call: int, samples: Samples) -> Target:
    """Return where an object stores the predictions of its `call`-th call.

    In a store of their own, each call is a segment, as in `LowMemMCMC`. In a store that holds
    anything else, each call adds a group, and the rest is never touched.
    """
    root = first.root
    catalog = None if root is None else Catalog.read(root)
    if root is None or catalog is None or set(catalog.tables) <= {group}:
        return dataclasses.replace(first, table=group, segment=call, joins=call > 0)
    name = f"{group}_{call}" if call else group
    is_resumed = first.if_exists == "resume" and name in catalog.tables
    lacks_origin = bool(samples.arrays) and samples.origin is None
    if lacks_origin and not is_resumed and len(_run_segments(root)) > 1:
        raise ValueError(
            f"{root} holds several runs, and these draws do not say which they came from. Pass "
            "the MCMC, its Run, or a selection of that, or store the predictions at a new path."
        )
    return dataclasses.replace(
        first, table=name, segment=_segment_of(root, samples, group), joins=True
    )


def segment_of_run(root: Location, samples: Samples) -> int:
    """Return the segment of `root` that holds the draws. Raise if they are stored elsewhere."""
    runs = {} if Catalog.read(root) is None else _run_segments(root)
    if samples.origin is None or samples.origin.table_id not in runs:
        raise ValueError(
            f"store= must be the store that these draws are read from, and {root} is not. A "
            "selected or joined run has none: save it, and open the copy."
        )
    return runs[samples.origin.table_id]


def _segment_of(root: Location, samples: Samples, group: str) -> int:
    """Return the segment of a run's store that the draws came from, or were selected from."""
    runs, origin = _run_segments(root), samples.origin
    if not runs or origin is None:
        return 0
    if origin.table_id in runs:
        return runs[origin.table_id]
    if origin.part_of not in runs:
        raise ValueError(
            f"{root} holds another run than the one that these draws came from. Store the "
            "predictions with their own run, or at a new path."
        )
    if group.startswith("posterior"):
        raise ValueError(
            f"These draws are a selection of those in {root}, and readers would pair {group!r} "
            'with all of them. Give it a name of its own, such as group="check".'
        )
    return runs[origin.part_of]


def _run_segments(root: Location) -> dict[str | None, int]:
    """Return the segment number of each table of draws, by the table's id."""
    return {
        read_manifest(place, "draws").id: number
        for number, place in enumerate(segments(root))
        if "draws" in Catalog.require(place).tables
    }
