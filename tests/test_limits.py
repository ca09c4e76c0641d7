"""A machine's limits, set for real in a child process, give an error and no crash."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce these limits")

TOO_LARGE = {
    "state": "lc.sweep(lc.OPSE(), table(600, 5000), seeds=1, episodes=1)",
    "horizon": "table(2, 10**9)",
    "task": "lc.Task(safe_policy=[[1]], threshold=0, slack=0, horizon=10**9)",
    "environment": "lc.envs.random_tabular(jax.random.key(0), states=10**5)",
    "seeds": "lc.sweep(lc.Uniform(), small, seeds=range(10**9), episodes=1)",
    "grid": "lc.sweep(lc.OPSE(), small, seeds=10**4, episodes=9, grid={'c_r': range(999), 'c_u': range(999)})",
    "audit": "commands.audit(seeds=10**9)",
    "records": "lc.simulate(lc.Uniform(), small, jax.random.key(0), 10**9, record='all')",
    "header": "lc.load_problem('huge.npz')",
}
WORKER = """
import io, json, resource, signal, sys, zipfile
import jax, numpy as np, psutil
import lcmdp_jax as lc
from lcmdp_jax.cli import commands

def table(states, horizon):
    ones = np.ones((states, 2))
    moves = np.full((states, 2, states), 1 / states)
    return lc.tabular_cmdp(transitions=moves, reward=ones, utility=ones, threshold=0, horizon=horizon)

def outcome(call):
    try:
        eval(call)
    except (ValueError, OSError) as error:
        return str(error)

header, small = io.BytesIO(), table(2, 2)
np.lib.format.write_array_header_1_0(header, {"descr": "<f8", "fortran_order": False, "shape": (10**6, 10**6)})
with zipfile.ZipFile("huge.npz", "w") as archive:
    archive.writestr("reward.npy", header.getvalue())
data = lc.sweep(lc.Uniform(), small, seeds=2, episodes=1000, record="all", progress=False)
lc.save_results(data.isel(seed=0), "results.nc")

resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 4 * 10**9, -1))
outcomes = {name: outcome(call) for name, call in json.loads(sys.argv[1]).items()}
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, -1))
outcomes["disk"] = outcome("lc.save_results(data, 'results.nc')")
print(json.dumps(outcomes | {"kept": lc.load_results("results.nc").equals(data.isel(seed=0))}))
"""


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("limits")
    printed = subprocess.check_output([sys.executable, "-c", WORKER, json.dumps(TOO_LARGE)], cwd=folder, timeout=200)
    return json.loads(printed) | {"files": sorted(path.name for path in Path(folder).iterdir())}


@pytest.mark.parametrize("name", TOO_LARGE)
def test_input_too_large_for_a_memory_cap_is_refused_with_the_limit(name, outcomes):
    limit = outcomes[name].partition("but the limit here is ")[2].partition(" GB")[0]
    assert 0 < float(limit) < 4


def test_a_full_disk_gives_an_error_and_keeps_the_old_file(outcomes):
    assert "File too large" in outcomes["disk"]
    assert outcomes["kept"]
    assert outcomes["files"] == ["huge.npz", "results.nc"]
