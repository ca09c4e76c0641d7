"""Speed and memory through every interface. Each case runs in a fresh process, so compilation and memory are its own.

    python experiments/benchmark.py [algorithms] [shapes] [runs] [commands] [limit]

`runs` and `commands` use every core, and the rest one. On a machine with a GPU, everything runs there; to find from how
many runs it wins, repeat `runs` with `JAX_PLATFORMS=cpu`. Linux only.
"""

import functools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from common import isolated, peak_megabytes, show, sweep

import lcmdp_jax as lc
from lcmdp_jax.contract.preparation import for_episodes

TABULAR, LINEAR = (5, 3, 0, 4), (100, 3, 5, 4)
ALGORITHMS = "OPSE BernsteinOPSE Ghosh2024 Ghosh2022 DOPE DOPEPlus NCSLSVI OPLBSP Uniform AlwaysSafe".split()  # noqa: SIM905
OWN_PROBLEMS = {"NCSLSVI": "star", "OPLBSP": "linear_bandit"}


class Case(NamedTuple):
    algorithm: str = "paper"  # OPSE with the paper's constants, or an algorithm with its defaults
    through: str = "sweep"
    runs: int = 32
    shape: tuple[int, int, int, int] = TABULAR  # S, A, d (0 for a table), H
    episodes: int = 10_000
    float64: bool = False
    one_core: bool = True
    saved: bool = False

    @property
    def problem(self) -> tuple[str, dict[str, int]]:
        if self.algorithm in OWN_PROBLEMS:
            return OWN_PROBLEMS[self.algorithm], {}
        sizes = {
            name: size for name, size in zip(("states", "actions", "dim", "horizon"), self.shape, strict=True) if size
        }
        return "random_linear" if "dim" in sizes else "random_tabular", sizes


def build(case: Case) -> tuple[Any, lc.CMDP]:
    name, sizes = case.problem
    paper = lc.presets.paper("linear" if "dim" in sizes else "tabular")["opse"]
    algorithm = paper if case.algorithm == "paper" else getattr(lc, case.algorithm)()
    return algorithm, getattr(lc.envs, name)(jax.random.key(0), **sizes)


def interface(case: Case, algorithm: Any, cmdp: lc.CMDP) -> Callable[[], Any]:
    def swept() -> Any:
        with tempfile.TemporaryDirectory() as folder:
            return sweep(algorithm, cmdp, seeds=case.runs, episodes=case.episodes, out=folder if case.saved else None)

    def manual() -> Any:
        state = learner.init(task)
        for trajectory in played:
            _, state = learner.plan(task, state)
            state = learner.update(task, state, trajectory)
        return jax.block_until_ready(state)

    if case.through == "sweep":
        return swept
    if case.through == "manual":
        task, learner = cmdp.task, for_episodes(algorithm, cmdp.task, case.episodes)
        rollout, key = jax.jit(cmdp.rollout), jax.random.key_data(lc.run_key(0))
        played = [jax.device_get(rollout(task.uniform_policy(), key, episode)) for episode in range(case.episodes)]
        if case.algorithm not in OWN_PROBLEMS:  # only those learn their payoffs
            played = [lc.Trajectory(each.states, each.actions) for each in played]
        return manual
    keys, jit = jax.random.split(jax.random.key(0), case.runs), {"jax.jit": jax.jit, "lc.jit": lc.jit}[case.through]
    mapped = jit(jax.vmap(lambda key: lc.simulate(algorithm, cmdp, key, case.episodes)))
    return lambda: jax.block_until_ready(mapped(keys))


def timed(function: Callable[[], Any]) -> tuple[float, Any]:
    begun = time.perf_counter()
    result = function()
    return time.perf_counter() - begun, result


def use_one_core() -> None:
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})


