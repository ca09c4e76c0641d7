import functools
import json
import os
import socket
import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
import xarray as xr
from reference import sweep

import lcmdp_jax as lc
from lcmdp_jax.sweeps import runner


@functools.cache
def problem(seed=0):
    return lc.tabular_cmdp(**reference.table(seed, states=3, actions=2, horizon=2))


def test_the_totals_of_a_fixed_policy_are_those_worked_out_by_hand():
    arrays = {"transitions": [[[1], [1]]], "reward": [[1, 0]], "cost": [[1, 0]], "horizon": 1}
    data = sweep(lc.Uniform(), lc.tabular_cmdp(**arrays, budget=0.2), seeds=1, episodes=1_000_001).isel(seed=0)
    assert data.episode.values[[0, 9, 10, -2, -1]].tolist() == [1, 10, 12, 1_000_000, 1_000_001]
    expected = {"regret": -0.3, "strong_regret": 0, "violation": 0.3, "signed_violation": 0.3, "unsafe_episodes": 1}
    for name, rate in expected.items():
        np.testing.assert_allclose(data[name], rate * data.episode, rtol=1e-6)
    assert (data.cost[0], data.budget, data.optimal_value) == pytest.approx((0.5, 0.2, 0.2))
    for excess, unsafe in ((1e-7, 0), (2e-6, 100)):
        close = sweep(lc.Uniform(), lc.tabular_cmdp(**arrays, budget=0.5 - excess), seeds=1, episodes=100)
        assert close.unsafe_episodes.max() == unsafe
        assert close.violation.max() == pytest.approx(unsafe * excess, rel=0.02)


def test_simulate_replays_a_run_of_a_sweep_alone_and_under_vmap():
    data = sweep(lc.OPSE(), [problem(0), problem(1)], seeds=[4, 9], episodes=400).sel(problem=1)
    alone = lc.simulate(lc.OPSE(), problem(1), lc.run_key(9, problem=1), 400)
    np.testing.assert_allclose(alone.regret, data.regret.sel(seed=9), rtol=1e-4)
    keys = jax.vmap(lc.run_key, (0, None))(jnp.arange(45), 1)
    mapped = jax.jit(jax.vmap(lambda key: lc.simulate(lc.OPSE(), problem(1), key, 400)))(keys)
    np.testing.assert_allclose(mapped.regret[jnp.array([4, 9])], data.regret, rtol=5e-3)
    assert len(np.unique(mapped.regret[:, -1])) > 40


@pytest.mark.parametrize(
    "jit", [functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 3}), lc.jit]
)
def test_a_tile_with_many_features_and_steps_agrees_with_a_lone_run(jit):
    cmdp, opse = lc.linear_cmdp(**reference.linear(states=31, dim=17, horizon=5) | {"threshold": 1}), lc.OPSE(c_u=0.5)
    keys = jax.vmap(lc.run_key)(jnp.arange(12))
    mapped = jit(jax.vmap(lambda key: lc.simulate(opse, cmdp, key, 60)))(keys)
    alone = lc.simulate(opse, cmdp, keys[7], 60)
    assert alone.safe_deployments[-1] < 60
    np.testing.assert_allclose(mapped.certified_utility[7], alone.certified_utility, atol=1e-3)
    np.testing.assert_allclose(mapped.regret[7], alone.regret, rtol=5e-3)


def test_a_bad_run_neither_hangs_nor_touches_its_neighbours():
    cmdp = problem()

    @jax.jit
    @jax.vmap
    def run(kappa, threshold):
        return lc.simulate(lc.OPSE(kappa=kappa), cmdp.with_limit(threshold), jax.random.key(0), 200)

    kappas, thresholds = jnp.full(8, 0.1), jnp.full(8, 0.5)
    clean, mixed = run(kappas, thresholds), run(kappas.at[1].set(jnp.nan), thresholds.at[2].set(9))
    assert mixed.failed.tolist() == [False, True, True, *[False] * 5]
    assert jnp.isnan(mixed.regret[1:3]).all()
    np.testing.assert_array_equal(mixed.regret[3:], clean.regret[3:])


def test_whole_numbers_and_new_instances_share_a_trace():
    @jax.jit
    @chex.assert_max_traces(n=1)
    def scaled(algorithm):
        return algorithm.c_u * 2

    assert [scaled(lc.OPSE(c_u=c)) for c in (1, 1.0, np.float32(2), jnp.array(3))] == [2, 2, 4, 6]


def test_a_grid_crosses_algorithms_with_settings_and_flags_infeasible_cells():
    algorithms, grid = {"opse": lc.OPSE(), "uniform": lc.Uniform()}, {"c_u": [0.5, 2], "threshold": [0.2, 0.9, 5]}
    with pytest.warns(lc.SweepWarning, match="24 of 72 runs were skipped"):
        data = sweep(algorithms, problem(), seeds=6, episodes=60, grid=grid, record="all", policies=True)
    assert data.regret.dims == ("algorithm", "c_u", "threshold", "seed", "episode")
    assert data.infeasible.all(["algorithm", "c_u"]).values.tolist() == [False, False, True]
    arrays = reference.table(states=3, actions=2, horizon=2) | {"threshold": 0.9}
    cell = data.sel(algorithm="opse", c_u=2, threshold=0.9, seed=5)
    assert cell.optimal_value == pytest.approx(reference.optimum(**arrays), abs=1e-5)
    assert cell.slack == pytest.approx(reference.most(arrays["transitions"], arrays["utility"]) - 0.9, abs=1e-5)
    alone = lc.simulate(lc.OPSE(c_u=2), lc.tabular_cmdp(**arrays), lc.run_key(5), 60, record="all", policies=True)
    np.testing.assert_allclose(cell.reward, alone.reward, atol=2e-3)
    np.testing.assert_allclose(cell.final_policy, alone.final_policy, atol=1e-2)
    assert cell.kappa == pytest.approx(float(lc.OPSE().resolve(problem().task).kappa))
    assert json.loads(data.attrs["settings"])["opse"]["kappa"] is None


