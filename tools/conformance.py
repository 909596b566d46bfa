"""Run NumPyro's own tests or examples twice, on stock and on the drop-ins, and compare.

    python -m tools.conformance tests CHECKOUT OUT
    python -m tools.conformance examples CHECKOUT OUT

CHECKOUT holds NumPyro's test/ and examples/, and the installed NumPyro is the one that runs. Logs
go to OUT, and a run that has its log there is not repeated. It exits with 1 on a difference.
"""

import argparse
import hashlib
import os
import re
import shlex
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from pathlib import Path
from xml.etree import ElementTree

SIDES = {"stock": [], "ours": ["-m", "numpyro_lowmem", "run"]}
# In place of a test's name, where pytest left no report.
DIED = "the process"

# NumPyro's CI runs these selections again, with other settings.
TWO_DEVICES = {"XLA_FLAGS": "--xla_force_host_platform_device_count=2"}
AGAIN = {
    "test_mcmc, x64": ("test/infer/test_mcmc.py -k x64", {"JAX_ENABLE_X64": "1"}),
    "test_mcmc, two devices": ("test/infer/test_mcmc.py -k 'chain or pmap or vmap'", TWO_DEVICES),
    "test_hmc_gibbs, two devices": ("test/infer/test_hmc_gibbs.py -k chain", TWO_DEVICES),
    "test_compile, two devices": ("test/test_compile.py -k chain", TWO_DEVICES),
}

# Stock stacks the 40,000 losses of these fits in one compiled call. On JAX 0.12 that can take all
# of a machine's memory, so they get a process of their own.
HUNGRY = "test_autosldais or (test_autosemidais and not smoke and not local)"
AUTOGUIDE = "test/infer/test_autoguide.py -k"
APART = {
    "test_autoguide": (f"{AUTOGUIDE} 'not ({HUNGRY})'", {}),
    "long fits": (f"{AUTOGUIDE} '{HUNGRY}'", {}),
}

SHORT = "--num-samples 100 --num-warmup 100"
EXAMPLES = [
    f"annotation.py --model mace {SHORT}",
    f"ar2.py {SHORT} --num-chains 2",
    f"bnn.py {SHORT} --num-data 7",
    f"dais_demo.py {SHORT} --num-svi-steps 100",
    f"funnel.py {SHORT}",
    f"gp.py {SHORT}",
    "hmcecs.py --dataset mock --num_datapoints 100 --subsample_size 5 --num_blocks 1 "
    "--num_svi_steps 100 --num_warmup 50 --num_samples 50",
    f"hmm.py {SHORT}",
    f"holt_winters.py {SHORT}",
    f"horseshoe_regression.py {SHORT}",
    "minipyro.py",
    f"neutra.py {SHORT} --num-iters 200",
    f"proportion_test.py {SHORT}",
    f"sparse_regression.py {SHORT} --num-data 20 --num-dimensions 5",
    "toy_mixture_model_discrete_enumeration.py --num-steps 100",
    f"var2.py {SHORT}",
]
# Its plot shows how long it ran.
TIMED_PLOTS = {"hmcecs_plot.pdf"}
NUMBER = re.compile(r"-?\d+\.\d*(?:e[+-]\d+)?")
TIMING = re.compile(r"elapsed|time|seconds|runtime|it/s", re.IGNORECASE)


def run(side: str, arguments: list[str], folder: Path, cwd: Path, extra: dict[str, str]) -> None:
    """One process. Stock's draws depend on its progress bar, which CI=1 turns off."""
    if (folder / "status").exists():
        return
    folder.mkdir(parents=True, exist_ok=True)
    # A fixed date makes equal plots equal files, and a fixed hash seed fixes the order of sets.
    fixed = {"CI": "1", "MPLBACKEND": "agg", "SOURCE_DATE_EPOCH": "0", "PYTHONHASHSEED": "0"}
    with open(folder / "stdout", "w") as stdout, open(folder / "stderr", "w") as stderr:
        command = [sys.executable, *SIDES[side], *arguments]
        done = subprocess.run(
            command, cwd=cwd, env=os.environ | fixed | extra, stdout=stdout, stderr=stderr
        )
    (folder / "status").write_text(str(done.returncode))


def outcomes(folder: Path) -> dict[str, str]:
    if not (folder / "report.xml").exists():
        return {DIED: f"ended with {(folder / 'status').read_text()}"}
    found = {}
    for case in ElementTree.parse(folder / "report.xml").iter("testcase"):
        kinds = {child.tag for child in case}
        failed = kinds & {"failure", "error"}
        name = re.sub(r"0x[0-9a-f]+", "0x", case.attrib["name"])
        found[name] = "failed" if failed else "skipped" if "skipped" in kinds else "passed"
    return found


