"""`solve` beside other exact solvers on one core, and its time and memory on a million states.

Needs `pip install pymdptoolbox quantecon`, and for ICU-Sepsis, `pip install --no-deps icu-sepsis`.
"""

import contextlib
import functools
import importlib.util
import io
import os
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from common import isolated, peak_megabytes, show
from scipy import optimize, sparse

import lcmdp_jax as lc

Model = dict[str, Any]


def grid_world(side: int, horizon: int) -> Model:
    """Four slippery moves on a square, with a random reward and cost."""
    states, rng = side * side, np.random.default_rng(0)
    row, column = np.divmod(np.arange(states, dtype=np.int32), side)
    turns = ((0, 1), (1, 0), (0, -1), (-1, 0))
    ahead = np.stack([(row + y).clip(0, side - 1) * side + (column + x).clip(0, side - 1) for y, x in turns], 1)
    arrivals = np.stack([np.roll(ahead, turn, 1) for turn in (0, 1, -1)], 2).ravel()
    starts = np.arange(0, len(arrivals) + 1, 3, dtype=np.int32)
    moves = sparse.csr_matrix((np.tile([0.8, 0.1, 0.1], 4 * states), arrivals, starts))
    moves.sum_duplicates()
    return _with_payoffs(moves, horizon, rng)


def random_rows(states: int, actions: int, outcomes: int, horizon: int) -> Model:
    rng = np.random.default_rng(0)
    chances = rng.dirichlet(np.ones(outcomes), states * actions).ravel()
    arrivals = (
        np.tile(np.arange(states), states * actions) if outcomes == states else rng.integers(states, size=chances.size)
    )
    moves = sparse.csr_matrix((chances, arrivals, np.arange(0, chances.size + 1, outcomes)), (states * actions, states))
    moves.sum_duplicates()
    return _with_payoffs(moves, horizon, rng)


