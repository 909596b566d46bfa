"""`BatchedPredictive`: stock's interface on top of the batched map."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import jax
from numpyro.infer import Predictive

from .. import _upstream
from .._collect.collector import SampleCollector
from .._collect.moments import Moments, read_moments
from .._collect.rules import CollectFields, parse_rules
from .._collect.selection import leaves_of, select
from .._runtime.budget import resolve_budget
from .._runtime.devices import computing_on, move_to, resolve_device
from .._runtime.messages import suggest
from .._runtime.model_probe import plate_dims
from .._runtime.options import current_options, options
from .._runtime.sizes import Bytes, parse_bytes, whole_number
from .._store.location import Location, StorePath
from .._store.origin import Origin, remember
from .._store.target import IfExists, Target
from .destination import check_fingerprint, check_group, choose_target, take_fingerprint
from .draw import OneDraw
from .gather import Gathered, gather
from .mapper import Mapper
from .rows import Rows
from .samples import Guard, Samples, as_dict
from .tracing import Traced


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
    """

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
        self._progress_bar = progress_bar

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
        self._path: Path | None = None

    @property
    def path(self) -> Path | None:
        """The store of the latest predictions, temporary or not. `None` if they are in memory."""
        return self._path

    def __call__(self, rng_key: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Predict. The result is as from `LowMemMCMC.get_samples`, with stock's shapes."""
        batch_shape = _upstream.batch_shape(self)
        samples = Samples.of(self.posterior_samples, len(batch_shape), batch_shape)
        guard = Guard(self.model, samples, self._redraw)
        if _upstream.is_tracing() or _upstream.runs_eagerly():
            return self._as_stock(guard, rng_key, args, kwargs)
        chosen = current_options().over(self._options)
        device = self._device or resolve_device(chosen.device)
        with options(**vars(chosen)), computing_on(device):
            return self._predict(guard, samples, device, *move_to((rng_key, args, kwargs), device))

    def get_moments(self, group_by_chain: bool = False) -> dict[str, Moments]:
        """The mean and variance of each site that the latest call kept as `"moments"`."""
        if self._gathered is None:
            raise RuntimeError('Call the predictive first, with a site kept as "moments".')
        return read_moments(self._gathered.draws.table, group_by_chain)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_executables": {}, "_gathered": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_rules" not in state:  # stock pickled it, and `install` has led its name here
            self._configure()
            self._progress_bar = True
        vars(self).update(state)

    def _as_stock(self, guard: Guard, rng_key: Any, args: Any, kwargs: Any) -> dict[str, Any]:
        if self._rules or self._target.root is not None:
            raise ValueError(
                "Under jit or vmap, or with compilation off, this is stock NumPyro's Predictive, "
                "which cannot honour store or collect_fields. Call it outside, or leave them out."
            )
        stock = copy.copy(self)
        stock.model = guard
        return Predictive.__call__(stock, rng_key, *args, **kwargs)

    def _predict(
        self, guard: Guard, samples: Samples, device: Any, rng_key: Any, args: Any, kwargs: Any
    ) -> dict[str, Any]:
        is_posterior = bool(samples.arrays) or self.guide is not None
        group = self._group or ("posterior_predictive" if is_posterior else "prior_predictive")
        target = choose_target(self._target, group, self._calls, samples)
        target.inspect()
        many_params = self.guide is not None and self.batch_ndims != 0 and self.params != {}
        if many_params and self.batch_ndims != 1:
            raise NotImplementedError("With a guide and params, batch_ndims must be 0 or 1.")
        draw = OneDraw(
            guard,
            self.guide,
            move_to(self.params, device),
            many_params,
            self.return_sites,
            self.infer_discrete,
            _upstream.excludes_deterministic(self),
            args,
            kwargs,
        )
        rows = samples.rows()
        rows |= {("key", k): Rows(v, 1) for k, v in draw.keys(rng_key, samples.count).items()}
        shapes = {name: source.row for name, source in rows.items()}

        def from_model(row: dict[Any, Any]) -> dict[str, Any]:
            latents = guided.result("guide", row) if guided else samples.of_row(row)
            return draw.from_model(row["key", "model"], latents)

        def single() -> dict[str, Any]:
            row = {name: jax.device_put(r.read(0, 1, 1, 0)[0]) for name, r in rows.items()}
            latents = draw.from_guide(row["key", "guide"]) if self.guide else samples.of_row(row)
            return jax.tree.map(jax.numpy.asarray, draw.from_model(row["key", "model"], latents))

        guided = None
        if samples.count == 1:
            # Stock runs a lone draw eagerly, so it may use Python that cannot be traced.
            lone = single()
            traced = Traced.of(lambda row: lone, {})
        else:
            if self.guide is not None:
                guided = Traced.of(lambda row: draw.from_guide(row["key", "guide"]), shapes)
                shapes |= guided.rows("guide")
            traced = Traced.of(from_model, shapes)
        self._check_names(guard)
        selection = select(traced.shapes, leaves_of(traced.shapes, target.table), self._rules)
        stages = [traced.stage("model", {("model", index) for index in selection.kept})]
        if guided is not None:
            stages.insert(0, guided.stage("guide", stages[0].inputs))
        budget = resolve_budget(self._memory_budget)
        mapper = Mapper(
            stages,
            rows,
            vectorize=self.parallel,
            budget=budget,
            device=device,
            executables=self._executables,
        )

        dims = {} if many_params else plate_dims(guard.sites)
        call = {"key": rng_key, "args": args, "kwargs": kwargs, "params": self.params}
        fingerprint = functools.cache(lambda: take_fingerprint(mapper, samples, call, device))
        described = dataclasses.replace(
            target,
            describe=lambda: {
                "kind": "prediction",
                "facts": {"dims": dims},
                "fingerprint": fingerprint(),
            },
            check=lambda stored: check_fingerprint(target, stored, fingerprint()),
        )
        chains = samples.num_chains
        collector = SampleCollector(
            samples.count // chains,
            num_chains=chains,
            store=described,
            memory_budget=budget,
            block_size=self._batch_size,
        )
        self._gathered = None
        label = "predicting" if self._progress_bar else None
        gathered = gather(mapper, selection, samples, collector, label, self._batch_size)
        self._calls, self._path = self._calls + 1, collector.path
        if any(field.stored is None for field in selection.schema.fields):
            self._gathered = gathered  # otherwise the results live only as long as the user's dict
        origin = Origin(chains, samples.count // chains, dims)
        return remember(gathered.tree(), origin)

    def _check_names(self, guard: Guard) -> None:
        for argument, names in (
            ("return_sites", self.return_sites or ()),
            ("redraw", self._redraw),
        ):
            for name in names:
                if name not in guard.sites:
                    raise ValueError(
                        f"The model has no site {name!r}, which {argument} asks for. "
                        f"{suggest(str(name), guard.sites)}"
                    )
