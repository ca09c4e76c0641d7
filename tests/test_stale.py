"""A study's folder never answers for other settings, and no call takes from it."""

import functools
import json
import os
import platform
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import sweep

import lcmdp_jax as lc
from lcmdp_jax.sweeps import runner

DIAL = {"transitions": np.ones((1, 2, 1)), "reward": [[0, 1]], "cost": [[0, 1]], "horizon": 2}
SHARE = 0.25


@functools.cache
def dial():
    return lc.tabular_cmdp(**DIAL, budget=0.7)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*.*") if path.name != ".lock"}


def fixed(rule):
    class Mine(lc.Uniform):
        def plan(self, task, state):
            return lc.Decision(jnp.broadcast_to(jnp.array([1 - rule(), rule()]), task.safe_policy.shape)), state

    return Mine()


class Holder:
    """An algorithm that is a plain object, with its rule in a field."""

    def __init__(self, rule):
        self.rule = rule

    def init(self, task):
        return ()

    def plan(self, task, state):
        return lc.Decision(jnp.broadcast_to(jnp.array([1 - self.rule(), self.rule()]), task.safe_policy.shape)), state

    def update(self, task, state, trajectory):
        return state


def on_host(rule):
    return fixed(lambda: jax.pure_callback(rule, jax.ShapeDtypeStruct((), np.float32), vmap_method="sequential"))


def scaled(factor):
    return factor * SHARE


@pytest.mark.parametrize(
    ("first", "edited"),
    [
        (lambda: fixed(lambda: 0.25), lambda: fixed(lambda: 0.5)),
        (lambda: Holder(functools.partial(scaled, 1)), lambda: Holder(functools.partial(scaled, 2))),
        (lambda: Holder(lambda: jnp.sin(0.5)), lambda: Holder(lambda: jnp.cos(0.5))),
        (lambda: on_host(lambda: np.float32(0.25)), lambda: on_host(lambda: np.float32(0.5))),
    ],
    ids=["method", "partial", "field", "callback"],
)
def test_an_edited_algorithm_is_refused_and_an_equal_one_resumes(first, edited, tmp_path):
    run = functools.partial(sweep, cmdp=dial(), seeds=1, episodes=3, out=tmp_path)
    saved, before = run(first()), contents(tmp_path)
    with pytest.raises(ValueError, match="holds a different study"):
        run(edited())
    assert contents(tmp_path) == before
    assert run(first()).equals(saved)


def test_a_changed_global_counts_as_an_edit(tmp_path, monkeypatch):
    run = functools.partial(sweep, fixed(lambda: scaled(1)), dial(), seeds=1, episodes=3, out=tmp_path)
    run()
    monkeypatch.setitem(globals(), "SHARE", 0.5)
    with pytest.raises(ValueError, match="the code of Mine"):
        run()


@pytest.mark.parametrize("library", [jnp, np], ids=["traced", "on the host"])
def test_an_edit_that_changes_one_late_seed_is_refused(library, tmp_path):
    def drawn(odd_seed):
        return lambda key: dial().with_limit(library.where(jax.random.key_data(key)[1] == odd_seed, 0.7001, 0.7))

    dial()
    run = functools.partial(sweep, lc.Uniform(), seeds=40, episodes=3, out=tmp_path)
    saved = run(drawn(100))
    with pytest.raises(ValueError, match=r"constraint\.limit\[\d+\] is 0\.7 there, and 0\.7001 here"):
        run(drawn(37))
    assert run(drawn(101)).equals(saved)  # an edit that changes none of these problems


def test_an_edit_that_shows_only_at_a_grid_point_is_refused(tmp_path):
    def drawn(power):
        return lambda key, scale=1.0: dial().with_limit(scale**power)

    dial()
    run = functools.partial(sweep, lc.Uniform(), seeds=1, episodes=3, grid={"scale": [0.5]}, out=tmp_path)
    run(drawn(1))
    with pytest.raises(ValueError, match=r"is 0\.5 there, and 0\.25 here"):
        run(drawn(2))