def measure(case: Case) -> dict[str, Any]:
    if case.one_core:
        use_one_core()
    with jax.enable_x64(case.float64):
        algorithm, cmdp = build(case)
        run = interface(case, algorithm, cmdp)
        # A sweep compiles the same program for any number of episodes.
        warm_up = interface(case._replace(episodes=1), algorithm, cmdp) if case.through == "sweep" else run
        (cold, _), (warm, _), (elapsed, result) = timed(warm_up), timed(warm_up), timed(run)
        if elapsed < 1:  # one pause of the garbage collector would distort it
            elapsed = min(elapsed, timed(run)[0], timed(run)[0])
    return {
        "compile s": max(cold - warm, 0),
        "µs per episode": elapsed * 1e6 / (case.runs * case.episodes),
        "peak MB": peak_megabytes(),
        "passes": float(result.attempts[:, -1].mean()) / case.episodes if case.through == "sweep" else np.nan,
    }


def command_seconds(folder: str, *arguments: str) -> float:
    """Time a whole command. Its compilation cache is in `folder`."""
    line, environment = [sys.executable, "-m", "lcmdp_jax", *arguments], {"JAX_COMPILATION_CACHE_DIR": folder}
    return timed(
        lambda: subprocess.run(line, cwd=folder, env=os.environ | environment, capture_output=True, check=True)
    )[0]


def study_seconds(case: Case) -> float:
    use_one_core()
    name, sizes = case.problem
    problem = ", ".join(f"{key} = {json.dumps(value)}" for key, value in {"name": name, "key": 0, **sizes}.items())
    with tempfile.TemporaryDirectory() as folder:
        text = (
            f"seeds = {case.runs}\nepisodes = {case.episodes}\nproblem = {{{problem}}}\n[algorithms.{case.algorithm}]"
        )
        Path(folder, "study.toml").write_text(text, encoding="utf-8")
        return command_seconds(folder, "run", "study.toml")


def algorithms() -> None:
    rows = []
    for name, shape in [("OPSE", LINEAR), *((name, TABULAR) for name in ALGORITHMS)]:
        case = Case(name, runs=128, shape=shape, episodes=3000)
        swept, mapped = (isolated(measure, case._replace(through=through)) for through in ("sweep", "jax.jit"))
        manual = isolated(measure, case._replace(through="manual", runs=1))
        rows.append(
            {
                "algorithm": name,
                "problem": case.problem[0],
                "compile s": swept["compile s"],
                "sweep µs": swept["µs per episode"],
                "vmap µs": mapped["µs per episode"],
                "manual µs": manual["µs per episode"],
                "lcmdp run s": isolated(study_seconds, case),
            }
        )
    show(f"128 runs of 3,000 episodes on one core, JAX {jax.__version__}", rows)


def operations(states: int, actions: int, dim: int, horizon: int) -> int:
    """Count the floating-point operations of an OPSE episode with one backward pass. exp and log count as 20 each."""
    pairs = actions * (1 + (horizon - 1) * states)  # the first step needs only the start
    looking_ahead = max(pairs - actions * states, 0)  # and the last needs no P V
    # Five expectations: three for the learner, and two to score its policy.
    expectations = 5 * 2 * (looking_ahead * dim + (horizon - 1) * dim * states if dim else looking_ahead * states)
    bonus = pairs * (3 if not dim else 2 * dim * dim + 2 * dim + 1 if dim < 7 else 2 * dim + 6)
    update = 9 * (horizon - 1) * states * dim + 11 * horizon * dim * dim if dim else 2 * horizon
    return expectations + bonus + pairs * (20 + 32) + pairs // actions * 24 + update


