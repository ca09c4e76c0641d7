"""What is recorded of a run. `History` is the one list of the metrics, and says how each is measured."""

import typing
from collections.abc import Callable
from typing import Annotated, Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from lcmdp_jax.core.pytree import in_working_precision, is_key
from lcmdp_jax.problems.records import Decision, Value

DIMENSIONS = ("algorithm", "problem", "seed", "constraint", "step", "state", "action")
PROBLEM_FACTS = ("threshold", "budget", "slack", "infeasible")


class Episode(NamedTuple):
    """What a metric may read."""

    decision: Decision
    value: Value
    regret: Array
    shortfall: Array
    unsafe: Array
    step_violations: Array | None


class Metric(NamedTuple):
    kept: Literal["total", "count", "greatest", "latest"]
    measure: Callable[[Episode], Any]  # None where the metric does not apply


def _claim(episode: Episode, name: str) -> Array:
    return jnp.broadcast_to(getattr(episode.decision, name), episode.shortfall.shape)


def _certified_cost(episode: Episode) -> Array | None:
    return None if episode.value.cost is None else _claim(episode, "certified_cost")


class History(NamedTuple):
    """A run's records, one entry for each recorded episode. With M constraints, fields about utility end in `[M]`.

    A metric that does not apply to the problem is None. After a run has failed, its real-valued records are NaN.
    The learner's own diagnostics are in `info`, and are attributes too.
    """

    episode: Any
    regret: Annotated[Any, Metric("total", lambda seen: seen.regret)]  # optimal value minus reward
    strong_regret: Annotated[Any, Metric("total", lambda seen: jnp.maximum(seen.regret, 0))]
    violation: Annotated[Any, Metric("total", lambda seen: jnp.where(seen.unsafe, seen.shortfall, 0))]
    signed_violation: Annotated[Any, Metric("total", lambda seen: seen.shortfall)]  # in the limit's units
    worst_shortfall: Annotated[Any, Metric("greatest", lambda seen: seen.shortfall)]
    unsafe_episodes: Annotated[Any, Metric("count", lambda seen: seen.unsafe.any())]
    safe_deployments: Annotated[Any, Metric("count", lambda seen: seen.decision.used_safe_policy)]
    attempts: Annotated[Any, Metric("total", lambda seen: 1)]  # the only one that unfinished searches add to
    reward: Annotated[Any, Metric("latest", lambda seen: seen.value.reward)]
    utility: Annotated[Any, Metric("latest", lambda seen: seen.value.utility)]
    certified_utility: Annotated[Any, Metric("latest", lambda seen: _claim(seen, "certified_utility"))]
    multiplier: Annotated[Any, Metric("latest", lambda seen: _claim(seen, "multiplier"))]
    optimal_value: Any  # these two have no episode axis
    failed: Any
    cost: Annotated[Any, Metric("latest", lambda seen: seen.value.cost)] = None
    certified_cost: Annotated[Any, Metric("latest", _certified_cost)] = None
    step_violations: Annotated[Any, Metric("count", lambda seen: seen.step_violations)] = None
    reward_error: Annotated[Any, Metric("latest", lambda seen: seen.value.reward_error)] = None
    utility_error: Annotated[Any, Metric("latest", lambda seen: seen.value.utility_error)] = None
    final_policy: Any = None  # what the run would play next, if `policies=True`
    info: Any = None
    final_state: Any = None  # the learner's
    bookmark: Any = None  # what else `resume=` needs

    def __getattr__(self, name: str) -> Any:
        if name not in (self.info or ()):
            raise AttributeError(f"History has no record {name!r}")
        return self.info[name]


METRICS: dict[str, Metric] = {
    name: hint.__metadata__[0]
    for name, hint in typing.get_type_hints(History, include_extras=True).items()
    if typing.get_origin(hint) is Annotated
}
RESERVED_NAMES = frozenset([*History._fields, *DIMENSIONS, *PROBLEM_FACTS, "format_version"])


def kept_as(name: str) -> str:
    """Say how a record is kept. Of a learner's own, that of the recorded episode is."""
    return METRICS[name].kept if name in METRICS else "latest"


def measure(episode: Episode) -> dict[str, Array]:
    """Return each metric that applies to an episode, and the learner's diagnostics."""
    found = {name: metric.measure(episode) for name, metric in METRICS.items()}
    types = {name: jnp.int32 if metric.kept == "count" else float for name, metric in METRICS.items()}
    metrics = {name: jnp.asarray(value).astype(types[name]) for name, value in found.items() if value is not None}
    return metrics | _diagnostics({} if episode.decision.info is None else episode.decision.info)


def _diagnostics(info: Any) -> dict[str, Array]:
    if not isinstance(info, dict):
        raise ValueError(f"info is {type(info).__name__}; give a dict from names to numbers or arrays")
    for name, value in info.items():
        if not isinstance(name, str) or not name.isidentifier() or name in RESERVED_NAMES:
            reason = "the results already use" if name in RESERVED_NAMES else "is no Python identifier"
            raise ValueError(f"info has the name {name!r}, which {reason}; choose another")
        if (
            not isinstance(value, Array | np.ndarray | np.generic | int | float)
            or is_key(value)
            or jnp.iscomplexobj(value)
        ):
            raise ValueError(f"info[{name!r}] is {value!r}; give a real number, or an array of them")
    return {name: jnp.asarray(x, jnp.result_type(x)) for name, x in in_working_precision(info).items()}