def _with_payoffs(moves: Any, horizon: int, rng: np.random.Generator) -> Model:
    states = moves.shape[1]
    reward, cost = rng.random((2, states, moves.shape[0] // states))
    start = np.full(states, 1 / states)
    return {"transitions": moves, "reward": reward, "cost": cost, "horizon": horizon, "initial_state": start}


def sepsis() -> Model:
    """ICU-Sepsis (Choudhary, Gupta and Thomas, 2024). Our costs are the levels of its two drugs."""
    data = np.load(Path(importlib.util.find_spec("icu_sepsis").origin).parent / "envs/assets/dynamics.npz")
    moves, levels = data["tx_mat"], np.array(np.divmod(np.arange(25), 5))[:, None] / 4
    cost = levels * (np.arange(716) < 713)[:, None]
    reward = (moves * data["r_mat"]).sum(-1)
    return {"transitions": moves, "reward": reward, "cost": cost, "horizon": 20, "initial_state": data["d_0"]}


def _plain(model: Model) -> Model:
    return {name: value for name, value in model.items() if name != "cost"}


def _matrix(model: Model) -> Any:
    """Return the transitions as `[S * A, S]`: full if most entries are, which is then the faster form."""
    moves = sparse.csr_matrix(model["transitions"].reshape(model["reward"].size, -1))
    return moves.toarray() if 2 * moves.nnz > np.prod(moves.shape) else moves


def ours(model: Model) -> Callable[[], float]:
    cmdp = lc.tabular_cmdp(**model)
    return lambda: float(lc.solve(cmdp).reward)


def quantecon(model: Model) -> Callable[[], float]:
    from quantecon.markov import DiscreteDP, backward_induction

    problem = DiscreteDP(model["reward"].ravel(), _matrix(model), 1, *np.indices(model["reward"].shape).reshape(2, -1))
    return lambda: backward_induction(problem, model["horizon"])[0][0] @ model["initial_state"]


def pymdptoolbox(model: Model) -> Callable[[], float]:
    from mdptoolbox.mdp import FiniteHorizon

    moves, actions = _matrix(model), model["reward"].shape[1]
    # Its input check makes sparse matrices full, which no large model survives.
    with mock.patch("mdptoolbox.util.check"), contextlib.redirect_stdout(io.StringIO()):
        problem = FiniteHorizon(
            [moves[a::actions].copy() for a in range(actions)], model["reward"], 1, model["horizon"]
        )
    return lambda: problem.run() or problem.V[:, 0] @ model["initial_state"]


def highs(model: Model) -> Callable[[], float]:
    """The occupancy LP, by the interior-point method."""
    (states, actions), horizon = model["reward"].shape, model["horizon"]
    leave = sparse.kron(sparse.eye(horizon * states), np.ones((1, actions)))
    flow = leave - sparse.kron(sparse.eye(horizon, k=-1), sparse.csr_matrix(_matrix(model)).T)
    supply, costs = (
        np.pad(model["initial_state"], (0, (horizon - 1) * states)),
        model["cost"].reshape(-1, states * actions),
    )
    program = (
        -np.tile(model["reward"].ravel(), horizon),
        np.tile(costs, horizon),
        np.ravel(model["budget"]),
        flow,
        supply,
    )
    return lambda: -optimize.linprog(*program, method="highs-ipm").fun


def fastest(call: Callable[[], Any], repeats: int = 4) -> tuple[float, Any]:
    times = []
    while len(times) < repeats and sum(times) < 35:
        begun, result = time.perf_counter(), call()
        times.append(time.perf_counter() - begun)
    return min(times), result


def _race(name: str, model: Model, peers: list[Callable[..., Any]]) -> dict[str, Any]:
    with warnings.catch_warnings(action="ignore"):
        found = {solver.__name__: fastest(solver(model)) for solver in (ours, *peers)}
    (seconds, reward), *others = found.values()
    error = max(abs(reward / theirs - 1) for _, theirs in others)
    times = {f"{solver} s": taken for solver, (taken, _) in found.items()}
    return {"model": name, **times, "times faster": min(others)[0] / seconds, "relative difference": error}


def peers() -> None:
    models = {
        "grid, 900 states": grid_world(30, 100),
        "grid, 99,856 states": grid_world(316, 100),
        "20,000 states, 8 actions, 10 random outcomes": random_rows(20_000, 8, 10, 100),
        "full table, 500 states, 10 actions": random_rows(500, 10, 500, 100),
        "ICU-Sepsis": sepsis(),
    }
    show("No constraint", [_race(name, _plain(model), [quantecon, pymdptoolbox]) for name, model in models.items()])
    small = grid_world(20, 30)
    two = {"cost": np.stack([small["cost"], small["cost"][::-1]]), "budget": [10, 11]}
    models = {"grid, 400 states, one budget": small | {"budget": 7.5}, "the same, two budgets": small | two}
    show("With budgets", [_race(name, model, [highs]) for name, model in models.items()])


def _measure(name: str, build: Callable[[], Model], changes: Model) -> dict[str, Any]:
    model = build()
    model = model | changes if changes else _plain(model)
    if np.ndim(model.get("cost")) == 3 and np.ndim(model["budget"]) == 0:
        model["cost"] = model["cost"][0]
    building, cmdp = fastest(lambda: lc.tabular_cmdp(**model), 2)
    solving = fastest(lambda: float(lc.solve(cmdp).reward))[0]
    beyond = peak_megabytes() - 4 * np.prod(cmdp.shape) / 2**20
    return {"model": name, "construct s": building, "solve s": solving, "peak MB beyond the policy": beyond}


def scale() -> None:
    cases = [
        (f"grid, {side**2:,} states{', one budget' * bool(changes)}", functools.partial(grid_world, side, 100), changes)
        for changes in ({}, {"budget": 25})
        for side in (316, 1000)
    ]
    cases += [("ICU-Sepsis, one budget", sepsis, {"budget": 0.3}), ("ICU-Sepsis, two", sepsis, {"budget": [0.3, 0.1]})]
    show("Each in a process of its own", [isolated(_measure, *case) for case in cases])


if __name__ == "__main__":
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    for part in (peers, scale):
        if part.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            part()