def shapes() -> None:
    sizes = [TABULAR, (50, 3, 0, 4), (7, 2, 0, 10), (7, 20, 0, 10), (7, 2, 0, 100), (5, 20, 2, 1)]
    sizes += [(53, 3, 7, 3), (53, 3, 64, 3), LINEAR, (1000, 3, 5, 4), (10_000, 3, 5, 4)]
    cases = [Case(shape=shape, episodes=min(3 * 10**9 // operations(*shape), 10_000)) for shape in sizes]
    for shape in (TABULAR, LINEAR):
        changes = ({"runs": 1}, {"float64": True}, {"through": "jax.jit"}, {"through": "lc.jit"})
        cases += [Case(shape=shape)._replace(**change) for change in changes]
    rows = []
    for case in cases:
        found, (states, actions, dim, horizon) = isolated(measure, case), case.shape
        variant = "one run" if case.runs == 1 else "float64" if case.float64 else f"vmap under {case.through}"
        speed = operations(*case.shape) * found.pop("passes") / found["µs per episode"] / 1000
        rows.append(
            {"S, A, d, H": f"{states}, {actions}, {dim or 'table'}, {horizon}"}
            | {"variant": variant.replace("vmap under sweep", ""), "episodes": case.episodes}
            | found
            | {"GFLOP/s": speed}
        )
    show(f"OPSE, 32 runs on one core, JAX {jax.__version__}", rows)


def runs() -> None:
    cases = [Case(runs=1000), *(Case(runs=count, one_core=False) for count in (1, 32, 1000, 4096, 65_536))]
    cases += [Case(runs=1000, one_core=False, saved=True)]
    cases += [Case(runs=count, shape=LINEAR, one_core=False) for count in (32, 256)]
    cases += [Case(runs=4096, shape=LINEAR, episodes=length, one_core=False) for length in (100, 1000)]
    rows = []
    for case in cases:
        task = ("linear" if case.shape == LINEAR else "tabular") + ", one core" * case.one_core + ", saved" * case.saved
        found = {name: figure for name, figure in isolated(measure, case).items() if name != "passes"}
        rows.append({"task": task, "runs": case.runs, "episodes": case.episodes} | found)
    show(f"OPSE on every core, JAX {jax.__version__}", rows)


def commands() -> None:
    lines = {"lcmdp --help": "--help", "lcmdp reproduce": "reproduce", "lcmdp reproduce, again": "reproduce"}
    with tempfile.TemporaryDirectory() as folder:
        rows = [{"command": name, "seconds": command_seconds(folder, argument)} for name, argument in lines.items()]
    show(f"The command line, JAX {jax.__version__}", rows)


def own_learner_seconds(name: str, runs: int) -> tuple[float, float]:
    """Time the learner in docs/extending.md, and then Ghosh2022, which also makes one backward pass an episode."""
    use_one_core()
    page, names = (Path(__file__).parents[1] / "docs" / "extending.md").read_text("utf-8"), {}
    exec(page.split("```python")[1].split("```")[0], names)
    cmdp = getattr(lc.envs, name)(jax.random.key(0))
    calls = [
        functools.partial(sweep, each, cmdp, seeds=runs, episodes=10_000)
        for each in (names["NoisyValues"](), lc.Ghosh2022())
    ]
    return tuple(min(timed(call)[0] for _ in range(4)) for call in calls)


def own() -> None:
    rows = []
    for name, count in (("random_tabular", 256), ("streaming", 256), ("random_linear", 32)):
        mine, built_in = isolated(own_learner_seconds, name, count)
        rows.append({"problem": name, "runs": count, "time over Ghosh2022's": mine / built_in})
    show(f"A learner from the docs, 10,000 episodes on one core, JAX {jax.__version__}", rows)


def peak_operations_per_second() -> float:
    use_one_core()
    matrix, square = jax.numpy.ones((2048, 2048)), jax.jit(lambda x: x @ x)
    return 2 * 2048**3 / min(timed(lambda: square(matrix).block_until_ready())[0] for _ in range(4))


def limit() -> None:
    peak, rows = isolated(peak_operations_per_second), []
    for name, case in {"tabular": Case(runs=1000), "linear": Case(runs=64, shape=LINEAR)}.items():
        least, taken = operations(*case.shape) / peak * 1e6, isolated(measure, case)["µs per episode"]
        rows.append(
            {"task": name, "operations": operations(*case.shape), "µs at that rate": least}
            | {"µs measured": taken, "times the limit": taken / least}
        )
    show(f"Against a matrix product on one core, which reaches {peak / 1e9:.0f} GFLOP/s", rows)


if __name__ == "__main__":
    for part in (algorithms, own, shapes, runs, commands, limit):
        if part.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            part()
