import json
import pickle
import pickletools
import shutil
from pathlib import Path

import pytest

from tools.pin_release import HOME

FIXTURES = Path(__file__).parents[1] / "fixtures"
RELEASES = sorted(path.parent.name for path in FIXTURES.glob("*/signatures.json"))


class Release:
    """A copy of what one release left behind, which a test may change."""

    def __init__(self, name, folder):
        self.folder = shutil.copytree(FIXTURES / name, folder / name)

    def json(self, name):
        return json.loads((self.folder / f"{name}.json").read_text())

    def load(self, name):
        """A pickle, with the path of its store leading to the copy."""
        raw, parts = (self.folder / f"{name}.pkl").read_bytes(), []
        operations = list(pickletools.genops(raw))
        ends = [start for _, _, start in operations[1:]] + [len(raw)]
        for (operation, value, start), end in zip(operations, ends, strict=True):
            if isinstance(value, str) and value.startswith(str(HOME)):
                text = value.replace(str(HOME), str(self.folder)).encode()
                parts.append(pickle.BINUNICODE + len(text).to_bytes(4, "little") + text)
            elif operation.name != "FRAME":  # frames are optional, and their lengths have changed
                parts.append(raw[start:end])
        return pickle.loads(b"".join(parts))


@pytest.fixture(params=RELEASES)
def release(request, tmp_path):
    return Release(request.param, tmp_path)


@pytest.fixture(params=[name for name in RELEASES if name != "0.1.0"])
def later_release(request, tmp_path):
    """One that has `LowRankNUTS`, `chunked` and `Run.map`."""
    return Release(request.param, tmp_path)


@pytest.fixture
def first_release(tmp_path):
    return Release("0.1.0", tmp_path)
