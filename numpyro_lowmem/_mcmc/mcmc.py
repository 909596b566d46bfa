"""`LowMemMCMC`: stock's interface on top of the block-wise sampler."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax

from .. import _upstream
from .._collect.moments import Moments
from .._collect.rules import CollectFields, parse_rules
from .._results.export import to_datatree
from .._results.posterior import Posterior
from .._runtime import constants
from .._runtime.arguments import require_model_arguments
from .._runtime.budget import resolve_budget, usable_cores
from .._runtime.devices import computing_on, move_to, resolve_device
from .._runtime.executors import Workers, check_executor
from .._runtime.forecast import Forecast
from .._runtime.options import current_options, options
from .._runtime.progress import bars_allowed
from .._runtime.sizes import Bytes, parse_bytes, whole_number
from .._runtime.timing import Stopwatch, Timing
from .._store.location import Address, Location, StorePath
from .._store.manifest import Manifest
from .._store.target import IfExists, Target
from .callbacks import Callback, until_converged
from .chains import Chains
from .forecast import forecast
from .job import Job
from .program import Program
from .request import Request, Settings
from .schedule import Schedule
from .segments import Segments
from .tasks import ChainWork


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

    It takes every stock argument, and these:

    :param collect_fields: what to keep: a list that selects sites, such as `["z.mu"]`, or a dict
        of rules, such as `{"z.a": "float16", "z.b": "moments", "z.c": False}`.
    :param store: the path of a Zarr store to write. With `None`, draws stay in memory if they
        fit the budget, and go to a temporary store otherwise.
    :param if_exists: `"error"`, `"resume"` or `"overwrite"`.
    :param memory_budget: the most host memory for blocks, tiles and in-memory draws, in bytes or
        as text such as `"2GB"`. By default, half of what is available.
    :param block_size: the most draws in a block. By default, as many as make 16 to 32 MiB.
    :param callback: called with a `Progress` after each block. A true result stops the run.
    :param executor: a `dask.distributed.Client` or a `concurrent.futures.Executor`, whose workers
        run the chains and write them to the store.
    """

    timing: Timing | None = None
    """Where the time of the latest `run` or `warmup` went. Print it for a table."""
    _executor: Any = None

    def __init__(
        self,
        sampler: Any,
        *,
        num_warmup: int,
        num_samples: int,
        num_chains: int = 1,
        thinning: int = 1,
        postprocess_fn: Callable[[Any], Any] | None = None,
        chain_method: str | Callable[..., Any] = "parallel",
        progress_bar: bool = True,
        progress_rate: int | None = None,
        jit_model_args: bool = False,
        collect_fields: CollectFields = None,
        store: StorePath | None = None,
        if_exists: IfExists = "error",
        memory_budget: Bytes | None = None,
        block_size: int | None = None,
        callback: Callback | None = None,
        executor: Any = None,
    ) -> None:
        whole_number(num_chains, "num_chains")
        self._wants_parallel = chain_method == "parallel"
        if check_executor(executor) is not None:
            _require_separate_chains(sampler, num_chains, chain_method)
        if self._wants_parallel and (executor is not None or _threads_stand_in(num_chains)):
            chain_method = "sequential"  # as stock would, without its warning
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
        self._executor = executor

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
        self._block_size = None if block_size is None else whole_number(block_size, "block_size")
        self._callback = callback
        self._options = current_options()
        self._segments = Segments()
        self._program: Program | None = None
        self._posterior: Posterior | None = None
        self._is_complete = True

    @property
    def path(self) -> Address | None:
        """The store of the latest draws, temporary or not. `None` if they are in memory."""
        return None if self._posterior is None else self._posterior.path

    def warmup(
        self,
        rng_key: Any,
        *args: Any,
        extra_fields: Sequence[str] = (),
        collect_warmup: bool = False,
        init_params: Any = None,
        **kwargs: Any,
    ) -> None:
        """Adapt the kernel, and set `post_warmup_state`. See `numpyro.infer.MCMC.warmup`."""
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
        rng_key: Any,
        *args: Any,
        extra_fields: Sequence[str] = (),
        init_params: Any = None,
        **kwargs: Any,
    ) -> None:
        """Sample, a block at a time. See `numpyro.infer.MCMC.run`."""
        if _upstream.is_tracing():
            self._refuse_tracing()
            self._publish(None, None)
            self._is_complete = True
            super().run(
                rng_key, *args, extra_fields=extra_fields, init_params=init_params, **kwargs
            )
            return
        kind, watch = _upstream.take_request(self), Stopwatch()
        with self._placed() as device, contextlib.ExitStack() as stack:
            call = move_to((rng_key, init_params, self.post_warmup_state, args, kwargs), device)
            target = Target()
            if kind != "compile":
                target = self._segments.target(self._target, is_warmup=kind != "run")
            stored = target.inspect()
            request, settings = self._request(kind, target, stored, device, extra_fields, *call)
            workers = None
            if settings.on_workers:  # pickled before `init` has left its closures in the kernel
                budget = self._memory_budget or current_options().memory_budget
                work = ChainWork(request, target.table, budget)
                parts = {"the model's arguments": (args, kwargs), "the model": self.sampler}
                workers = stack.enter_context(Workers(self._executor, work, parts))
            plan = request.trace(settings, self._program)
            # Only the latest program is kept, as each holds the data that it closes over.
            self._program = plan.program
            job = Job(plan, watch, workers, is_new=stored is None)
            _upstream.publish_call(self, args, kwargs)
            earlier = self._segments
            if kind != "compile":
                self._segments = earlier.after(target)
            self._publish(None, self.last_state)  # frees the earlier draws before more are made
            try:
                job.run(self._publish)
            except BaseException:
                if target.if_exists == "resume":  # the same call again takes it up
                    self._segments = earlier
                raise
            finally:
                self.timing = watch.read()
            self._is_complete = job.is_complete

    def forecast(
        self, *args: Any, extra_fields: Sequence[str] = (), init_params: Any = None, **kwargs: Any
    ) -> Forecast:
        """What `run` will need with these arguments, which are those of `run` without the key.

        It initialises one chain and compiles, but takes no step and leaves this object as it was.
        """
        require_model_arguments(getattr(self.sampler, "model", None), args, kwargs)
        with self._placed() as device:
            key = jax.random.key(0)
            call = move_to((key, init_params, self.post_warmup_state, args, kwargs), device)
            target = self._segments.target(self._target, is_warmup=False)
            request, settings = self._request("run", target, None, device, extra_fields, *call)
            return forecast(request, settings)

    def get_samples(self, group_by_chain: bool = False) -> Any:
        """The draws, none of them on an accelerator.

        Draws in memory, and stored sites of up to 32 MiB, are JAX arrays on the CPU. Larger
        stored sites are `DrawArray`s.
        """
        if self._posterior is None:
            return super().get_samples(group_by_chain)
        return self._posterior.get_samples(group_by_chain)

    def get_extra_fields(self, group_by_chain: bool = False) -> dict[str, Any]:
        """The collected fields of the kernel's state, by name."""
        if self._posterior is None:
            return super().get_extra_fields(group_by_chain)
        return self._posterior.get_extra_fields(group_by_chain)

    def get_moments(self, group_by_chain: bool = False) -> dict[str, Moments]:
        """The mean and variance of each site that is kept as `"moments"`."""
        return self._results("get_moments").get_moments(group_by_chain)

    def to_numpy(self, group_by_chain: bool = False) -> Any:
        """The draws as NumPy arrays, or a `MemoryError` with their size if they cannot fit."""
        return self._results("to_numpy").to_numpy(group_by_chain)

    def to_datatree(
        self,
        *,
        coords: Mapping[str, Any] | None = None,
        dims: Mapping[str, Sequence[str]] | None = None,
        log_likelihood: bool | Mapping[str, Any] = False,
        **groups: Mapping[str, Any],
    ) -> Any:
        """The run as a lazy `xarray.DataTree` in ArviZ's schema.

        :param coords: labels, by dimension.
        :param dims: the names of a site's axes. By default, those of its plates.
        :param log_likelihood: `True` for a group that is computed as it is read, or its draws.
        :param groups: more dicts of draws, such as `posterior_predictive=`. Predictions in the
            run's own store are included without asking.
        """
        return to_datatree(self._results("to_datatree"), coords, dims, log_likelihood, groups)

    def print_summary(
        self,
        prob: float = 0.9,
        exclude_deterministic: bool = True,
        *,
        rank_normalized: bool = False,
        max_rows: int | None = 1000,
    ) -> None:
        """Print stock's table, computed within the budget.

        :param rank_normalized: add the rank-normalised R-hat, and the bulk and tail ESS.
        :param max_rows: a site with more elements shows its first rows and its worst R-hat and
            ESS. `None` prints every row.
        """
        if self._posterior is None and _upstream.holds_stock_draws(self):
            super().print_summary(prob, exclude_deterministic)
            return
        self._results("print_summary").print_summary(
            prob, exclude_deterministic, rank_normalized, max_rows
        )

    def transfer_states_to_host(self) -> None:
        """The draws are on the host already. From now on they come as NumPy arrays, as in stock."""
        if self._posterior is not None:
            self._publish(self._posterior.in_numpy(), self.last_state)
        elif _upstream.holds_stock_draws(self):
            super().transfer_states_to_host()

    def __getstate__(self) -> dict[str, Any]:
        # A callback and an executor belong to the process that runs the chains.
        left_out = ("_program", "_callback", "_executor", "_states_flat")
        return {**super().__getstate__(), **dict.fromkeys(left_out)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_rules" not in state:  # stock pickled it, and `install` has led its name here
            self._wants_parallel = self._draws_bars = False
            self._configure()
        for name, value in state.items():
            setattr(self, name, value)

    @contextlib.contextmanager
    def _placed(self) -> Iterator[Any]:
        chosen = current_options().over(self._options)
        device = resolve_device(chosen.device)
        with options(**vars(chosen)), computing_on(device):
            yield device

    def _request(
        self,
        kind: str,
        target: Target,
        stored: Manifest | None,
        device: Any,
        extra_fields: Sequence[str],
        *call: Any,
    ) -> tuple[Request, Settings]:
        """`call` is the key, `init_params`, the warm state, and the model's args and kwargs."""
        on_workers = self._executor is not None and kind != "compile"
        method = self.chain_method
        if self._wants_parallel and method == "sequential" and not on_workers:
            method = "parallel"
        request = Request(
            self.sampler,
            self.postprocess_fn,
            Chains.of(
                self.sampler, self.num_chains, method, stored.layout.lane_width if stored else None
            ),
            self._schedule(kind, is_warm=call[2] is not None),
            self.num_warmup,
            _upstream.jits_model_args(self),
            # Lifting can change the rounding, so a run goes on as it began.
            constants.LIFTED_BYTES if stored is None else stored.info.get("lifted_bytes"),
            self._rules,
            extra_fields,
            *call,
        )
        settings = Settings(
            target,
            resolve_budget(self._memory_budget),
            self._block_size,
            method,
            device,
            self._callback,
            self.progress_bar or self._draws_bars,
            self.progress_rate,
            0 if kind == "run" else self.num_samples // self.thinning,
            on_workers,
        )
        return request, settings

    def _schedule(self, request: str, is_warm: bool) -> Schedule:
        warmup = 0 if is_warm or request == "compile" else self.num_warmup
        if request == "collect_warmup":
            return Schedule.of(warmup, 0, warmup, self.thinning)
        collected = whole_number(self.num_samples, "num_samples") if request == "run" else 0
        return Schedule.of(warmup, warmup, collected, self.thinning)

    def _publish(self, posterior: Posterior | None, last_state: Any) -> None:
        self._posterior = posterior
        _upstream.publish_draws(self, None if posterior is None else posterior.states)
        _upstream.publish_last_state(self, last_state)

    def _results(self, method: str) -> Posterior:
        if self._posterior is None:
            raise RuntimeError(f"`run` must be called, outside jit and vmap, before `{method}`.")
        return self._posterior

    def _refuse_tracing(self) -> None:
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


def _require_separate_chains(kernel: Any, num_chains: int, method: Any) -> None:
    if kernel.is_ensemble_kernel:
        raise ValueError(
            f"{type(kernel).__name__} moves each chain by looking at the others, so its chains "
            "cannot be separate tasks. Leave out executor=, or use a kernel such as NUTS."
        )
    if num_chains > 1 and method not in ("parallel", "sequential"):
        raise ValueError(
            f"chain_method={method!r} advances all chains in one program, and an executor runs "
            "each as a task of its own. Leave out one of the two."
        )


def _threads_stand_in(num_chains: int) -> bool:
    """Whether chains that lack a device each will run at the same time all the same."""
    too_few = jax.local_device_count() < num_chains
    return too_few and jax.default_backend() == "cpu" and usable_cores() > 1