def draw_with_rounding(key):
    chances = jax.nn.softmax(jnp.exp(jax.random.normal(key, (3, 2, 3))) * 0.7 + 0.1)
    return lc.tabular_cmdp(transitions=chances, reward=chances[..., 0], cost=chances[..., 1], budget=1.9, horizon=2)


def resume_both(folder, episodes):
    for name, cmdp in (("drawn", draw_with_rounding), ("listed", draw_with_rounding(jax.random.key(0)))):
        sweep(fixed(lambda: 0.25), cmdp, seeds=24, episodes=episodes, out=Path(folder, name))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the instruction set is x86's")
def test_a_study_resumes_on_hardware_that_rounds_differently(tmp_path):
    command = [sys.executable, "-c", "import sys, test_stale; test_stale.resume_both(sys.argv[1], 3)", tmp_path]
    older = os.environ | {"XLA_FLAGS": "--xla_cpu_max_isa=SSE4_2", "JAX_PLATFORMS": "cpu"}
    subprocess.run(command, cwd=Path(__file__).parent, env=older, check=True)
    before = {name: lc.load_results(tmp_path / name) for name in ("drawn", "listed")}
    resume_both(tmp_path, 6)
    for name, saved in before.items():
        assert lc.load_results(tmp_path / name).regret.sel(episode=saved.episode).equals(saved.regret)


def test_a_narrower_call_takes_nothing_from_the_results(tmp_path):
    run = functools.partial(sweep, lc.Uniform(), dial(), out=tmp_path)
    whole = run(seeds=3, episodes=30, record="all", policies=True)
    for narrower in ({"seeds": 3, "episodes": 30}, {"seeds": [1], "episodes": 30}, {"seeds": 3, "episodes": 11}):
        assert "final_policy" not in run(**narrower)
        assert lc.load_results(tmp_path).equals(whole)
    assert run(seeds=[7], episodes=30).seed.values.tolist() == [7]
    wider = lc.load_results(tmp_path)
    assert wider.seed.values.tolist() == [0, 1, 2, 7]
    assert wider.sel(seed=whole.seed).equals(whole)


def test_an_interrupted_extension_is_not_taken_for_finished(tmp_path, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    run = functools.partial(sweep, lc.Uniform(), dial(), seeds=3, out=tmp_path)
    short = run(episodes=10)
    with monkeypatch.context() as patch:
        patch.setattr(runner.Runner, "_chunk", interrupt)
        with pytest.raises(KeyboardInterrupt):
            run(episodes=20)
    with pytest.raises(ValueError, match="has not finished its extension to 3 seeds and 20 episodes"):
        lc.load_results(tmp_path)
    assert lc.load_results(tmp_path / "results.nc").equals(short)
    assert run(episodes=20).equals(lc.load_results(tmp_path))


def test_damage_to_any_file_but_the_manifest_is_mended(tmp_path):
    run = functools.partial(sweep, lc.Uniform(), dial(), seeds=3, episodes=10, out=tmp_path)
    right = run()
    for path in [*tmp_path.rglob("*.npz"), tmp_path / "results.nc"]:
        whole = bytearray(path.read_bytes())
        entry = whole.find(b"PK\x01\x02")
        whole[entry + 33 if entry > 0 else whole.index(right.regret.values.tobytes())] ^= 64
        path.write_bytes(whole)
        assert run().equals(right)
        assert lc.load_results(tmp_path).equals(right)


@pytest.mark.parametrize(
    "manifest", [[], 3, {"format_version": 2}, {"format_version": 1, "settings": {"algorithms": {}}, "batches": [4]}]
)
def test_a_manifest_of_the_wrong_shape_is_named(manifest, tmp_path):
    (tmp_path / "study.json").write_text(json.dumps(manifest))
    with pytest.raises(ValueError, match=r"study\.json is damaged \(.* must be"):
        sweep(lc.Uniform(), dial(), seeds=1, episodes=1, out=tmp_path)
