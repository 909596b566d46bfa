"""Tracing with automatic guides, and leaving them as they were."""

import copy
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from numpyro.infer.autoguide import AutoGuide
from numpyro.primitives import Messenger


def calling_guides(outermost: FrameType) -> Iterator[AutoGuide]:
    """The automatic guides whose methods are running below a frame, the innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not outermost:
        is_method = frame.f_code.co_varnames[:1] == ("self",)
        if is_method and isinstance(owner := frame.f_locals.get("self"), AutoGuide):
            yield owner
        frame = frame.f_back


class GuidesLeftAsFound(Messenger):
    """Undoes, at the end of a block, what the automatic guides that ran in it did to themselves.

    Such a guide sets itself up on its first call, from that call's key, and here with tracers. It
    may be anywhere, as inside a closure, but it asks for its key before it changes anything. So it
    is found among the callers of that request.
    """

    def __enter__(self) -> None:
        self._outermost = sys._getframe(1)
        self._found: dict[int, tuple[AutoGuide, dict[str, Any], dict[str, Any]]] = {}
        super().__enter__()

    def __exit__(self, *exc_info: Any) -> None:
        for guide, attributes, contents in self._found.values():
            vars(guide).clear()
            vars(guide).update(attributes)
            for name, items in contents.items():
                attributes[name].clear()
                attributes[name].update(items)
        del self._outermost
        super().__exit__(*exc_info)

    def process_message(self, msg: dict[str, Any]) -> None:
        for guide in calling_guides(self._outermost):
            self._remember(guide)

    def _remember(self, guide: AutoGuide) -> None:
        if id(guide) not in self._found:
            attributes = dict(vars(guide))
            contents = {name: copy.copy(x) for name, x in attributes.items() if type(x) is dict}
            self._found[id(guide)] = guide, attributes, contents
