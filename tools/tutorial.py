"""Run the tutorial's code and commands in the working directory, as a reader would.

It needs only the installed package: python tools/tutorial.py [--districts N]
"""

import argparse
import re
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Any

PAGE = Path(__file__).parents[1] / "docs/tutorial.md"


def run(districts: int | None) -> dict[str, Any]:
    """The names that its code has made."""
    text, scope = PAGE.read_text(encoding="utf-8"), {"__name__": "tutorial"}
    if districts is not None:
        text, changes = re.subn(r"(?m)^DISTRICTS = .*", f"DISTRICTS = {districts}", text)
        assert changes == 1
    for language, code in re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL):
        if language == "python":
            exec(compile(code, PAGE.name, "exec"), scope)
        for command in re.findall(r"^\$ numpyro-lowmem (.*)", code, re.MULTILINE):
            sys.stdout.flush()
            line = [sys.executable, "-m", "numpyro_lowmem", *shlex.split(command)]
            subprocess.run(line, check=True)
    return scope


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--districts", type=int, help="fewer than the page's, to be quick")
    run(parser.parse_args().districts)
