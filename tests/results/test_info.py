import json
import subprocess
import sys

import numpy as np
import pytest

from numpyro_lowmem import open_run
from numpyro_lowmem._cli import main
from tests.support import KEY, stop_after, walk


def test_info_shows_progress_sites_and_divergences(store, capsys):
    walk(store=store, block_size=8, callback=stop_after(4), collect_fields={"z.a": "float16"})
    assert main(["info", "--verify", str(store)]) == 0
    text = " ".join(capsys.readouterr().out.split())
    for part in (
        "unfinished",
        "steps per chain: 26, 26 of 50",
        "draws per chain: 16, 16 of 40",
        "divergences per chain: 2, 2",
        "posterior a (2, 16, 3) float32 as float16 192 B",
        "Every checksum is right",
    ):
        assert part in text


@pytest.mark.full
def test_json_is_for_scripts(store):
    walk(store=store)
    command = [sys.executable, "-m", "numpyro_lowmem", "info", "--json", store]
    report = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    assert report["complete"] and not report["being_written"]
    assert report["tables"][0]["num_draws"] == [40, 40]


def test_a_path_without_a_store_gets_one_line(tmp_path, capsys):
    assert main(["info", str(tmp_path / "nothing")]) == 1
    assert capsys.readouterr().err.count("\n") == 1
    (tmp_path / "data.csv").touch()
    with pytest.raises(FileNotFoundError, match="is not a numpyro-lowmem store"):
        open_run(tmp_path)


def test_summary_says_which_segment_it_shows(store, capsys):
    walk(store=store).run(KEY, init_params={"a": np.ones((2, 1)), "later": np.ones(2)})
    for flags, shown in (([], "Segment 1"), ([], "later"), (["--segment", "0"], "Segment 0")):
        assert main(["summary", str(store), *flags]) == 0
        assert shown in capsys.readouterr().out
    assert main(["summary", str(store), "--segment", "2"]) == 1
