"""The benchmarks' page agrees with their record, and the record with the suites."""

import ast
import collections
import contextlib
import json
import pkgutil
import shutil
from unittest import mock

import numpy as np
import pytest

from benchmarks import __main__ as command, record, tables
from benchmarks.harness import ROOT, Result, Session
from benchmarks.summing_up import against_target

MOMENTS = {"x": {"mean": 0, "sd": 1, "ess": 1}}
# What is read of a contender's figures other than by their names.
EXTRA = {
    "cluster:stream": dict.fromkeys(
        ("write_mib_s", "read_mib_s", "writes_per_block", "reads_per_block", "bytes_written"), 1
    ),
    "areas:step": {"error": 0},
    "chunks:analysis": {"data": 687},
    "hierarchical:fits": {"runs": [collections.defaultdict(lambda: 1)], "moments": MOMENTS},
    "hierarchical:structured_fits": {"runs": [collections.defaultdict(lambda: 1)]},
    "hyperparameters:job": {"moments": MOMENTS},
    "time_to_ess:job": {"ess": 1000},
    "variational:final_losses": {"losses": [0, 1]},
    "precision:sample": {"dtype": "float32"},
}


class DrySession(Session):
    """Goes through a suite at full size with every optional package, and starts no process."""

    jax_version = "0.12"

    def has(self, package):
        return True

    def measure(self, job, contenders, /, at_once=1, **shared):
        extra = {"jax": self.jax_version} if job == "speed:regression" else EXTRA.get(job, {})
        results = {
            name: Result(1, 1, 1, 1, collections.defaultdict(lambda: 1, extra), [])
            for name in contenders
        }
        self.results |= {f"{job} {name}": result for name, result in results.items()}
        return results


def dry_run(folder, names=command.SUITES, only=()):
    """Return the target of each figure that the suites give, by suite and key."""
    estimates = {"x": mock.Mock(values=np.ones(1), errors=np.ones(1))}
    stand_ins = {
        "benchmarks.cluster.s3_server": lambda _: contextlib.nullcontext(True),
        "benchmarks.cluster._CHECKPOINT_MEMORY": 0,
        "benchmarks.faults.s3_server": lambda _: contextlib.nullcontext(True),
        "benchmarks.efficiency.published": lambda _: {},
        "benchmarks.efficiency.estimates": lambda _: estimates,
        "benchmarks.efficiency.gaps": lambda *_: np.ones(1),
        "benchmarks.hierarchical.nutpies_best": lambda: collections.defaultdict(lambda: 1, x=1),
        "benchmarks.precision.estimates": lambda _: estimates,
        "benchmarks.release.unpack_release": lambda _: "",
        "examples.ledger.write_data": mock.Mock(),
        "shutil.copytree": mock.Mock(),
        "shutil.rmtree": mock.Mock(),
    }
    suites, targets = {name: command.load_suite(name) for name in names}, {}
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict("os.environ", POSTERIORDB=str(folder)))
        for name, stand_in in stand_ins.items():
            stack.enter_context(mock.patch(name, stand_in))
        # Some keys name the length of the run, or the version of JAX.
        for shorten, jax_version in ((1, "0.12"), (10, "0.10")):
            for name, suite in suites.items():
                session = DrySession(False, folder, shorten, only=only)
                session.jax_version = jax_version
                suite(session)
                own = {
                    (name, row["what"]): against_target(0, row["at_most"], row["at_least"])[0]
                    for row in session.rows
                }
                assert len(own) == len(session.rows), f"{name} gives two figures one key"
                targets |= own
    return targets


@pytest.fixture(scope="module")
def targets(tmp_path_factory):
    return dry_run(tmp_path_factory.mktemp("suites"))


@pytest.fixture
def page(tmp_path, monkeypatch):
    """Copies of the page and the record, which the commands then write."""
    monkeypatch.setattr(record, "FOLDER", shutil.copytree(record.FOLDER, tmp_path / "figures"))
    monkeypatch.setattr(tables, "PAGE", tmp_path / shutil.copy(tables.PAGE, tmp_path))
    return tables.PAGE


def run_suite(monkeypatch, folder, suite, *flags):
    """Run a stand-in under the name of the suite `factors`."""
    monkeypatch.setattr(command, "load_suite", lambda _: suite)
    return command.main(["factors", "--no-plots", "--out", str(folder), *flags])


