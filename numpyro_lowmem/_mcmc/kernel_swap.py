"""The `kernel` option: running a script's `NUTS` as `LowRankNUTS`, or saying why it stays.

The choice is made at each call, since `extra_fields` and `post_warmup_state` are known only then.
"""

import dataclasses
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

from numpyro.infer import NUTS
from numpyro.infer.hmc import HMCState
from numpyro.infer.hmc_util import HMCAdaptState, euclidean_kinetic_energy

from .. import _upstream
from .._collect.collect_fields import Rule
from .._kernels.chain_state import LowRankState
from .._kernels.nuts import LowRankNUTS
from .._pickles import stable
from .._runtime.messages import log_message
from .._runtime.options import KernelChoice
from .._runtime.types import Arguments, Json, KernelState
from .._store.target import Target, mismatch_error
from .kernels import Kernel, all_kernels

# With a shorter warmup, stock never replaces the mass matrix that it starts from.
_MIN_WARMUP_FOR_MASS = 20
# For dense_mass=True. On 100 correlated latents, the default rank has half of a dense matrix's ESS.
_DENSE_RANK = 64


@stable
@dataclasses.dataclass(frozen=True)
class KernelSwap:
    """The kernel that the user gave, and the one that a call runs."""

    given: Kernel
    chosen: Kernel
    arguments: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The arguments of `given` from which `chosen` was made, if they are two."""
    objection: str | None = None
    """Why the option was not followed."""

    def share_functions(self, call: Arguments) -> None:
        """Give the user's `NUTS` the model's functions, as its own `init` would have.

        A script may go on to call its `postprocess_fn`, which would otherwise constrain nothing.
        """
        ours = self.chosen
        if ours is not self.given and isinstance(ours, LowRankNUTS) and ours.model is not None:
            _upstream.set_model_functions(self.given, ours.get_potential_fn(*call))


def choose_kernel(
    sampler: Kernel,
    earlier: KernelSwap | None,
    *,
    option: KernelChoice | None,
    num_warmup: int,
    state: KernelState | None,
    extra_fields: Sequence[str],
    rules: Sequence[Rule],
) -> KernelSwap:
    """Choose the kernel of one call. `earlier` is the choice for the object's previous call."""
    if earlier is None or sampler is not earlier.chosen:  # a script may assign to `sampler`
        earlier = KernelSwap(sampler, sampler)
    given = earlier.given
    # Chains that an earlier call ran as ours go on so, also once its `options` block has ended.
    goes_on = option is None and isinstance(given, NUTS) and isinstance(state, LowRankState)
    is_ours = any(isinstance(kernel, LowRankNUTS) for kernel in all_kernels(given))
    if is_ours or not (option == "low-rank" or goes_on):
        return KernelSwap(given, given)
    names = [*extra_fields] if isinstance(extra_fields, tuple | list) else []
    names += [rule.name for rule in rules]
    if (objection := next(_objections(given, num_warmup, state, names), None)) is None:
        arguments = _upstream.nuts_arguments(given)
        if earlier.arguments and all(x is earlier.arguments[n] for n, x in arguments.items()):
            return earlier  # with its compiled programs
        try:
            return KernelSwap(given, _as_low_rank(arguments), arguments)
        except (TypeError, ValueError) as error:  # as for a target that is a tracer
            objection = f"LowRankNUTS refuses an argument: {str(error).splitlines()[0].rstrip('.')}"
    if objection != earlier.objection:
        log_message(f'kernel="low-rank" leaves {type(given).__name__} as it is, since {objection}.')
    return KernelSwap(given, given, objection=objection)


def needs_own_warmup(kernel: Kernel, state: KernelState | None) -> bool:
    """Return whether `NUTS` has a state of ours, of which it can use only the position."""
    if not (isinstance(kernel, NUTS) and isinstance(state, LowRankState)):
        return False
    if _upstream.is_tracing():
        raise ValueError(
            "post_warmup_state is of LowRankNUTS, and this run is by NUTS, which under jit or vmap "
            'cannot warm up again. Make the state under options(kernel="stock"), or set it to None.'
        )
    log_message("post_warmup_state is of LowRankNUTS, so NUTS warms up again.")
    return True


