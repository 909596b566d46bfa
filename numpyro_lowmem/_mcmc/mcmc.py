"""`LowMemMCMC`: the interface of NumPyro's `MCMC`, on top of sampling in blocks."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import jax

from .. import _upstream
from .._chunked.chunking import INFO_KEYS, Chunking
from .._chunked.model import has_streamed_rows
from .._cluster.executors import ExecutorLike, check_executor
from .._collect.collect_fields import CollectFields, Sites, parse_rules
from .._collect.moments import Moments
from .._job.job import Job, assign_store
from .._kernels.nuts import LowRankNUTS
from .._memory.auto_chunk import forecast_with_chunks, retry_in_chunks
from .._pickles import stable
from .._results.posterior import Chunks, Coords, Dims, DrawsBySite, Posterior
from .._results.run import Run
from .._results.save import save_observed, to_datatree
from .._runtime.devices import move_to, require_one_host, uses_x64
from .._runtime.forecast import Forecast
from .._runtime.messages import bars_allowed, log_message
from .._runtime.options import (
    Bytes,
    Options,
    check_count,
    current_options,
    parse_bytes,
    use_options,
)
from .._runtime.timing import Timing
from .._runtime.types import Arguments, Json, KernelState, Model, PRNGKey, PyTree
from .._store.backends import Address, StorePath
from .._store.location import Location
from .._store.manifest import Manifest
from .._store.reader import DiskTable
from .._store.target import IfExists, Target
from .._tracing import jaxpr, precision
from .._tracing.compile import ProgramCache
from .._tracing.model_args import require_model_arguments
from .._tracing.precision import full_matmul_precision
from . import warm_state
from .advance import Advance
from .callbacks import Callback, until_converged
from .chains import (
    Chains,
    ChainTransform,
    chain_keys,
    chain_params,
    require_independent_chains,
    will_use_threads,
)
from .driver import Driver
from .fields import STATISTICS
from .initialization import as_it_began, initialize_lane
from .kernel_swap import KernelSwap, choose_kernel, needs_own_warmup, require_stored_kernel
from .kernels import Kernel, PostprocessFn, all_kernels, with_rng_key
from .memory import check_init_memory, forecast
from .program import Program
from .remote import ChainWork
from .request import Request, Schedule, Segments
from .rounding import NeedsFloat64, RoundingError

if TYPE_CHECKING:
    from xarray import DataTree


@dataclasses.dataclass(frozen=True)
class _Attempt:
    """A call of `run` or `warmup`, and the fallbacks that earlier attempts at it have needed."""

    kind: str
    """`"run"`, `"warmup"`, `"collect_warmup"`, or `"compile"` for stock's `_compile`."""
    target: Target
    rng_key: PRNGKey
    call: Arguments
    extra_fields: Sequence[str]
    init_params: PyTree
    in_float64: bool = False
    needs_warmup: bool = False

    @property
    def job_target(self) -> Target:
        """Where to write. An attempt in float64 overwrites that in float32, and no other table."""
        if self.in_float64 and self.target.root is not None:
            return dataclasses.replace(self.target, joins=True, if_exists="overwrite")
        return self.target


