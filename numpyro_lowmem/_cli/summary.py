"""`numpyro-lowmem summary`."""

import argparse
import functools
import sys

from .._diagnostics.printing import write_csv
from .._results.run import Run, open_run
from .._runtime.messages import listing


def segment_line(run: Run) -> str | None:
    """Say which segment a command has taken, if the store has several."""
    which = run._segment_in_words()
    return which and f"{which.capitalize()}; choose with --segment."


def show_summary(arguments: argparse.Namespace) -> None:
    """With `--csv`, whatever is not the table goes to stderr."""
    note = functools.partial(print, file=sys.stderr if arguments.csv else sys.stdout)
    run = open_run(arguments.path, arguments.segment, memory_budget=arguments.memory_budget)
    if line := segment_line(run):
        note(line)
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
    sites = posterior.summarised(arguments.sites, only_latents)
    quantiles = arguments.quantiles or ()
    summarizer = posterior.summarizer(arguments.prob, arguments.rank_normalized, quantiles)
    write_csv(sites, summarizer, sys.stdout)
    if posterior.unread and not only_latents and arguments.sites is None:
        note(f"Not stored, but recomputed from the model: {listing(posterior.unread)}")
