"""Print a pin at the lower bound of each dependency, for `make test-all`."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
print(*(re.sub(r">=([^,]*).*", r"==\1", dependency) for dependency in project["dependencies"]))
