import errno
import functools
import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import reference
from reference import sweep

import lcmdp_jax as lc
from lcmdp_jax.sweeps import runner
from lcmdp_jax.sweeps.store import open_store

LONG = {"seeds": 2, "episodes": 1_000_000}
WORKER = f"""
import signal, sys, lcmdp_jax as lc, reference, test_resume
from lcmdp_jax.sweeps import runner
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts by ignoring it
runner._SAVE_SECONDS = runner._CHUNK_SECONDS = 0.02
reference.sweep(lc.OPSE(), test_resume.problem(), out=sys.argv[1], **{LONG})
"""


@functools.cache
def problem(seed=0):
    return lc.tabular_cmdp(**reference.table(seed, states=3, actions=2, horizon=2))


@functools.cache
def uninterrupted():
    return sweep(lc.OPSE(), problem(), **LONG)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*.*") if path.name != ".lock"}


@pytest.mark.parametrize("interruption", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_study_resumes_exactly(interruption, tmp_path):
    with subprocess.Popen([sys.executable, "-c", WORKER, tmp_path], cwd=Path(__file__).parent) as worker:
        while worker.poll() is None and not list(tmp_path.glob("tiles/*.npz")):
            time.sleep(0.005)
        worker.send_signal(interruption)
    assert list(tmp_path.glob("tiles/*.npz"))
    assert not (tmp_path / "results.nc").exists()
    resumed = sweep(lc.OPSE(), problem(), out=tmp_path, **LONG)
    assert resumed.identical(uninterrupted())
    assert lc.load_results(tmp_path).identical(resumed)


def test_a_full_disk_and_a_damaged_tile_lose_nothing(tmp_path, monkeypatch):
    def full(file, **arrays):
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    sweep(lc.OPSE(), problem(), seeds=2, episodes=100, out=tmp_path)
    before = contents(tmp_path / "tiles")
    with monkeypatch.context() as patch:
        patch.setattr(np, "savez", full)
        with pytest.raises(OSError, match="No space"):
            sweep(lc.OPSE(), problem(), seeds=2, episodes=300, out=tmp_path)
    assert contents(tmp_path / "tiles") == before
    min(before).write_bytes(before[min(before)][:500])
    assert sweep(lc.OPSE(), problem(), seeds=2, episodes=300, out=tmp_path).equals(
        sweep(lc.OPSE(), problem(), seeds=2, episodes=300)
    )


def test_a_study_is_extended_and_nothing_is_run_twice(tmp_path, monkeypatch):
    small = sweep(lc.OPSE(), problem(), seeds=2, episodes=111, out=tmp_path)
    large = sweep(lc.OPSE(), problem(), seeds=4, episodes=500, out=tmp_path)
    assert large.equals(sweep(lc.OPSE(), problem(), seeds=4, episodes=500))
    monkeypatch.delattr(runner.Runner, "_chunk")
    assert sweep(lc.OPSE(), problem(), seeds=2, episodes=111, out=tmp_path).equals(small)
    assert lc.load_results(tmp_path).equals(large)
    with pytest.raises(ValueError, match="kept no record of episode 333"):
        sweep(lc.OPSE(), problem(), seeds=2, episodes=333, out=tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"algorithm": lc.Ghosh2022(c=3)}, "its algorithms Ghosh2022 c is None, and this call's is 3"),
        ({"grid": {"c": [1]}}, "its grid is"),
        ({"cmdp": 1}, "its problem is"),
        ({"episodes": 60}, "planned_episodes=50"),
    ],
)
def test_another_study_is_refused_and_nothing_changes(changes, message, tmp_path):
    def run(algorithm, cmdp, **options):
        return sweep(algorithm, problem(cmdp), seeds=1, out=tmp_path, **options)

    first = {"algorithm": lc.Ghosh2022(), "cmdp": 0, "episodes": 50}
    run(**first)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=message):
        run(**first | changes)
    assert contents(tmp_path) == before


def test_a_second_writer_and_a_newer_format_are_refused(tmp_path):
    with open_store(tmp_path), pytest.raises(ValueError, match="another sweep is writing"):
        sweep(lc.OPSE(), problem(), seeds=1, episodes=5, out=tmp_path)
    (tmp_path / "study.json").write_text(json.dumps({"format_version": 3}))
    with pytest.raises(ValueError, match="upgrade lcmdp_jax"):
        sweep(lc.OPSE(), problem(), seeds=1, episodes=5, out=tmp_path)


def test_a_learner_whose_state_has_changed_is_refused_and_nothing_is_lost(tmp_path):
    class Mine(lc.Uniform):
        pass

    sweep(Mine(), problem(), seeds=1, episodes=10, out=tmp_path)
    before = contents(tmp_path / "tiles")

    class Mine(lc.Uniform):
        def init(self, task):
            return {"visits": np.zeros(3)}

    with pytest.raises(ValueError, match="the code of Mine"):
        sweep(Mine(), problem(), seeds=1, episodes=20, out=tmp_path)
    assert contents(tmp_path / "tiles") == before