def require_stored_kernel(swap: KernelSwap, target: Target, stored_info: Json) -> None:
    """Refuse to resume a table that was begun with the other value of the option."""
    was = stored_info.get("fingerprint", {}).get("settings", {}).get("kernel")
    given, ours = type(swap.given).__name__, LowRankNUTS.__name__
    if swap.chosen is not swap.given and was == given:
        remedy = 'leave out kernel="low-rank", or --kernel low-rank'
    elif isinstance(swap.chosen, NUTS) and was == ours and swap.objection is None:
        remedy = 'set the option kernel="low-rank", or pass --kernel low-rank'
    else:
        return
    now = type(swap.chosen).__name__
    raise mismatch_error(target, [f"kernel was {was} and is {now}; to go on as it began, {remedy}"])


def _as_low_rank(arguments: dict[str, Any]) -> LowRankNUTS:
    """Make our kernel. The arguments that it is not given only steer stock's own adaptation."""
    depth = arguments["max_tree_depth"]
    return LowRankNUTS(
        arguments["model"],
        arguments["potential_fn"],
        rank=_DENSE_RANK if arguments["dense_mass"] is True else None,
        target_accept_prob=float(arguments["target_accept_prob"]),
        max_tree_depth=int(depth[1] if isinstance(depth, tuple) else depth),
        init_strategy=arguments["init_strategy"],
    )


def _objections(
    kernel: Kernel, num_warmup: int, state: KernelState | None, fields: Sequence[str]
) -> Iterator[str]:
    """Yield each reason why `LowRankNUTS` would not do what the script asks for."""
    if not isinstance(kernel, NUTS):
        has_nuts = any(isinstance(inner, NUTS) for inner in all_kernels(kernel))
        yield "LowRankNUTS cannot be an inner kernel" if has_nuts else "it replaces only NUTS"
        return
    yield from (f"it has its own {name}" for name in _overridden_methods(kernel))
    arguments = _upstream.nuts_arguments(kernel)
    if arguments["kinetic_fn"] is not euclidean_kinetic_energy:
        yield "LowRankNUTS takes no kinetic_fn"
    if arguments["forward_mode_differentiation"]:
        yield "LowRankNUTS has no forward_mode_differentiation"
    for name in filter(_is_only_in_stock_state, fields):
        yield f"the field {name!r} is collected, and LowRankNUTS has none like it"
    if state is not None:  # it has the step size and the metric, whatever the arguments say
        if not isinstance(state, LowRankState):
            yield "post_warmup_state is not of LowRankNUTS"
    elif not arguments["adapt_step_size"]:
        yield "adapt_step_size=False fixes the step size, which LowRankNUTS always adapts"
    elif not arguments["adapt_mass_matrix"]:
        yield "adapt_mass_matrix=False fixes the mass matrix, which LowRankNUTS always adapts"
    elif not num_warmup:
        yield "num_warmup=0 fixes the step size and the mass matrix"
    elif num_warmup < _MIN_WARMUP_FOR_MASS and arguments["inverse_mass_matrix"] is not None:
        yield f"a warmup of under {_MIN_WARMUP_FOR_MASS} steps keeps the given inverse_mass_matrix"


def _overridden_methods(kernel: Kernel) -> Iterator[str]:
    """Yield the methods and properties of `NUTS` that a subclass or the object has replaced."""
    for name in dir(NUTS):
        stock = inspect.getattr_static(NUTS, name)
        is_method = inspect.isfunction(stock) or isinstance(stock, property)
        is_replaced = inspect.getattr_static(kernel, name, stock) is not stock
        if is_method and is_replaced and not name.startswith("__"):
            yield name


def _is_only_in_stock_state(path: str) -> bool:
    head, _, rest = str(path).partition(".")
    if head != "adapt_state":
        return head in HMCState._fields and head not in LowRankState._fields
    part = rest.partition(".")[0]
    return part != "step_size" and part in ("", "*", *HMCAdaptState._fields)