def tests(checkout: Path, out: Path, pool: ThreadPoolExecutor, only: str) -> list[str]:
    files = [*sorted(checkout.glob("test/infer/test_*.py"))]
    files += [checkout / f"test/test_{name}.py" for name in ("pickle", "compile", "diagnostics")]
    groups = {file.stem: (str(file.relative_to(checkout)), {}) for file in files} | APART | AGAIN
    groups = {name: group for name, group in groups.items() if re.search(only, name)}
    pending = {}
    for name, (selection, extra) in groups.items():
        for side in SIDES:
            folder = out / side / name
            arguments = ["-m", "pytest", "-q", "-p", "no:cacheprovider", *shlex.split(selection)]
            arguments.append(f"--junitxml={folder / 'report.xml'}")
            pending[name, side] = pool.submit(run, side, arguments, folder, checkout, extra)
    differences = []
    for name in groups:
        for side in SIDES:
            pending[name, side].result()
        stock, ours = (outcomes(out / side / name) for side in SIDES)
        print(name, dict(Counter(stock.values())), dict(Counter(ours.values())), flush=True)
        differences += [
            f"{name}, {side}: {found[DIED]}"
            for side, found in zip(SIDES, (stock, ours), strict=True)
            if DIED in found
        ]
        differences += [
            f"{name}: {test}"
            for test, outcome in stock.items()
            if outcome == "passed" and ours.get(test) != "passed"
        ]
    return differences


def results(folder: Path) -> dict[str, object]:
    """What an example printed, apart from its timings, and a hash of each file that it made."""
    lines = (folder / "stdout").read_text().splitlines()
    files = sorted(file for file in (folder / "files").rglob("*") if file.is_file())
    return {
        "status": (folder / "status").read_text(),
        "output": [line for line in lines if not TIMING.search(line)],
        **{
            file.name: hashlib.sha256(file.read_bytes()).hexdigest()
            for file in files
            if file.name not in TIMED_PLOTS
        },
    }


def same_to_rounding(ours: list[str], stock: list[str]) -> bool:
    """The same words, and numbers within one unit of their last digit or one part in 100,000."""
    texts = [" ".join(" ".join(lines).split()) for lines in (ours, stock)]
    if len({NUMBER.sub("", text).replace(" ", "") for text in texts}) > 1:
        return False
    return all(
        abs(a - b) <= max(Decimal(10) ** b.as_tuple().exponent, abs(b) / 100_000)
        for a, b in zip(*(map(Decimal, NUMBER.findall(text)) for text in texts), strict=True)
    )


def examples(checkout: Path, out: Path, pool: ThreadPoolExecutor, only: str) -> list[str]:
    lines = [shlex.split(line) for line in EXAMPLES if re.search(only, line)]
    # Some examples make their data with NumPy's global generator, and do not seed it.
    out.mkdir(parents=True, exist_ok=True)
    (out / "sitecustomize.py").write_text("import numpy; numpy.random.seed(0)")
    seeded = {"PYTHONPATH": os.pathsep.join(filter(None, [str(out), os.getenv("PYTHONPATH")]))}
    pending = {}
    for script, *arguments in lines:
        for side in SIDES:
            folder = out / side / script
            (folder / "files").mkdir(parents=True, exist_ok=True)
            line = [str(checkout / "examples" / script), *arguments]
            pending[script, side] = pool.submit(run, side, line, folder, folder / "files", seeded)
    differences = []
    for script, *_ in lines:
        for side in SIDES:
            pending[script, side].result()
        stock, ours = (results(out / side / script) for side in SIDES)
        unequal = [name for name in stock | ours if stock.get(name) != ours.get(name)]
        if "output" in unequal and same_to_rounding(ours["output"], stock["output"]):
            unequal.remove("output")
            print(script, "prints numbers that are equal only to rounding")
        if stock["status"] != "0":
            unequal = ["it fails on stock"]
        print(script, ", ".join(unequal) or f"the same: {', '.join(stock)}", flush=True)
        differences += [f"{script}: {name}" for name in unequal]
    return differences


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("what", choices=["tests", "examples"])
    parser.add_argument("checkout", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--only", default="", help="a regular expression for the files to run")
    parser.add_argument("--jobs", type=int, default=2, help="processes at a time")
    settings = parser.parse_args()
    if not (settings.checkout / "test" / "infer").is_dir():
        parser.error(f"{settings.checkout} is not a checkout of NumPyro: it has no test/infer")
    compare = tests if settings.what == "tests" else examples
    with ThreadPoolExecutor(settings.jobs) as pool:
        differences = compare(
            settings.checkout.resolve(), settings.out.resolve(), pool, settings.only
        )
    print(f"\n{len(differences)} differences", *differences, sep="\n")
    return int(bool(differences))


if __name__ == "__main__":
    sys.exit(main())
