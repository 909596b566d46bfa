"""Mending the automatic guides that NumPyro's own classes have made, wherever they are called."""

import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import TypeVar

from numpyro.infer.autoguide import AutoGuide, AutoGuideList
from numpyro.primitives import Messenger

from .._runtime.messages import listing
from .._runtime.types import Arguments, Model
from .following import adopt, is_mended, mend_draws, supports_of
from .replay import Site
from .supports import Supports, parents_of

Result = TypeVar("Result")


def _calling_guides(outermost: FrameType) -> Iterator[AutoGuide]:
    """Yield the automatic guides whose methods are running below a frame, the innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not outermost:
        is_method = frame.f_code.co_varnames[:1] == ("self",)
        if is_method and isinstance(owner := frame.f_locals.get("self"), AutoGuide):
            yield owner
        frame = frame.f_back


class _GuidesSeen(Messenger):
    """Finds the automatic guides that draw inside a block. A list stands for its parts."""

    def __enter__(self) -> list[AutoGuide]:
        self._outermost = sys._getframe(1)
        self._guides: list[AutoGuide] = []
        super().__enter__()
        return self._guides

    def process_message(self, msg: Site) -> None:
        if msg["type"] != "sample":
            return
        for guide in reversed(list(_calling_guides(self._outermost))):
            if not any(guide is known for known in self._guides):
                self._guides.append(guide)
            if isinstance(guide, AutoGuideList):
                break

    def __exit__(self, *exc_info: object) -> None:
        del self._outermost
        super().__exit__(*exc_info)


def with_guides_mended(
    start: Callable[[], Result], model: Model, call: Arguments
) -> tuple[Result, list[Supports]]:
    """Call `start`, which runs a guide, and again if an automatic guide then needed mending.

    Also returns the supports that later calls of `model` must keep.
    """
    try:
        with _GuidesSeen() as guides:
            result = start()
        found = [supports_of(guide) for guide in guides]
    except ValueError:  # a draw outside its support may have made a distribution invalid
        found = [supports_of(guide) for guide in guides]
        if not any(supports.parents != followed for supports, followed in found):
            raise
    if wrong := [g for g, (own, done) in zip(guides, found, strict=True) if own.parents != done]:
        for guide in wrong:
            adopt(guide)
        result = start()
        found = [supports_of(guide) for guide in guides]
    for supports, followed in found:
        supports.require_followed(model, call, followed)
    for guide in guides:
        mend_draws(guide)
    kept = [supports for supports, _ in found if supports.bounds and supports.is_concrete]
    for supports in kept:
        supports.require_same(model, call)
    return result, kept


def require_mended(guide: object) -> None:
    """Refuse an automatic guide that has drawn with a dependent support fixed at its first value.

    Mending it here would hide that its params may come from a fit that was wrong too.
    """
    if isinstance(guide, AutoGuide) and not is_mended(guide) and (fixed := parents_of(guide)):
        raise ValueError(
            f"The support of {listing(fixed)} depends on other sites, and this automatic guide "
            "fixes it at its first value, so its draws would be wrong. Fit the guide with "
            "LowMemSVI. If the params come from such a fit, call LowMemSVI.init with a new one."
        )
