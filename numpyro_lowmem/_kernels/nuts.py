"""`LowRankNUTS`: NUTS with a low-rank mass matrix, behind NumPyro's `MCMCKernel` interface."""

import functools
import numbers
from collections.abc import Callable

import jax
import numpy as np
from numpyro.infer import init_to_uniform
from numpyro.infer.util import ParamInfo
from numpyro.util import identity

from .. import _upstream
from .._centring.structure import find_structure
from .._chunked.chunking import Chunking
from .._pickles import stable
from .._runtime.messages import log_message
from .._runtime.options import check_count
from .._runtime.types import Arguments, Model, PRNGKey, PyTree
from .._tracing.compile import ProgramCache
from .._tracing.precision import full_matmul_precision
from .chain_state import LowRankState, PotentialFn, next_state
from .inert import describe_inert
from .initializer import ChainInitializer, InitStrategy, PotentialFnGen
from .warm_draws import take_draws
from .warmup_stage import WarmupStage

# The steps of a deeper tree could not be counted in 32 bits.
_DEPTH_LIMIT = 29


@stable
class LowRankNUTS(_upstream.StockKernel):
    """NUTS with a diagonal plus low-rank mass matrix, fitted to draws and their gradients.

    It has most of the benefit of a dense mass matrix in memory that is linear in the latents, and
    400 steps of warmup are usually enough. It is exact like any NUTS, but its draws are its own.

    >>> import jax, numpyro
    >>> def model():
    ...     numpyro.sample("x", numpyro.distributions.GaussianRandomWalk(num_steps=5))
    >>> kernel = LowRankNUTS(model)
    >>> mcmc = numpyro.infer.MCMC(kernel, num_warmup=400, num_samples=100, progress_bar=False)
    >>> mcmc.run(jax.random.key(0))
    >>> mcmc.get_samples()["x"].shape
    (100, 5)

    :param model: a NumPyro model.
    :param potential_fn: or the negative log density of unconstrained latents. `run` then needs
        `init_params`.
    :param rank: how many correlated directions the metric corrects. 0 is diagonal, and a rank above
        the number of latents is that number. By default it follows from that number alone.
    :param target_accept_prob: the mean acceptance that warmup tunes the step size to. Warmup aims
        higher where it meets near divergences.
    :param max_tree_depth: a draw takes at most `2**max_tree_depth - 1` gradients.
    :param init_strategy: where a model's chains start, as for NumPyro's `NUTS`.
    :param reparam: whether warmup learns the centring of each latent whose location or scale
        depends on other latents. Draws are of the model's own sites either way.
    :param warm_start: draws to start from, so that a short warmup will do: a `Run`, an `MCMC` that
        has run, or a dict of at least 10 draws of each site. They need not be of this posterior.
    :raises ValueError: unless there is just one of `model` and `potential_fn`, if a number is
        out of its range, or if `warm_start` has too few draws.
    :raises TypeError: if the model or `init_strategy` is not a function, or `warm_start` is not
        draws.
    """

    sample_field = "z"
    """The field of the state that holds the position."""
    default_fields = ("z", "diverging")
    """The fields that every run collects."""

    # The defaults for kernels that were pickled without these.
    _reparam = _finds_inert = True
    _warm_draws: PyTree = None
    _last_note = ""

    def __init__(
        self,
        model: Model | None = None,
        potential_fn: PotentialFn | None = None,
        *,
        rank: int | None = None,
        target_accept_prob: float = 0.8,
        max_tree_depth: int = 10,
        init_strategy: InitStrategy = init_to_uniform,
        reparam: bool = True,
        warm_start: object = None,
    ) -> None:
        if (model is None) == (potential_fn is None):
            raise ValueError("LowRankNUTS needs either a model or a potential_fn, and not both.")
        if not callable(given := potential_fn if model is None else model):
            raise TypeError(f"The model or the potential_fn must be a function, not {given!r}.")
        if not callable(init_strategy):
            raise TypeError(
                "init_strategy must be a function such as numpyro.infer.init_to_median, not "
                f"{init_strategy!r}."
            )
        if not (isinstance(target_accept_prob, numbers.Real) and 0 < target_accept_prob < 1):
            raise ValueError(
                f"target_accept_prob must be a number between 0 and 1, not {target_accept_prob!r}."
            )
        if check_count(max_tree_depth, "max_tree_depth") > _DEPTH_LIMIT:
            raise ValueError(f"max_tree_depth can be at most {_DEPTH_LIMIT}, not {max_tree_depth}.")
        if not isinstance(reparam, bool | np.bool_):
            raise TypeError(f"reparam must be True or False, not {reparam!r}.")
        self._reparam = bool(reparam)
        if warm_start is not None:
            self._warm_draws = take_draws(warm_start, is_model=model is not None)
        self._model: Model | None = model
        self._potential_fn: PotentialFn | None = potential_fn
        self._init_strategy: InitStrategy = init_strategy
        self._rank: int | None = None if rank is None else check_count(rank, "rank", least=0)
        self._target_accept_prob: float = float(target_accept_prob)
        self._max_tree_depth: int = int(max_tree_depth)
        self._potential_of: PotentialFnGen | None = None
        self._programs: ProgramCache[jax.stages.Compiled] = ProgramCache()

    @property
    def model(self) -> Model | None:
        """The model, or `None` with a `potential_fn`."""
        return self._model

    @property
    def can_sample(self) -> bool:
        """Whether `sample` works without another `init`."""
        return self._model is None or self._potential_of is not None

    def init(
        self,
        rng_key: PRNGKey,
        num_warmup: int,
        init_params: PyTree = None,
        model_args: tuple[object, ...] = (),
        model_kwargs: dict[str, object] | None = None,
    ) -> LowRankState:
        """Return the first state of a chain, or of one for each key, from one compiled function.

        :param rng_key: a key, or a batch of keys.
        :param num_warmup: the steps in which the kernel is to adapt.
        :param init_params: unconstrained values to start from. By default, `init_strategy`'s.
        :param model_args: the model's arguments.
        :param model_kwargs: the model's keywords.
        :return: the state, which has the fields of NumPyro's `HMCState` that a run collects.
        """
        call = Arguments(model_args, model_kwargs or {})
        return self._make_init(num_warmup, call, self._chunking())(rng_key, init_params)

    def _make_init(
        self, num_warmup: int, call: Arguments, chunking: Chunking
    ) -> Callable[[PRNGKey, PyTree], LowRankState]:
        """Return `init` as a function of the key and `init_params`. It traces the model once."""
        initializer = ChainInitializer(
            model=self._model,
            potential_fn=self._potential_fn,
            call=call,
            strategy=self._init_strategy,
            rank=self._rank,
            reparam=self._reparam,
            finds_inert=self._finds_inert,
            warm_draws=self._warm_draws,
            num_warmup=check_count(num_warmup, "num_warmup", least=0),
            programs=self._programs,
            chunking=chunking,
        )

        @full_matmul_precision()
        def init(key: PRNGKey, params: PyTree) -> LowRankState:
            state = initializer(key, params.z if isinstance(params, ParamInfo) else params)
            self._potential_of = initializer.potential_fn_gen
            if not _upstream.is_tracing():
                self._tell_of_start(initializer.cold_sites, state)
            return state

        return init

    def _tell_of_start(self, cold_sites: str, state: LowRankState) -> None:
        """Say once, for all chains, what the warm start could not serve, and what is inert."""
        note = f"warm_start leaves these to start cold: {cold_sites}." if cold_sites else ""
        if state.is_warm is not None and not np.asarray(state.is_warm).all():
            note = (
                "warm_start's draws are far from this posterior or outside its support, so warmup "
                "is as from a cold start, and may need its usual length."
            )
        if state.inert is not None:
            note = f"{note} {describe_inert(state.z, state.inert)}".strip()
        if note and note != self._last_note:
            log_message(note)
        self._last_note = note

    def sample(
        self,
        state: LowRankState,
        model_args: tuple[object, ...] = (),
        model_kwargs: dict[str, object] | None = None,
    ) -> LowRankState:
        """Return the next state of a chain, or of a batch of chains.

        :param state: from `init` or from the step before.
        :param model_args: the model's arguments.
        :param model_kwargs: the model's keywords.
        :return: the next state.
        :raises RuntimeError: before `init`.
        """
        potential = self.get_potential_fn(model_args, model_kwargs)
        step = functools.partial(
            next_state,
            potential=potential,
            find_structure=lambda z: find_structure(potential, z, self._model is not None),
            max_depth=self._max_tree_depth,
            target=self._target_accept_prob,
        )

        def step_chains(state: LowRankState) -> LowRankState:
            if not state.i.ndim:
                return step(state, WarmupStage(state.i, state.num_warmup))
            return jax.vmap(step, (0, None))(state, WarmupStage(state.i[0], state.num_warmup[0]))

        with full_matmul_precision():  # under stock's `MCMC` too
            return self._chunking().cut(step_chains)(state)

    def _chunking(self) -> Chunking:
        """Chunk the rows wherever that is faster: this kernel need not match stock's bits."""
        return Chunking.for_kernel(self._model, self._potential_fn)

    def get_potential_fn(
        self, model_args: tuple[object, ...] = (), model_kwargs: dict[str, object] | None = None
    ) -> PotentialFn:
        """Return the negative log density of the unconstrained latents.

        :param model_args: the model's arguments.
        :param model_kwargs: the model's keywords.
        :return: a function of a dict of those latents.
        :raises RuntimeError: before `init`.
        """
        if self._potential_fn is not None:
            return self._potential_fn
        if self._potential_of is None:
            raise RuntimeError("The kernel has not seen the model's arguments. Call `init` first.")
        return self._potential_of(*model_args, **(model_kwargs or {}))

    def postprocess_fn(
        self, model_args: tuple[object, ...], model_kwargs: dict[str, object] | None
    ) -> Callable[[PyTree], PyTree]:
        """Return the function from a position to its sites.

        It replays the model, as one site's support may depend on another site.

        :param model_args: the model's arguments.
        :param model_kwargs: the model's keywords.
        :return: a function from unconstrained latents to constrained ones, with the deterministic
            sites.
        """
        if self._model is None:
            return identity
        return functools.partial(
            _upstream.constrain, self.get_potential_fn(model_args, model_kwargs)
        )

    def get_diagnostics_str(self, state: LowRankState) -> str:
        """Return the text that stock's progress bar shows for a step.

        :param state: the state after it.
        :return: one line.
        """
        size, accepted = state.adapt_state.step_size, state.mean_accept_prob
        return f"step size {size:.2g}, {state.num_steps} steps, acceptance {accepted:.2f}"

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_potential_of": None, "_programs": None}

    def __setstate__(self, state: dict[str, object]) -> None:
        self.__dict__.update(state, _programs=ProgramCache())
