"""An installed library's code is no part of a model's digests, wherever it is installed."""

import sys
from types import ModuleType

import numpy as np
import pytest

from numpyro_lowmem._tracing.hashing import closure_digests
from numpyro_lowmem._tracing.references import UserCode


@pytest.mark.parametrize("folder", ["site-packages", "dist-packages", "project"])
def test_only_the_users_functions_and_their_globals_are_hashed(folder, monkeypatch):
    module = ModuleType("some_library")
    module.__file__, module.TABLE = f"/opt/{folder}/some_library.py", np.arange(3)
    exec(compile("def helper(): return TABLE", module.__file__, "exec"), vars(module))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    is_users = folder == "project"
    assert list(closure_digests(module.helper)) == ["TABLE"] * is_users
    assert list(UserCode.of(module.helper).functions.values()) == ["helper"] * is_users
