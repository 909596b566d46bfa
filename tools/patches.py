"""Apply each patch in docs/upstream to a copy of the installed NumPyro, and test it both ways."""

import argparse
import importlib.metadata
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

from . import conformance

FOLDERS = sorted(p.parent for p in Path(__file__).parents[1].glob("docs/upstream/*/change.patch"))
VERSION = "0.22.0"
TESTS_OF = {
    "infer/autoguide.py": "test/infer/test_autoguide.py",
    "infer/mcmc.py": "test/infer/test_mcmc.py",
    "infer/util.py": "test/infer/test_infer_util.py",
    "util.py": "test/test_util.py",
}

_MEASURE = "\nimport pathlib; print(pathlib.Path('/proc/self/status').read_text())"


def numpyro_copy(parent: Path, patched_by: Path | None) -> Path:
    root = parent / (patched_by.name if patched_by else "stock")
    source = Path(importlib.util.find_spec("numpyro").origin).parent
    shutil.copytree(source, root / "numpyro")
    if patched_by is not None:
        command = ["git", "apply", "--unidiff-zero", patched_by / "change.patch"]
        outside_git = os.environ | {"GIT_CEILING_DIRECTORIES": str(parent)}
        subprocess.run(command, cwd=root, env=outside_git, check=True)
    return root


def python(root: Path, code: str) -> subprocess.CompletedProcess[str]:
    """With `-c`, the working directory's `numpyro` comes before the installed one."""
    check = f"import numpyro; assert numpyro.__file__.startswith({str(root)!r})\n"
    return subprocess.run(
        [sys.executable, "-c", check + code], cwd=root, capture_output=True, text=True
    )


def reproduction(folder: Path, size: int) -> str:
    (code,) = re.findall(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)
    return f"SIZE = {size}\n{code}"


def outcomes(root: Path, folders: list[Path], first: str = "") -> tuple[dict[str, bool], str]:
    """Whether each test passes, and the output."""
    tests = [shutil.copy(test, root) for folder in folders for test in folder.glob("test_*.py")]
    arguments = ["-q", "-p", "no:cacheprovider", "--junitxml=report.xml", *map(str, tests)]
    done = python(root, f"{first}\nimport pytest; pytest.main({arguments!r})")
    if done.returncode:
        raise RuntimeError(done.stderr)
    cases = ElementTree.parse(root / "report.xml").iter("testcase")
    return {f"{c.get('classname')}::{c.get('name')}": not len(c) for c in cases}, done.stdout


def peak_mib(root: Path, folder: Path) -> int:
    done = python(root, reproduction(folder, 1_000_000) + _MEASURE)
    done.check_returncode()
    return int(done.stdout.partition("VmHWM:")[2].split()[0]) // 1024


def own_tests(folder: Path) -> list[str]:
    """NumPyro's tests of the files that a patch touches."""
    touched = re.findall(r"^\+\+\+ b/numpyro/(.*)", (folder / "change.patch").read_text(), re.M)
    return [TESTS_OF[file] for file in touched]


def run_own_tests(checkout: Path, out: Path, parent: Path, pool: ThreadPoolExecutor) -> bool:
    """Whether all that pass on stock also pass with each patch. The logs go to `out`."""

    def run(root: Path, file: str) -> dict[str, str]:
        logs = out / root.name / Path(file).stem
        arguments = ["-m", "pytest", "-q", "-p", "no:cacheprovider", file]
        arguments += ["-k", f"not ({conformance.HUNGRY})"]
        arguments.append(f"--junitxml={logs / 'report.xml'}")
        conformance.run("stock", arguments, logs, checkout, {"PYTHONPATH": str(root)})
        return conformance.outcomes(logs)

    stock = numpyro_copy(parent, None)
    before = {file: pool.submit(run, stock, file) for file in TESTS_OF.values()}
    roots = {folder: numpyro_copy(parent, folder) for folder in FOLDERS}
    after = {(f, x): pool.submit(run, roots[f], x) for f in FOLDERS for x in own_tests(f)}
    broken = []
    for (folder, file), patched in after.items():
        was, now = before[file].result(), patched.result()
        print(
            folder.name, file, dict(Counter(was.values())), dict(Counter(now.values())), flush=True
        )
        if conformance.DIED in was:
            broken.append(f"{folder.name}: not compared, since {file} died on stock")
        broken += [f"{folder.name}: {t}" for t in was if was[t] == "passed" != now.get(t)]
    print(f"\n{len(broken)} broken", *broken, sep="\n")
    return not broken


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--measure", action="store_true", help="also measure peak memory (Linux)")
    parser.add_argument(
        "--own-tests",
        nargs=2,
        type=Path,
        metavar=("CHECKOUT", "OUT"),
        help="instead, run NumPyro's tests from a folder that has its test/ and no numpyro/",
    )
    settings = parser.parse_args()
    if (found := importlib.metadata.version("numpyro")) != VERSION:
        parser.error(f"the patches are for NumPyro {VERSION}, and {found} is installed")
    failed = False
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(2) as pool:
        parent = Path(scratch).resolve()
        if settings.own_tests:
            checkout, out = (path.resolve() for path in settings.own_tests)
            if (checkout / "numpyro").exists():
                parser.error(
                    f"{checkout / 'numpyro'} would be imported in place of the patched one"
                )
            return int(not run_own_tests(checkout, out, parent, pool))
        stock, roots = numpyro_copy(parent, None), [numpyro_copy(parent, f) for f in FOLDERS]
        unpatched = pool.submit(outcomes, stock, FOLDERS)
        patched = pool.map(lambda r, f: outcomes(r, [f], reproduction(f, 100)), roots, FOLDERS)
        for folder, root, (after, output) in zip(FOLDERS, roots, patched, strict=True):
            before = sum(unpatched.result()[0][name] for name in after)
            line = f"{folder.name}: of {len(after)} tests, {before} pass before"
            line += f" and {sum(after.values())} after"
            if settings.measure:
                line += f"; peak {peak_mib(stock, folder):,} and {peak_mib(root, folder):,} MiB"
            print(line, flush=True)
            if before or not after or not all(after.values()):
                failed = True
                print(output)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
