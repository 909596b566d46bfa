"""The frame of the page, which fetches nothing and runs no script."""

import base64
from collections.abc import Iterable
from xml.etree.ElementTree import Element

import numpy as np

from ..._runtime.markup import Content, tag, to_html
from ..._version import __version__

OPENING = '<!DOCTYPE html>\n<html lang="en" class="numpyro-lowmem-report">'
"""How every report begins."""

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c1c1c; background: white; margin: 0 }
main { max-width: 1000px; margin: 0 auto; padding: 1.5rem 1rem 3rem; overflow-wrap: anywhere }
h1 { font-size: 1.8rem; margin: 0 0 .4rem } h2 { margin: 2.2rem 0 .4rem; font-size: 1.3rem }
h3 { margin: 1.3rem 0 0; font-size: 1rem } p { margin: .4rem 0 }
.aside, figcaption { color: #555; font-size: .88rem }
.verdict { border-left: 6px solid #777; background: #f4f4f4; padding: 1rem 1.2rem }
.verdict.good { border-color: #1b7f4b; background: #eef8f1 }
.verdict.wary { border-color: #a86500; background: #fdf6e7 }
.verdict.bad { border-color: #b3261e; background: #fdf0ee }
.verdict ul { margin: 0; padding-left: 1.1rem } .verdict li { margin: .55rem 0 }
.fault { color: #b3261e; font-weight: 700 } .caution { color: #8a5300 }
.wide { overflow-x: auto } table { border-collapse: collapse; margin: .5rem 0; font-size: .88rem }
th, td { padding: .15rem .55rem; border-bottom: 1px solid #e3e3e3; overflow-wrap: normal }
td { font-variant-numeric: tabular-nums } th { vertical-align: bottom }
code { font-size: .95em; unicode-bidi: isolate; overflow-wrap: anywhere; white-space: pre-wrap }
td code { display: inline-block; min-width: 5em; max-width: 22em }
figure { margin: .3rem 0 1rem; break-inside: avoid } img { width: 100%; height: auto }
svg { width: 110px; height: 20px; vertical-align: middle; fill: #0072b2; background: #f6f6f6 }
svg path + path { stroke: #b3261e; stroke-width: 1; vector-effect: non-scaling-stroke }
summary { cursor: pointer; color: #0b57a4 }
"""


def document(title: str, sections: Iterable[Content]) -> str:
    style = tag("style", " ".join(_STYLE.split()))
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("link", rel="icon", href="data:,"),
        tag("title", title),
        style,
    )
    footer = aside(f"Made by numpyro-lowmem {__version__}. Chains and indices count from 0.")
    return (
        f"{OPENING}{to_html(head)}\n{to_html(tag('body', tag('main', *sections, footer)))}</html>\n"
    )


def picture(png: bytes, description: str, caption: str | None = None) -> Element:
    image = tag("img", alt=description)
    image.set("src", f"data:image/png;base64,{base64.b64encode(png).decode()}")
    return tag("figure", image, caption and tag("figcaption", caption))


def small_histogram(counts: np.ndarray, limit: float, description: str) -> Element:
    """One that fits a table's row, on a log scale, with a line at `limit` bins from the left."""
    heights = np.ceil(20 * np.log1p(3 * counts) / np.log1p(3 * max(counts.max(), 1)))
    bars = "".join(f"M{at} 20v-{heights[at]:.0f}h1V20" for at in np.flatnonzero(counts))
    return tag(
        "svg",
        tag("path", d=bars),
        tag("path", d=f"M{limit:.1f} 0V20"),
        viewBox=f"0 0 {len(counts)} 20",
        preserveAspectRatio="none",
        role="img",
        aria_label=description,
    )


def aside(*contents: Content) -> Element:
    return tag("p", *contents, class_="aside")


def wide(table: Element) -> Element:
    """A table that scrolls by itself on a narrow screen."""
    return tag("div", table, class_="wide")
