"""The `numpyro-lowmem` command: its arguments, and its `summary` and `report` subcommands."""

import argparse
import functools
import importlib.util
import inspect
import json
import os
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, get_args

from .._runtime.messages import escape_unprintable, format_names
from .._runtime.options import IfExists, KernelChoice, validate_options
from .._version import __version__
from .script import run_script

if TYPE_CHECKING:  # nothing above imports JAX, which `run` leaves to the script
    from .._results.run import Run

_PATH_HELP = "the store: finished, killed or still being written"


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    arguments = _parser().parse_args(argv)
    return int(arguments.command(arguments))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="numpyro-lowmem", description="NumPyro inference in flat memory."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    run = commands.add_parser(
        "run",
        help="run an unedited script with the drop-ins installed",
        description="Run an unedited script with the drop-ins installed, and exit as it does.",
        allow_abbrev=False,
    )
    run.add_argument(
        "--store", metavar="DIR", help="give each run, fit and prediction a store in this directory"
    )
    run.add_argument(
        "--if-exists", choices=get_args(IfExists), help="what to do with those of an earlier start"
    )
    run.add_argument(
        "--kernel",
        choices=get_args(KernelChoice),
        help="low-rank runs the script's NUTS as LowRankNUTS, whose draws are not stock's",
    )
    run.add_argument("--memory-budget", metavar="SIZE", help='such as "2GB"')
    run.add_argument("--device", help='where to compute, such as "cpu" or "gpu:1"')
    run.add_argument("--store-dir", metavar="DIR", help="where temporary stores are made")
    run.add_argument(
        "--jit-updates",
        action=argparse.BooleanOptionalAction,
        help="whether SVI.update compiles itself; it does by default",
    )
    run.add_argument(
        "--lazy", action="store_const", const=True, help="give every site as a DrawArray"
    )
    run.add_argument(
        "--check-memory",
        action=argparse.BooleanOptionalAction,
        help="whether what seems not to fit the memory is refused; it is by default",
    )
    run.add_argument("-m", dest="is_module", action="store_true", help="SCRIPT names a module")
    # One argument for both, or argparse would take a "--" out of the script's own.
    run.add_argument(
        "line", nargs=argparse.REMAINDER, metavar="SCRIPT ...", help="the script and its arguments"
    )
    run.set_defaults(command=_run, refuse=run.error)

    info = commands.add_parser("info", help="show a store's progress, sites and sizes")
    info.add_argument("path", help=_PATH_HELP)
    info.add_argument(
        "--verify", action="store_true", help="check every checksum; exit 1 on damage"
    )
    info.add_argument("--json", action="store_true", help="print JSON, for scripts")
    info.set_defaults(command=_info)

    summary = commands.add_parser("summary", help="print the summary table of a store's draws")
    _add_run_arguments(summary)
    summary.add_argument("--csv", action="store_true", help="print CSV, with every row")
    summary.add_argument("--prob", type=float, default=0.9, help="the mass of the HPDI")
    summary.add_argument(
        "--quantiles",
        nargs="+",
        action="extend",
        type=float,
        metavar="Q",
        help="add these quantiles, as in 0.05 0.95; give them after the path",
    )
    summary.add_argument("--deterministic", action="store_true", help="include deterministic sites")
    summary.add_argument(
        "--rank-normalized",
        action="store_true",
        help="add rank-normalised R-hat, bulk and tail ESS",
    )
    summary.add_argument("--all-rows", action="store_true", help="print large sites in full")
    summary.set_defaults(command=_summary)

    report = commands.add_parser(
        "report",
        help="write one HTML page with a verdict and plots",
        description="Write one HTML page that says whether a run has converged, and shows why.",
    )
    _add_run_arguments(report)
    report.add_argument(
        "--output", "-o", default="report.html", metavar="FILE", help="report.html by default"
    )
    report.add_argument(
        "--no-observed",
        dest="observed",
        action="store_const",
        const=False,
        help="leave out the predictive checks, which show the observations that the store keeps",
    )
    report.set_defaults(command=_report)
    return parser


