"""Planting draws, and reading a page back."""

from html.parser import HTMLParser

import numpy as np
import scipy.signal

from numpyro_lowmem import SampleCollector, open_run


def independent(*event, chains=4, draws=200, seed=0):
    return np.random.default_rng(seed).standard_normal((chains, draws, *event), np.float32)


def correlated(rho, *event, **sizes):
    """AR(1) chains that start from their stationary distribution."""
    noise = independent(*event, **sizes)
    noise[:, 1:] *= np.sqrt(1 - rho**2)
    return scipy.signal.lfilter([1], [1, -rho], noise, axis=1).astype(np.float32)


def stored(path, sites, **settings):
    chains, draws = next(iter(sites.values())).shape[:2]
    with SampleCollector(draws, num_chains=chains, store=path) as collector:
        for chain in range(chains):
            collector.append({name: x[chain] for name, x in sites.items()}, chain=chain)
    return open_run(path, **settings)


def found(report, title):
    (finding,) = (x for x in report.findings if x.title == title)
    return finding


def titles(report, *levels):
    return {x.title for x in report.findings if x.level in (levels or ("fault", "caution"))}


class Page(HTMLParser):
    """The text, the tags, the attributes and the tables' rows of some HTML."""

    def __init__(self, html):
        super().__init__()
        self.text, self.tags, self.attributes, self.rows, self._in_cell = "", [], [], [], False
        self.feed(html if isinstance(html, str) else html.path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes
        if tag == "tr":
            self.rows.append([])
        if tag in ("td", "th"):
            self.rows[-1].append("")
            self._in_cell = True

    def handle_endtag(self, tag):
        self._in_cell &= tag not in ("td", "th")

    def handle_data(self, data):
        self.text += data
        if self._in_cell:
            self.rows[-1][-1] += data

    @property
    def pictures(self):
        return [value for name, value in self.attributes if name == "alt"]

    def row(self, first):
        return next(row for row in self.rows if row[0] == first)
