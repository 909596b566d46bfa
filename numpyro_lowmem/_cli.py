"""The `numpyro-lowmem` command."""

import argparse
import json
import sys
from collections.abc import Sequence

from ._results.report import report_lines, store_report
from ._version import __version__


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

    info = commands.add_parser("info", help="show a store's progress, sites and sizes")
    info.add_argument("path", help="the store: finished, killed or still being written")
    info.add_argument(
        "--verify", action="store_true", help="check every checksum; exit 1 on damage"
    )
    info.add_argument("--json", action="store_true", help="print JSON, for scripts")
    info.set_defaults(command=_info)
    return parser


def _info(arguments: argparse.Namespace) -> int:
    try:
        report = store_report(arguments.path, arguments.verify)
    except (OSError, ValueError) as error:
        return _fail(error)
    print(json.dumps(report, indent=2) if arguments.json else "\n".join(report_lines(report)))
    return 1 if report["damaged"] else 0


def _fail(error: Exception) -> int:
    print(f"numpyro-lowmem: {error}", file=sys.stderr)
    return 1