def _add_run_arguments(command: argparse.ArgumentParser) -> None:
    """Add the arguments that choose a store's run and its sites."""
    command.add_argument("path", help=_PATH_HELP)
    command.add_argument(
        "--segment", type=int, help="which call of run, counted from 0; by default the latest"
    )
    command.add_argument(
        "--sites",
        nargs="+",
        action="extend",
        metavar="NAME",
        help="names, or patterns as 'beta*'; give them after the path",
    )
    command.add_argument("--memory-budget", metavar="SIZE", help='such as "500MB"')


def _run(arguments: argparse.Namespace) -> int:
    line = arguments.line[arguments.line[:1] == ["--"] :]
    if not line:
        arguments.refuse("name the script to run")
    script, *rest = line
    if arguments.is_module:
        sys.path.insert(1, os.getcwd())
        if not script or importlib.util.find_spec(script.partition(".")[0]) is None:
            arguments.refuse(f"there is no module {script!r}")
        del sys.path[1]
    elif not os.path.exists(script):
        arguments.refuse(f"there is no file {script!r}")
    if arguments.if_exists and arguments.store is None:
        arguments.refuse("--if-exists concerns the stores that --store gives: add --store DIR")
    try:
        names = inspect.signature(validate_options).parameters
        settings = validate_options(**{name: getattr(arguments, name) for name in names})
    except ValueError as error:
        arguments.refuse(str(error))
    return run_script(script, rest, arguments.is_module, settings)


def _info(arguments: argparse.Namespace) -> int:
    from .info import report_lines, store_report

    try:
        report = store_report(arguments.path, arguments.verify)
    except (OSError, ValueError) as error:
        return _fail(error)
    print(json.dumps(report, indent=2) if arguments.json else "\n".join(report_lines(report)))
    return 1 if report["damaged"] else 0


def _summary(arguments: argparse.Namespace) -> int:
    try:
        _print_summary(arguments)
    except BrokenPipeError:  # as in `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (OSError, TypeError, ValueError) as error:
        return _fail(error)
    return 0


def _print_summary(arguments: argparse.Namespace) -> None:
    """Print the table. With `--csv`, all other output goes to stderr."""
    from .._diagnostics.printing import write_csv

    note = functools.partial(print, file=sys.stderr if arguments.csv else sys.stdout)
    run = _open_run(arguments, note)
    if not run.total_draws:
        note("It holds only a warmup, whose draws were not collected.")
    elif not run.complete:
        note(f"Unfinished: {min(run.num_draws)} of {run.total_draws} draws per chain.")
    posterior, only_latents = run._posterior, not arguments.deterministic
    if not arguments.csv:
        max_rows = None if arguments.all_rows else 1000
        posterior.print_summary(
            arguments.prob,
            only_latents,
            arguments.rank_normalized,
            max_rows,
            arguments.sites,
            arguments.quantiles,
        )
        return
    sites = posterior.summary_sites(arguments.sites, only_latents)
    quantiles = arguments.quantiles or ()
    summarizer = posterior.summarizer(arguments.prob, arguments.rank_normalized, quantiles)
    write_csv(sites, summarizer, sys.stdout)
    if posterior.unreadable_sites and not only_latents and arguments.sites is None:
        note(
            f"Not stored, but recomputed from the model: {format_names(posterior.unreadable_sites)}"
        )


def _report(arguments: argparse.Namespace) -> int:
    try:
        run = _open_run(arguments, print)
        print(run.report(arguments.output, sites=arguments.sites, observed=arguments.observed))
    except (ImportError, MemoryError, OSError, TypeError, ValueError) as error:
        return _fail(error)
    return 0


def _open_run(arguments: argparse.Namespace, note: Callable[[str], object]) -> "Run":
    """Open the store, and say which segment was taken if it has several."""
    from .._results.run import open_run

    run = open_run(arguments.path, arguments.segment, memory_budget=arguments.memory_budget)
    if which := run._describe_segment():
        note(f"{which.capitalize()}; choose with --segment.")
    return run


def _fail(error: Exception) -> int:
    print(f"numpyro-lowmem: {escape_unprintable(error)}", file=sys.stderr)
    return 1