def test_the_page_shows_the_record():
    text = tables.PAGE.read_text(encoding="utf-8")
    assert tables.render(text) == text, "run python -m benchmarks.tables"


def test_every_figure_in_a_table_is_one_that_its_suite_gives(targets):
    refs = tables.all_refs(tables.build_tables())
    assert {(ref.suite, key) for ref in refs for key in ref.keys} - set(targets) == set()


def test_every_recorded_figure_has_its_suites_key_and_target(targets):
    for suite, runs in record.load().items():
        for key, figure in (item for run in runs for item in run["figures"].items()):
            assert (suite, key) in targets, f"no rerun would replace it: edit {suite}.json"
            if not key.endswith("divergences"):  # whose target depends on stock's count
                assert figure.get("target", "") == targets[suite, key], key


@pytest.mark.parametrize("suite", command.PARTS)
def test_each_part_of_a_suite_gives_its_own_figures_of_the_whole(suite, targets, tmp_path):
    parts = [dry_run(tmp_path, [suite], [part]) for part in command.PARTS[suite]]
    assert all(part and part.items() <= targets.items() for part in parts)
    assert len(set(map(frozenset, parts))) == len(parts)
    assert dry_run(tmp_path, [suite], command.PARTS[suite]) == dry_run(tmp_path, [suite])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("faults --only kernel", "choose from LowRankNUTS, drivers"),
        ("cohort --only radon", "runs only whole"),
        ("--only radon", "needs one suite"),
    ],
)
def test_a_part_that_does_not_exist_is_refused(arguments, message, capsys):
    with pytest.raises(SystemExit):
        command.main(arguments.split())
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("path", sorted(ROOT.glob("benchmarks/*.py")), ids=lambda path: path.name)
def test_the_private_names_that_a_benchmark_uses_exist(path):
    """Jobs import them in their own processes, which no other test starts."""
    nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
    imported = {
        alias.asname or alias.name: pkgutil.resolve_name(f"{node.module}.{alias.name}")
        for node in nodes
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("numpyro_lowmem._")
        for alias in node.names
    }
    for node in nodes:
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in imported:
            assert hasattr(imported[node.value.id], node.attr), ast.unparse(node)


def test_a_recorded_run_replaces_its_figures_and_keeps_the_others(page, tmp_path, monkeypatch):
    key, values = "D = 1,000,000, rank 64, ours: net peak, in factors", iter([4.0004, 3.9, 4.2])
    before = {key for run in record.load()["factors"] for key in run["figures"]}

    def suite(session):
        session.judge(key, next(values), 4)
        session.judge("a figure that no table has", 12_345.6, 10)

    assert run_suite(monkeypatch, tmp_path, suite, "--record") == 1
    *old, new = record.load()["factors"]
    assert {key for run in old for key in run["figures"]} == before - {key}
    assert new["passes"] == 3 and new["machine"].count("jax") == 1
    text = page.read_text(encoding="utf-8")
    assert "| Ours, `run` with Adam | **4.0004** (3.9000–4.2000) | ≤ 4 |" in text
    assert "| a figure that no table has | **12,346** (12,346–12,346) | ≤ 10 |" in text


def test_a_row_appears_once_it_has_a_figure(page, tmp_path, monkeypatch):
    key = "the same: CPU time of a step / stock's quickest"
    (record.FOLDER / "factors.json").unlink()
    tables.main([])
    assert "A step of that guide" not in page.read_text(encoding="utf-8")
    run_suite(monkeypatch, tmp_path, lambda session: session.judge(key, 0.301, 0.4))
    assert "factors" not in record.load()
    tables.main([str(tmp_path / "factors.json")])
    assert "| A step of that guide | relative CPU time | 1 | 0.30 |" in page.read_text("utf-8")


def test_a_quick_run_is_never_recorded(page, tmp_path, monkeypatch, capsys):
    before = record.load(), page.read_bytes()
    run_suite(monkeypatch, tmp_path, lambda session: session.judge("x", 1), "--quick")
    assert json.loads((tmp_path / "factors.json").read_text())["rows"]
    with pytest.raises(SystemExit):
        tables.main([str(tmp_path / "factors.json")])
    assert "Run it without --quick" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        command.main(["factors", "--quick", "--record"])
    assert (record.load(), page.read_bytes()) == before
