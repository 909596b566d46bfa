"""`numpyro-lowmem run`: running an unedited script with the drop-ins installed."""

import os
import runpy
import sys
import traceback
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

from .._runtime.options import Options, process_options, set_process_options

_PACKAGE = __name__.partition(".")[0]


def run_script(target: str, arguments: Sequence[str], is_module: bool, settings: Options) -> int:
    """Run a script as `python` would. Its `SystemExit` and `KeyboardInterrupt` pass through."""

    def install() -> None:
        from .._registry.install import install

        install()
        set_process_options(settings.over(process_options()))

    if "numpyro" in sys.modules:
        install()
    else:
        sys.meta_path.insert(0, _AfterImport(install))
    sys.argv = [target, *arguments]
    home = os.getcwd() if is_module else os.path.dirname(os.path.realpath(target))
    if not sys.flags.safe_path:
        sys.path[0] = home
    try:
        if is_module:
            runpy.run_module(target, run_name="__main__", alter_sys=True)
        else:
            _run_file(target)
    except Exception as error:
        # Set these as the interpreter does. They tell a temporary store that the script failed.
        sys.last_type, sys.last_value = type(error), error
        frames = sys.last_traceback = error.__traceback__
        while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
            frames = frames.tb_next
        if sys.excepthook is sys.__excepthook__:
            traceback.print_exception(type(error), error, frames)
        else:
            sys.excepthook(type(error), error, frames)
        return 1
    return 0


def _run_file(path: str) -> None:
    if os.path.isdir(path) or path.endswith((".zip", ".pyz", ".pyc")):
        runpy.run_path(path, run_name="__main__")
        return
    # Unlike runpy's, this `__main__` outlives the last line, for threads and exit handlers.
    main = sys.modules["__main__"] = ModuleType("__main__")
    main.__file__ = os.path.abspath(path)
    with open(path, "rb") as source:
        code = compile(source.read(), main.__file__, "exec", dont_inherit=True)
    exec(code, vars(main))


class _AfterImport:
    """Import finder that calls a function once NumPyro has been imported.

    JAX reads variables such as JAX_ENABLE_X64 as it is imported, and scripts set them just before.
    Importing it ahead of the script would silently change their results.
    """

    def __init__(self, function: Callable[[], None]) -> None:
        self._function, self._depth = function, 0

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        # Our own modules count too: the function needs them, so none may be half imported.
        if name != "numpyro" and not name.startswith(f"{_PACKAGE}."):
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None and spec.loader is not None:
            vars(spec.loader)["exec_module"] = self._wrap(spec.loader.exec_module)
        return spec

    def _wrap(self, execute: Callable[[ModuleType], None]) -> Callable[[ModuleType], None]:
        def exec_module(module: ModuleType) -> None:
            self._depth += 1
            try:
                execute(module)
            finally:
                self._depth -= 1
            if not self._depth and "numpyro" in sys.modules and self in sys.meta_path:
                sys.meta_path.remove(self)
                self._function()

        return exec_module
