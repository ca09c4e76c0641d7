"""Several constraints: the safety, regret and cost of `BernsteinOPSE()`, and its search beside optax's Adam."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from common import show, sweep, timed_sweep

import lcmdp_jax as lc

EPISODES = 10_000
FAMILIES = {
    "tabular": functools.partial(lc.envs.random_tabular, density=0.4, fraction=0.8),
    "linear": functools.partial(lc.envs.random_linear, states=20, fraction=0.8),
}


class Adam(lc.Search):
    """The aim and the stopping rule of `DualSteps`, with Adam's steps."""

    rate: float

    handles_several_constraints = True

    def init(self, threshold: jax.Array) -> Any:
        return jnp.zeros_like(threshold), optax.adam(1.0).init(threshold), jnp.zeros(())

    def attempt(self, evaluate: Any, goal: lc.Goal, state: Any) -> Any:
        trial = evaluate(state[0])
        margins = trial.utility - goal.threshold
        step, memory = optax.adam(1.0).update(margins - 0.3 / jnp.sqrt(goal.episode + 1.0), state[1])
        certified, multipliers = (margins >= 0).all(), jnp.clip(state[0] + self.rate * step, 0, goal.lambda_max)
        return (
            trial,
            (multipliers, memory, jnp.where(certified, 15, jnp.maximum(state[2] - 1, 0))),
            certified | (state[2] < 1),
        )


def share_of_always_safe(data: Any, problems: list[lc.CMDP]) -> float:
    gaps = [lc.solve(cmdp).reward - lc.evaluate(cmdp, cmdp.safe_policy).reward for cmdp in problems]
    return float(data.regret[..., -1].mean() / (EPISODES * float(jnp.stack(gaps).mean())))


rows = []
for name, draw in FAMILIES.items():
    for constraints in (1, 2, 3, 5):
        problems = [draw(jax.random.key(seed), constraints=constraints) for seed in range(32)]
        data, microseconds = timed_sweep(lc.BernsteinOPSE(), problems, seeds=64, episodes=EPISODES, record=[])
        single = microseconds if constraints == 1 else single  # noqa: F821
        rows.append(
            {
                "family": name,
                "M": constraints,
                "unsafe runs": int((data.unsafe_episodes > 0).sum()),
                "regret over AlwaysSafe's": share_of_always_safe(data, problems),
                "time over M = 1": microseconds / single,
            }
        )
show("2,048 runs on 32 instances, 10,000 episodes", rows)

problems = [FAMILIES["tabular"](jax.random.key(seed), constraints=5) for seed in range(32)]
searches = {"DualSteps()": lc.DualSteps()} | {f"Adam at {rate}": Adam(rate=rate) for rate in (0.001, 0.01, 0.1)}
runs = {
    name: sweep(lc.BernsteinOPSE(search=search), problems, seeds=2, episodes=EPISODES)
    for name, search in searches.items()
}
show(
    "Tabular, M = 5",
    [{"search": name, "regret over AlwaysSafe's": share_of_always_safe(data, problems)} for name, data in runs.items()],
)
