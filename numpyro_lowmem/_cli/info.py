"""`numpyro-lowmem info`: a store's progress, sites, sizes and damage."""

from collections.abc import Iterator

from .._results.posterior import RunFacts
from .._results.run import open_run
from .._runtime.messages import escape_unprintable
from .._runtime.options import format_bytes
from .._runtime.types import Json
from .._store.backends import StorePath
from .._store.errors import DamageError
from .._store.lease import has_writer
from .._store.location import Location
from .._store.manifest import Catalog, read_manifest, segments
from .._store.reader import DiskTable, damaged_files, damaged_records


def store_report(path: StorePath, verify: bool = False) -> Json:
    """Describe every table of every segment as JSON. With `verify`, check every checksum."""
    root = Location(path)
    if Catalog.read(root) is None:
        open_run(path)  # raises, and says what is there instead
    tables, damaged = [], []
    for number, location in enumerate(segments(root)):
        for name in Catalog.require(location).tables:
            try:
                table = DiskTable(location, name)
            except DamageError:
                if not verify:
                    raise
                lost = damaged_records(location, name, read_manifest(location, name).layout)
            else:
                tables.append({"segment": number, **_table_report(table)})
                lost = damaged_files(table) if verify else iter(())
            damaged += [f"{location}/{key}".removeprefix(f"{root}/") for key in lost]
    return {
        "path": str(root),
        "format_version": max(Catalog.require(place).version for place in segments(root)),
        "complete": not damaged and _is_latest_complete(tables),
        "being_written": has_writer(root),
        # A listing of a bucket has no sizes, so the draws' own size is given.
        "disk_bytes": root.used_bytes() if root.bucket is None else _draw_bytes(tables),
        "tables": tables,
        "damaged": damaged if verify else None,
    }


def _draw_bytes(tables: list[Json]) -> int:
    return sum(site["bytes"] for table in tables for site in table["sites"])


def _is_latest_complete(tables: list[Json]) -> bool:
    """Return whether the latest segment is complete. One that has only a warmup is not."""
    latest = [table for table in tables if table["segment"] == tables[-1]["segment"]]
    return bool(latest) and all(t["complete"] for t in latest) and latest[-1]["name"] != "warmup"


def _table_report(table: DiskTable) -> Json:
    layout, info, count = table.layout, table.manifest.info, min(table.counts)
    headers = [header for header in table.headers for _ in range(layout.lane_width)]
    total_draws = RunFacts.stored(table).total_draws(table)
    report: Json = {
        "name": table.name,
        "complete": count == total_draws,
        "num_chains": layout.num_chains,
        "num_draws": [header.count for header in headers],
        "total_draws": total_draws,
        "environment": info.get("fingerprint", {}).get("environment"),
        "sites": [
            {
                "name": field.name,
                "group": field.group,
                "shape": field.shape if field.reducer else [layout.num_chains, count, *field.shape],
                "dtype": field.dtype,
                "stored_as": field.kept_as,
                "bytes": field.stored_nbytes * sum(header.count for header in headers),
            }
            for field in table.schema.fields
        ],
    }
    for name, row in info.get("facts", {}).get("recomputed", {}).items():
        shape = [layout.num_chains, count, *row["shape"]]
        site = {"name": name, "group": "posterior", "shape": shape, "dtype": row["dtype"]}
        report["sites"].append({**site, "stored_as": "recompute", "bytes": 0})
    if schedule := info.get("schedule"):
        steps = [header.notes.get("step", 0) for header in headers]
        total = schedule["first_step"] + total_draws * schedule["thinning"]
        none = [0] * layout.lane_width
        report |= {
            "complete": min(steps) >= total,
            "stopped_by_until_converged": total_draws < layout.num_draws,
            "phase": "warmup" if min(steps) < schedule["warmup_steps"] else "sample",
            "num_steps": steps,
            "total_steps": total,
            "divergences": [n for h in table.headers for n in h.notes.get("divergences", none)],
        }
    return report


def report_lines(report: Json) -> Iterator[str]:
    """Format the report as lines of text. Names from the store are escaped."""
    return map(escape_unprintable, _lines(report))


def _lines(report: Json) -> Iterator[str]:
    state = "being written" if report["being_written"] else "unfinished"
    state = "complete" if report["complete"] else "damaged" if report["damaged"] else state
    yield f"{report['path']}: {state}, {format_bytes(report['disk_bytes'])} on disk"
    for table in report["tables"]:
        yield ""
        yield from _table_lines(table)
    if report["damaged"] is not None:
        yield ""
        yield from (f"damaged or missing: {key}" for key in report["damaged"])
        if not report["damaged"]:
            yield "Every checksum is right."


def _table_lines(table: Json) -> Iterator[str]:
    state = "complete" if table["complete"] else f"in {table.get('phase', 'progress')}"
    state += ", as until_converged stopped it" * table.get("stopped_by_until_converged", False)
    yield f"segment {table['segment']}, {table['name']}: {state}"
    for label, key, total in (
        ("steps", "num_steps", "total_steps"),
        ("draws", "num_draws", "total_draws"),
        ("divergences", "divergences", ""),
    ):
        if key in table:
            of = f" of {table[total]}" if total else ""
            yield f"  {label} per chain: {', '.join(map(str, table[key]))}{of}"
    if table["environment"]:
        numpyro, jax, device = map(table["environment"].get, ("numpyro", "jax", "device"))
        yield f"  made with: numpyro {numpyro}, jax {jax}, on {device}"
    rows = [
        (
            escape_unprintable(site["group"]),
            escape_unprintable(site["name"]),
            str(tuple(site["shape"])),
            site["dtype"]
            + ("" if site["stored_as"] == site["dtype"] else f" as {site['stored_as']}"),
            format_bytes(site["bytes"]),
        )
        for site in sorted(table["sites"], key=lambda site: site["group"])
        if table["total_draws"]
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  " + "  ".join(map(str.ljust, row, widths)).rstrip()
