"""Why a simple variance-aware certificate fails on linear problems: rounding, or the certificate itself?

The simple one uses the variance at (s, a), and `beta^2` in place of the leverage. It is run on this library's
estimator, and on the textbook one: a Sherman-Morrison inverse times sums of features.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from common import show, sweep
from jax import Array

import lcmdp_jax as lc
from lcmdp_jax.algorithms.softmax import LearnerState, Values
from lcmdp_jax.core.horizon import Step
from lcmdp_jax.core.numerics import indicator, softmax_policy
from lcmdp_jax.core.products import inner
from lcmdp_jax.estimators import Stage
from lcmdp_jax.estimators.ridge import RidgeStage
from lcmdp_jax.estimators.stage import known_payoffs


class Simple(lc.BernsteinOPSE):
    """The penalty `z sd beta + c span beta^2`."""

    def regress(self, stage: Stage, following: Values) -> Values:
        return following

    def backup(self, stage: Stage, fits: Values, multiplier: Array) -> tuple[Array, Values]:
        def lower(values: Array, z: Any, c: Any) -> tuple[Array, Array]:
            low, span = values.min(), jnp.ptp(values)
            mean, square = (stage.predict(stage.fit((values - low) ** power)) for power in (1, 2))
            deviation = jnp.sqrt(jnp.maximum(square - mean**2, 0))
            penalty = jnp.minimum(z * deviation * stage.bonus + c * span * stage.bonus**2, span)
            return low + jnp.clip(mean - penalty, 0, span), penalty

        next_safety, penalty = lower(fits.safety, self.z, self.c)
        q_safety, q_reward = stage.safety + next_safety, stage.reward - lower(-fits.reward, 1, 1)[0] + 0.3 * penalty
        policy, entropy = softmax_policy(q_reward + multiplier * q_safety, self.kappa)
        return policy, Values((policy * q_reward).sum(-1) + self.kappa * entropy, (policy * q_safety).sum(-1))


class ShermanMorrison(NamedTuple):
    inverse: Array
    sums: Array

    def update(self, task: lc.Task, seen: lc.Trajectory) -> "ShermanMorrison":
        x = task.features[seen.states[:-1], seen.actions]
        y = jax.vmap(inner)(self.inverse, x)
        inverse = self.inverse - y[:, :, None] * y[:, None] / (1 + (x * y).sum(-1))[:, None, None]
        return ShermanMorrison(inverse, self.sums + x[:, :, None] * indicator(seen.states[1:], (task.states,))[:, None])

    def at(self, task: lc.Task, step: Step) -> RidgeStage:
        features, inverse = step.take_states(task.features), step.take_step(self.inverse)
        bonus = jnp.sqrt((inner(features, inverse) * features).sum(-1))
        mu = None if step.is_last else inner(inverse, step.take_step(self.sums).T)
        reward, safety = known_payoffs(task, step)
        tables = {"reward": reward, "safety": safety, "constraint": task.constraint, "features": features}
        return RidgeStage(step=step, bonus=bonus, leverage=bonus**2, mu=mu, **tables)


class SimpleOnTextbook(Simple):
    def init(self, task: lc.Task) -> LearnerState:
        inverse = jnp.tile(jnp.eye(task.dim) / task.ridge, (task.horizon, 1, 1))
        return (
            super()
            .init(task)
            ._replace(estimator=ShermanMorrison(inverse, jnp.zeros((task.horizon, task.dim, task.states))))
        )


SIMPLE = {"z": 4, "c": 8, "kappa": 0.02, "cooling": 1e9}
ARMS = {
    "simple, Sherman-Morrison": (SimpleOnTextbook(**SIMPLE), False),
    "simple, Sherman-Morrison, float64": (SimpleOnTextbook(**SIMPLE), True),
    "simple, our estimator": (Simple(**SIMPLE), False),
    "our certificate and estimator": (lc.BernsteinOPSE(**SIMPLE), False),
}
FAMILIES = {
    "random_linear": (lc.envs.random_linear, 256),
    "random_linear, tighter": (functools.partial(lc.envs.random_linear, states=20, fraction=0.9), 512),
}
rows = []
for name, (algorithm, wide) in ARMS.items():
    for family, (draw, seeds) in FAMILIES.items():
        with jax.enable_x64(wide):
            data = sweep(algorithm, draw, seeds=seeds, episodes=10_000)
        overstated = data.certified_utility - data.utility > 1e-4
        rows.append(
            {
                "certificate and estimator": name,
                "family": family,
                "runs": seeds,
                "unsafe": int((data.unsafe_episodes[:, -1] > 0).sum()),
                "overstated utility": int(overstated.any("episode").sum()),
                "first at episode": float(data.episode.where(overstated.any("seed")).min()),
            }
        )
show("z = 4 and c = 8, 10,000 episodes", rows)