@stable
class LowMemMCMC(_upstream.StockMCMC):
    """`numpyro.infer.MCMC` with the same draws, in memory that does not grow with their number.

    >>> import jax, numpyro
    >>> def model():
    ...     numpyro.sample("mu", numpyro.distributions.Normal())
    >>> kernel = numpyro.infer.NUTS(model)
    >>> mcmc = LowMemMCMC(kernel, num_warmup=50, num_samples=100, progress_bar=False)
    >>> mcmc.run(jax.random.key(0))
    >>> mcmc.get_samples()["mu"].shape
    (100,)

    The arguments up to `jit_model_args` are stock's, and so are `last_state` and
    `post_warmup_state`.

    :param sampler: any `MCMCKernel`, such as `NUTS(model)` or `LowRankNUTS(model)`. The option
        `kernel="low-rank"` runs the first as the second.
    :param num_warmup: the steps in which each chain adapts.
    :param num_samples: the steps of each chain after those.
    :param num_chains: the number of chains.
    :param thinning: keep one draw in this many.
    :param postprocess_fn: from an unconstrained position to its sites. By default, the kernel's.
    :param chain_method: `"parallel"`, `"sequential"`, `"vectorized"` or a map such as `jax.vmap`.
        With one CPU device, `"parallel"` uses threads.
    :param progress_bar: whether to show bars. They cost no time, and change no draw.
    :param progress_rate: the steps between updates of a bar.
    :param jit_model_args: whether the model's arrays are arguments of the compiled loop, so that
        new data of the same shape needs no compiling.
    :param collect_fields: what to keep: a list that selects sites, such as `["z.mu"]`, or a dict of
        rules, such as `{"z.a": "float16", "z.b": "moments", "z.c": False}`.
    :param store: the path of a Zarr store to write. With `None`, draws stay in memory if they fit
        the budget, and go to a temporary store otherwise.
    :param if_exists: `"error"`, `"resume"` or `"overwrite"`.
    :param memory_budget: the most host memory for blocks, tiles and in-memory draws, in bytes or as
        text such as `"2GB"`. By default, half of what is available.
    :param block_size: the most draws in a block. By default, as many as make about 16 MiB.
    :param callback: called with a `Progress` after each block. A true result stops the run.
    :param executor: a `dask.distributed.Client` or a `concurrent.futures.Executor`, whose workers
        run the chains and write them to the store.
    :param keep_observed: put the observed sites' data into the store too, which may be private.
    :raises ValueError: if a rule, the budget or the path is not valid, or an executor cannot run
        these chains.
    :raises TypeError: if `callback` is not a function.
    """

    timing: Timing | None = None
    """Where the time of the latest `run` or `warmup` went. Print it for a table."""

    # The defaults for objects that were pickled without these.
    _executor: ExecutorLike | None = None
    _was_told_singly = False
    _keeps_observed = False
    _chunked_as: Json | None = None
    _swap: KernelSwap | None = None

    def __init__(
        self,
        sampler: Kernel,
        *,
        num_warmup: int,
        num_samples: int,
        num_chains: int = 1,
        thinning: int = 1,
        postprocess_fn: PostprocessFn | None = None,
        chain_method: str | ChainTransform = "parallel",
        progress_bar: bool = True,
        progress_rate: int | None = None,
        jit_model_args: bool = False,
        collect_fields: CollectFields = None,
        store: StorePath | None = None,
        if_exists: IfExists = "error",
        memory_budget: Bytes | None = None,
        block_size: int | None = None,
        callback: Callback | None = None,
        executor: ExecutorLike | None = None,
        keep_observed: bool = False,
    ) -> None:
        if keep_observed and store is None and current_options().store is None:
            raise ValueError('keep_observed needs a store to keep it in. Pass store="run.zarr".')
        if keep_observed and getattr(sampler, "model", None) is None:
            raise ValueError("keep_observed needs a kernel with a model, and not a potential_fn.")
        check_count(num_chains, "num_chains")
        self._wants_parallel = chain_method == "parallel"
        if check_executor(executor) is not None:
            require_independent_chains(sampler, num_chains, chain_method)
        if self._wants_parallel and (executor is not None or will_use_threads(num_chains)):
            chain_method = "sequential"  # as stock would, without its warning
        self._was_told_singly = chain_method == "parallel" and jax.local_device_count() < num_chains
        super().__init__(
            sampler,
            num_warmup=num_warmup,
            num_samples=num_samples,
            num_chains=num_chains,
            thinning=thinning,
            postprocess_fn=postprocess_fn,
            chain_method=chain_method,
            progress_bar=progress_bar and not callable(chain_method),
            progress_rate=progress_rate,
            jit_model_args=jit_model_args,
        )
        # Stock has no bar for a callable chain method, and warns. Ours is outside the program.
        self._draws_bars = progress_bar and callable(chain_method) and bars_allowed()
        self._configure(collect_fields, store, if_exists, memory_budget, block_size, callback)
        self._executor, self._keeps_observed = executor, keep_observed

    def _configure(
        self,
        collect_fields: CollectFields = None,
        store: StorePath | None = None,
        if_exists: IfExists = "error",
        memory_budget: Bytes | None = None,
        block_size: int | None = None,
        callback: Callback | None = None,
    ) -> None:
        if callback is not None and not callable(callback):
            raise TypeError(f"callback must be a function of one argument, not {callback!r}.")
        if callback is until_converged:
            raise TypeError("until_converged makes a callback: write callback=until_converged().")
        self._rules = parse_rules(collect_fields, can_recompute=True)
        self._target = Target(None if store is None else Location(store), if_exists)
        self._memory_budget = None if memory_budget is None else parse_bytes(memory_budget)
        self._block_size = None if block_size is None else check_count(block_size, "block_size")
        self._callback = callback
        self._options = current_options()
        self._segments = Segments()
        self._programs: ProgramCache[Advance] = ProgramCache()
        self._posterior: Posterior | None = None
        self._is_complete = True

    @property
    def path(self) -> Address | None:
        """The store of the latest draws, temporary or not. `None` if they are in memory."""
        return None if self._posterior is None else self._posterior.path

    def warmup(
        self,
        rng_key: PRNGKey,
        *args: object,
        extra_fields: Sequence[str] = (),
        collect_warmup: bool = False,
        init_params: PyTree = None,
        **kwargs: object,
    ) -> None:
        """Adapt the kernel, and set `post_warmup_state`, from which `run` then goes on.

        It raises what `run` does.

        :param rng_key: a key from `jax.random.key`.
        :param args: the model's arguments.
        :param extra_fields: more fields of the kernel's state to collect, such as `"num_steps"`.
        :param collect_warmup: whether to keep the draws of the warmup.
        :param init_params: unconstrained values to start from, with a first axis for several
            chains.
        :param kwargs: the model's keywords.
        """
        super().warmup(
            rng_key,
            *args,
            extra_fields=extra_fields,
            collect_warmup=collect_warmup,
            init_params=init_params,
            **kwargs,
        )
        if not self._is_complete:  # a callback stopped it, and the kernel is still adapting
            self.post_warmup_state = None

    def run(
        self,
        rng_key: PRNGKey,
        *args: object,
        extra_fields: Sequence[str] = (),
        init_params: PyTree = None,
        **kwargs: object,
    ) -> None:
        """Sample, a block at a time.

        Where warmup shows that float32 would spoil the chains, the run starts again in float64. A
        `post_warmup_state` of another model or other data is warmed up again.

        :param rng_key: a key from `jax.random.key`.
        :param args: the model's arguments.
        :param extra_fields: more fields of the kernel's state to collect, such as `"num_steps"`.
        :param init_params: unconstrained values to start from, with a first axis for several
            chains.
        :param kwargs: the model's keywords.
        :raises ValueError: if a name in `collect_fields` or `extra_fields` is unknown, or the
            budget is too small for one draw.
        :raises MemoryError: if one step cannot fit. It names the cause and the remedy.
        :raises FloatingPointError: if rounding would spoil the chains, and float64 cannot help.
        :raises FileExistsError: if the store is there already and `if_exists` is `"error"`, or the
            path holds something else.
        :raises ResumeError: if the store to resume holds a different call.
        :raises StoreError: if the store cannot be written.
        :raises WorkerError: if an executor's workers keep failing.
        """
        swap = self._choose_kernel(extra_fields)
        needs_warmup, call = (
            needs_own_warmup(swap.chosen, self.post_warmup_state),
            Arguments(args, kwargs),
        )
        if _upstream.is_tracing():
            self._require_stock_settings()
            self._publish(None, None)
            self._is_complete = True
            with full_matmul_precision():
                super().run(
                    rng_key, *args, extra_fields=extra_fields, init_params=init_params, **kwargs
                )
            swap.share_functions(call)
            return
        kind, target = _upstream.pop_run_purpose(self), Target()
        if kind != "compile":
            target = self._segments.next_target(self._target, is_warmup=kind != "run")
            target = assign_store(target, self._options, "mcmc")
        attempt = _Attempt(
            kind, target, rng_key, call, extra_fields, init_params, needs_warmup=needs_warmup
        )
        while True:
            try:
                self._run_attempt(attempt)
                return swap.share_functions(call)
            except warm_state.StaleStateError:
                log_message(
                    "post_warmup_state is of another model or other data, so it warms up again."
                )
                attempt = dataclasses.replace(attempt, needs_warmup=True)
            except NeedsFloat64 as error:
                log_message(
                    f"float32 rounds the log density by about {error.args[0]:.2g}, which would "
                    "spoil the chains, so this run starts again in float64. Its draws stay float32."
                )
                attempt = dataclasses.replace(attempt, in_float64=True)

    def forecast(
        self,
        *args: object,
        extra_fields: Sequence[str] = (),
        init_params: PyTree = None,
        **kwargs: object,
    ) -> Forecast:
        """Estimate the memory and disk that `run` needs, given its arguments without the key.

        It compiles a step, but makes none of its large arrays and leaves this object as it was.

        :param args: the model's arguments.
        :param extra_fields: more fields of the kernel's state to collect, such as `"num_steps"`.
        :param init_params: unconstrained values to start from, with a first axis for several
            chains.
        :param kwargs: the model's keywords.
        :return: a `Forecast`. A run that would not fit is reported in `problems`, not raised.
        """
        call, key = Arguments(args, kwargs), jax.random.key(0)
        require_model_arguments(self._user_model, call)
        target = self._segments.next_target(self._target, is_warmup=False)
        attempt = _Attempt("run", target, key, call, extra_fields, init_params)
        in_float64 = self._is_in_float64(attempt, None)
        with (
            self._trying_kernel(extra_fields) as needs_warmup,
            self._job(target, call) as job,
            precision.sampling_settings(in_float64),
        ):
            attempt = dataclasses.replace(attempt, needs_warmup=needs_warmup)

            def estimate(chunking: Chunking) -> Forecast:
                with self._wrapping_models(chunking):
                    request = self._request(attempt, job, None, in_float64, chunking)
                    return forecast(request, job, by_workers=self._executor is not None)

            chunking = self._chunking(attempt, {})
            return forecast_with_chunks(estimate, chunking, self._user_model, call, job.device)

    def get_samples(self, group_by_chain: bool = False, lazy: bool | None = None) -> PyTree:
        """Return the draws, none of them on an accelerator.

        A site of up to 32 MiB is a JAX array on the CPU. A larger one is a `DrawArray` if it is
        stored, or if JAX's default device is an accelerator.

        :param group_by_chain: whether the chains have an axis of their own, first. If not, they are
            put end to end.
        :param lazy: make every site a `DrawArray`, however small it is. By default, the
            option.
        :return: the draws, by site.
        :raises RuntimeError: before the first `run`.
        """
        if self._posterior is None:
            return super().get_samples(group_by_chain)
        return self._posterior.get_samples(group_by_chain, lazy)

    def get_extra_fields(self, group_by_chain: bool = False) -> dict[str, PyTree]:
        """Return the collected fields of the kernel's state.

        :param group_by_chain: whether the chains have an axis of their own, first. If not, they are
            put end to end.
        :return: the arrays, by the name of the field.
        :raises RuntimeError: before the first `run`.
        """
        if self._posterior is None:
            return super().get_extra_fields(group_by_chain)
        return self._posterior.get_extra_fields(group_by_chain)

    def get_moments(self, group_by_chain: bool = False) -> dict[str, Moments]:
        """Return the mean and variance of each site that is kept as `"moments"`.

        :param group_by_chain: whether to give each chain's own. If not, they are pooled.
        :return: the `Moments` of each such site, by name.
        :raises RuntimeError: before the first `run`.
        """
        return self._results("get_moments").get_moments(group_by_chain)

    def to_numpy(self, group_by_chain: bool = False) -> PyTree:
        """Load all the draws as NumPy arrays.

        :param group_by_chain: whether the chains have an axis of their own, first. If not, they are
            put end to end.
        :return: the arrays, by site.
        :raises MemoryError: if they exceed the free memory. The budget does not apply.
        :raises RuntimeError: before the first `run`.
        """
        with use_options(Options(check_memory=current_options().over(self._options).check_memory)):
            return self._results("to_numpy").to_numpy(group_by_chain)

    def to_run(self) -> Run:
        """Return the latest call's draws, to select from, map, join, save or report on.

        :return: a `Run` that has the model and its data.
        :raises RuntimeError: before the first `run`.
        """
        posterior = self._results("to_run")
        table = posterior.draws.table
        if not isinstance(table, DiskTable) or table.temporary is not None:
            return Run(posterior)
        return Run(posterior, table.location, table.name, self._target.root)

    def to_datatree(
        self,
        *,
        coords: Coords | None = None,
        dims: Dims | None = None,
        log_likelihood: bool | DrawsBySite = False,
        chunks: Chunks = None,
        **groups: DrawsBySite,
    ) -> "DataTree":
        """Return the run as a lazy `xarray.DataTree` in ArviZ's schema.

        :param coords: labels, by dimension.
        :param dims: the names of a site's axes. By default, those of its plates.
        :param log_likelihood: `True` for a group that is computed as it is read, or its draws.
        :param chunks: as in xarray. `"auto"` gives Dask arrays that compute within the budget.
        :param groups: more dicts of draws, such as `posterior_predictive=`. Predictions in the
            run's own store are included without asking.
        :return: the tree. Nothing is read until a variable is used.
        :raises ImportError: without the `arviz` extra, or with `chunks` the `dask` extra.
        :raises ValueError: if `coords` or `dims` do not fit the sites.
        :raises RuntimeError: before the first `run`.
        """
        posterior = self._results("to_datatree")
        return to_datatree(posterior, coords, dims, log_likelihood, groups, chunks)

    def print_summary(
        self,
        prob: float = 0.9,
        exclude_deterministic: bool = True,
        *,
        sites: Sites = None,
        rank_normalized: bool = False,
        max_rows: int | None = 1000,
    ) -> None:
        """Print stock's table, computed within the budget.

        :param prob: the mass of the highest-density interval.
        :param exclude_deterministic: leave the deterministic sites out, unless `sites` names them.
        :param sites: names or patterns, such as `["mu", "beta_*"]`.
        :param rank_normalized: add the rank-normalised R-hat, and the bulk and tail ESS.
        :param max_rows: a site with more elements shows its first rows and its worst R-hat and ESS.
            `None` prints every row.
        :raises ValueError: if a site is unknown, or a chain has fewer than four draws.
        :raises RuntimeError: before the first `run`.
        """
        if self._posterior is None and _upstream.holds_stock_draws(self):
            super().print_summary(prob, exclude_deterministic)
            return
        self._results("print_summary").print_summary(
            prob, exclude_deterministic, rank_normalized, max_rows, sites
        )

    def transfer_states_to_host(self) -> None:
        """Return draws as NumPy arrays from now on, as stock does. They are on the host already."""
        if self._posterior is not None:
            self._publish(self._posterior.with_numpy_arrays(), self.last_state)
        elif _upstream.holds_stock_draws(self):
            super().transfer_states_to_host()

    def __getstate__(self) -> dict[str, object]:
        # A callback and an executor belong to the process that runs the chains.
        left_out: tuple[str, ...] = ("_programs", "_callback", "_executor", "_states_flat")
        is_replaced = self._swap is not None and self._swap.chosen is not self.sampler
        left_out += ("_swap",) if is_replaced else ()
        return {**super().__getstate__(), **dict.fromkeys(left_out)}

    def __setstate__(self, state: dict[str, object]) -> None:
        if "_rules" not in state:  # stock pickled it, and `install` has led its name here
            self._wants_parallel = self._draws_bars = False
            self._configure()
        for name, value in state.items():
            setattr(self, name, value)
        self._programs = ProgramCache()

    def _choose_kernel(self, extra_fields: Sequence[str]) -> KernelSwap:
        """Set `sampler` to the kernel that the `kernel` option gives this call."""
        self._swap = choose_kernel(
            self.sampler,
            self._swap,
            option=current_options().over(self._options).kernel,
            num_warmup=self.num_warmup,
            state=self.post_warmup_state,
            extra_fields=extra_fields,
            rules=self._rules,
        )
        _upstream.set_sampler(self, self._swap.chosen)
        return self._swap

    @contextlib.contextmanager
    def _trying_kernel(self, extra_fields: Sequence[str]) -> Iterator[bool]:
        """Choose the kernel for a block alone, and yield whether it has to warm up again."""
        sampler, swap = self.sampler, self._swap
        try:
            yield needs_own_warmup(self._choose_kernel(extra_fields).chosen, self.post_warmup_state)
        finally:
            _upstream.set_sampler(self, sampler)
            self._swap = swap

    def _job(self, target: Target, call: Arguments) -> Job:
        """Make a job on the chosen device, or else on the data's unless chains may be mapped."""
        require_one_host(call)
        may_spread = self.chain_method == "parallel" or callable(self.chain_method)
        data = None if may_spread and self.num_chains > 1 else call
        return Job(self._options, target=target, memory_budget=self._memory_budget, data=data)

    def _wrapping_models(self, chunking: Chunking) -> contextlib.AbstractContextManager[None]:
        """Wrap the kernels' models to trace data in files, which a kernel passes on as it is."""
        kernels = all_kernels(self.sampler) if chunking.traces_files else []
        return chunking.wrap_attributes(_upstream.model_attributes(kernels))

    @property
    def _user_model(self) -> Model | None:
        return getattr(self.sampler, "model", None)

    @property
    def _is_low_rank(self) -> bool:
        """Whether the kernel is ours, so that its draws need not have stock's bits."""
        return any(isinstance(x, LowRankNUTS) for x in all_kernels(self.sampler))

    @property
    def _lifted_bytes(self) -> int:
        """Pass all data to the loop if the bits allow it, so that new data needs no new program."""
        return 0 if self._is_low_rank else jaxpr.LIFTED_BYTES

    def _chunking(self, attempt: _Attempt, stored: Json) -> Chunking:
        """Choose the chunking. A run from a warm state, or a float64 retry, keeps the last."""
        functions = self._user_model, _upstream.potential_fn(self.sampler)
        if not stored and (self.post_warmup_state is not None or attempt.in_float64):
            stored = {key: x for key, x in (self._chunked_as or {}).items() if key in INFO_KEYS}
        return Chunking.of(*functions, call=attempt.call, info=stored, if_faster=self._is_low_rank)

    def _run_attempt(self, attempt: _Attempt) -> None:
        """Sample in one precision: over all rows, or in chunks if that does not fit."""

        def sample(chunking: Chunking) -> None:
            with self._wrapping_models(chunking), as_it_began(self.sampler, job.stored_info):
                request = self._request(attempt, job, job.stored, in_float64, chunking)
                self._sample(attempt, job, request)

        with self._job(attempt.job_target, attempt.call) as job:
            assert self._swap is not None
            require_stored_kernel(self._swap, job.target, job.stored_info)
            in_float64 = self._is_in_float64(attempt, job.stored)
            with precision.sampling_settings(in_float64):
                chunking, model = self._chunking(attempt, job.stored_info), self._user_model
                retry_in_chunks(sample, chunking, model, attempt.call, not job.stored)

    def _sample(self, attempt: _Attempt, job: Job, request: Request) -> None:
        kind, call, chunking, initial = attempt.kind, attempt.call, request.chunking, None
        if self._executor is not None and kind != "compile":
            # The request is pickled before `init` has left its closures in the kernel.
            given = request.init_params
            start = precision.move_64_bit_to_host(given) if request.in_float64 else given
            work = ChainWork(dataclasses.replace(request, callback=None, init_params=start))
            parts = {"the model's arguments": call, "the model": self.sampler}
            with precision.user_settings(request.in_float64):
                job.start_workers(self._executor, work, parts, chunking)
        check_init_memory(request, job)
        if request.warm_state is not None and kind != "compile":
            initial = initialize_lane(request, 0)  # the check needs an initialised kernel
            warm_state.require_same_posterior(request)
        program = Program(request, device=job.device, cache=self._programs, initial=initial)
        driver = Driver(program=program, job=job)
        chunking.announce()
        self._chunked_as = chunking.info
        _upstream.publish_call(self, *call)
        earlier = self._segments
        if kind != "compile":
            self._segments = Segments.after(attempt.target)
        self._publish(None, self.last_state)  # frees the earlier draws before more are made
        try:
            driver.run(self._publish)
        except BaseException as error:
            if isinstance(error, RoundingError):
                self._publish(None, None)
            if attempt.target.if_exists == "resume" or isinstance(error, NeedsFloat64):
                self._segments = earlier  # so that repeating the call finds the same table
            raise
        finally:
            self.timing = job.watch.read()
        self._is_complete = driver.is_complete
        if self.last_state is not None and kind != "compile":
            warm_state.record_origin(request, self.last_state)
        if self._keeps_observed and kind == "run":
            with precision.user_settings(request.in_float64):
                save_observed(self._results("run"), attempt.target)

    def _is_in_float64(self, attempt: _Attempt, stored: Manifest | None) -> bool:
        """Return whether to compute in float64, as a resumed run or a warm state may have."""
        if uses_x64():
            return False
        is_stored = stored is not None and bool(stored.info.get("facts", {}).get("in_float64"))
        is_warm = not attempt.needs_warmup and self._has_float64_state()
        return attempt.in_float64 or is_stored or is_warm

    def _has_float64_state(self) -> bool:
        position = getattr(self.post_warmup_state, self.sampler.sample_field, None)
        return precision.has_dtype(position, "float64")

    def _request(
        self,
        attempt: _Attempt,
        job: Job,
        stored: Manifest | None,
        in_float64: bool,
        chunking: Chunking,
    ) -> Request:
        kind = attempt.kind
        method, on_workers = self.chain_method, self._executor is not None and kind != "compile"
        if self._wants_parallel and method == "sequential" and not on_workers:
            method = "parallel"
        given = attempt.rng_key, attempt.init_params, self.post_warmup_state, attempt.call
        rng_key, init_params, state, call = move_to(given, job.device)
        width = None if stored is None else stored.layout.lane_width
        keys = chain_keys(rng_key, self.num_chains)
        if state is not None:
            state = with_rng_key(state, keys[0] if self.sampler.is_ensemble_kernel else keys)
        request = Request(
            kernel=self.sampler,
            postprocess_fn=self.postprocess_fn,
            call=call,
            rng_key=keys,
            init_params=chain_params(init_params, self.num_chains),
            warm_state=state,
            chains=Chains.of(self.sampler, self.num_chains, method, width, job.device),
            method=method,
            schedule=self._schedule(kind, is_warm=state is not None),
            num_warmup=self.num_warmup,
            jit_model_args=_upstream.jits_model_args(self)
            and not (chunking.is_on and has_streamed_rows(call)),
            # Lifting can change the rounding, so a run goes on as it began.
            lifted_bytes=stored.info.get("lifted_bytes") if stored else self._lifted_bytes,
            in_float64=in_float64,
            chunking=chunking,
            rules=self._rules,
            extra_fields=attempt.extra_fields,
            statistics=_statistics(job.target, stored),
            is_warmup=job.target.table == "warmup",
            block_size=self._block_size,
            next_run_draws=0 if kind == "run" else self.num_samples // self.thinning,
            callback=self._callback,
            progress_bar=self.progress_bar or self._draws_bars,
            progress_rate=self.progress_rate,
            is_installed=bool(current_options().is_installed),
            has_warned_sequential=self._was_told_singly,
        )
        # A step size that was tuned in float32's noise is of no use in float64.
        is_mistuned = in_float64 and state is not None and not self._has_float64_state()
        if attempt.needs_warmup or is_mistuned:
            return warm_state.with_new_warmup(request)
        return request

    def _schedule(self, kind: str, is_warm: bool) -> Schedule:
        warmup = 0 if is_warm or kind == "compile" else self.num_warmup
        if kind == "collect_warmup":
            return Schedule.of(warmup, 0, warmup, self.thinning)
        collected = check_count(self.num_samples, "num_samples") if kind == "run" else 0
        return Schedule.of(warmup, warmup, collected, self.thinning)

    def _publish(self, posterior: Posterior | None, last_state: KernelState | None) -> None:
        self._posterior = posterior
        _upstream.publish_draws(self, None if posterior is None else posterior.states)
        _upstream.publish_last_state(self, last_state)

    def _results(self, method: str) -> Posterior:
        if self._posterior is None:
            raise RuntimeError(f"`run` must be called, outside jit and vmap, before `{method}`.")
        return self._posterior

    def _require_stock_settings(self) -> None:
        given = {
            "store": self._target.root,
            "collect_fields": self._rules,
            "callback": self._callback,
            "executor": self._executor is not None,
        }
        if names := [name for name, value in given.items() if value]:
            raise ValueError(
                f"Under jit, vmap or pmap, `run` is stock NumPyro's, which cannot honour "
                f"{' or '.join(names)}. Call it outside the transformation, or leave that out; "
                'extra_fields=("~z.site",) drops a site in either case.'
            )


def _statistics(target: Target, stored: Manifest | None) -> Sequence[str]:
    """Return the fields that a named store keeps for diagnostics. A resumed one keeps its own."""
    if stored is not None:
        return stored.info.get("facts", {}).get("unasked", ())
    return () if target.root is None else STATISTICS
