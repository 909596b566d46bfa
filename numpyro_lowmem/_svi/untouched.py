"""Tracing with automatic guides, and leaving them as they were."""

import copy
import sys
from types import FrameType
from typing import Any

from numpyro.infer.autoguide import AutoGuide
from numpyro.primitives import Messenger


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
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame is not self._outermost:
            if frame.f_code.co_varnames[:1] == ("self",):
                self._remember(frame.f_locals.get("self"))
            frame = frame.f_back

    def _remember(self, guide: object) -> None:
        if isinstance(guide, AutoGuide) and id(guide) not in self._found:
            attributes = dict(vars(guide))
            contents = {name: copy.copy(x) for name, x in attributes.items() if type(x) is dict}
            self._found[id(guide)] = guide, attributes, contents