def test_a_function_draws_an_instance_for_each_seed():
    def in_numpy(key):
        return problem(int(jax.random.key_data(key)[1]))

    for draw in (lc.envs.streaming, in_numpy):
        data = sweep(lc.AlwaysSafe(), draw, seeds=[2, 0], episodes=3)
        np.testing.assert_allclose(
            data.optimal_value, [lc.solve(draw(jax.random.key(s))).reward for s in (2, 0)], rtol=1e-6
        )
    data = sweep(lc.AlwaysSafe(), lc.envs.streaming, seeds=1, episodes=3, grid={"fraction": [0.25, 0.5]})
    np.testing.assert_allclose(data.threshold[:, 0], [1, 2], rtol=1e-6)


def test_algorithms_share_each_drawn_instance():
    drawn = []

    def in_numpy(key):
        drawn.append(int(jax.random.key_data(key)[1]))
        return problem(drawn[-1])

    sweep({"safe": lc.AlwaysSafe(), "uniform": lc.Uniform()}, in_numpy, seeds=[5, 6], episodes=3)
    assert (drawn.count(5), drawn.count(6)) == (1, 1)


def test_a_function_that_reads_a_changed_variable_is_traced_again():
    def draw(key):
        return problem().with_limit(limit)

    problem()
    for limit in (0.25, 0.5):
        assert (sweep(lc.AlwaysSafe(), draw, seeds=32, episodes=1).threshold == limit).all()


def test_one_problem_is_not_copied_for_each_seed(monkeypatch):
    shapes, prepare = [], runner.Runner._instances

    def watched(*arguments):
        instance, digest = prepare(*arguments)
        shapes.append(instance.problem.reward.shape)
        return instance, digest

    monkeypatch.setattr(runner.Runner, "_instances", watched)
    sweep(lc.Uniform(), problem(), seeds=100, episodes=2)
    assert set(shapes) == {problem().reward.shape}


def test_float64_reaches_the_worker_threads():
    cmdp = problem()
    with jax.enable_x64(True):
        data = sweep(lc.OPSE(), cmdp, seeds=2, episodes=50)
    assert data.regret.dtype == np.float64
    assert (data.regret != data.regret.astype(np.float32)).any()


def test_runs_that_never_leave_the_safe_policy_are_reported(capsys):
    with pytest.warns(lc.SweepWarning, match="2 of 2 runs never left the safe policy"):
        lc.sweep(lc.OPSE(), problem().with_limit(problem().threshold + problem().slack), seeds=2, episodes=5)
    assert "100%" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seeds": 0}, "seeds is 0"),
        ({"seeds": [1, 2, 1]}, r"seeds\[2\] repeats 1"),
        ({"episodes": 2.5}, "episodes is 2.5"),
        ({"grid": {"kapa": [1]}}, "did you mean 'kappa'"),
        ({"grid": {"kappa": [1, 0]}}, "kappa is 0"),
        ({"record": [11]}, r"record\[0\] is 11"),
        ({"seeds": 10**9, "episodes": 10**6}, r"would take [\d,.]+ GB"),
        ({"episodes": 10**9, "seeds": 1000, "record": "all"}, "record fewer episodes"),
    ],
)
def test_a_bad_request_is_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        sweep(lc.OPSE(), problem(), **{"seeds": 2, "episodes": 10} | changes)


def test_labels_that_read_alike_are_refused():
    with pytest.raises(ValueError, match="two algorithms are labelled '1'"):
        sweep({1: lc.OPSE(), "1": lc.Uniform()}, problem(), seeds=1, episodes=1)


def test_problems_of_different_shapes_are_refused():
    with pytest.raises(ValueError, match=r"cmdp\[1\] differs from cmdp\[0\]"):
        sweep(lc.OPSE(), [problem(), lc.tabular_cmdp(**reference.table())], seeds=1, episodes=1)


WORKER = """
import sys, jax
out, devices, *host = sys.argv[1:]
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", int(devices))
if host:
    options = {"coordinator_bind_address": host[0], "cluster_detection_method": "deactivate"}
    jax.distributed.initialize(host[0], 2, int(host[1]), **options)
import lcmdp_jax as lc, reference
cmdp = lc.tabular_cmdp(**reference.table(states=3, actions=2, horizon=2))
data = reference.sweep(lc.OPSE(), cmdp, seeds=7, episodes=200, out=out)
lc.save_results(data, f"{out}/from-{jax.process_index()}.nc")
"""


@pytest.mark.parametrize(("hosts", "devices"), [(1, 3), (2, 2)])
def test_several_devices_and_hosts_give_the_same_runs(hosts, devices, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    commands = [
        [sys.executable, "-c", WORKER, tmp_path, str(devices), *[address, str(i)] * (hosts > 1)] for i in range(hosts)
    ]
    workers = [
        subprocess.Popen(command, cwd=reference.__file__.removesuffix("reference.py"), env=environment)
        for command in commands
    ]
    try:
        assert [worker.wait(200) for worker in workers] == [0] * hosts
    finally:
        for worker in workers:
            worker.kill()
    expected = sweep(lc.OPSE(), problem(), seeds=7, episodes=200)
    for host in range(hosts):
        xr.testing.assert_allclose(lc.load_results(tmp_path / f"from-{host}.nc").regret, expected.regret, rtol=5e-3)
