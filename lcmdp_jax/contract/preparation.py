"""Making a learner ready for a run: its settings, its planned episodes and its key."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import jax
import numpy as np
from jax import Array

from lcmdp_jax.core.pytree import Frozen, in_working_precision, is_concrete
from lcmdp_jax.problems.protocols import AnyTask

if TYPE_CHECKING:
    from lcmdp_jax.contract.algorithm import Algorithm

Learner = TypeVar("Learner", bound="Algorithm")

_PLANNED = "planned_episodes"


def numeric_settings(algorithm: "Algorithm") -> dict[str, Any]:
    """Return the settings that a grid may vary."""
    return {
        field.name: value
        for field in dataclasses.fields(algorithm)
        if field.metadata.get("numeric", not field.metadata.get("static")) and field.name not in (_PLANNED, "key")
        if not isinstance(value := getattr(algorithm, field.name), Frozen)
    }


def check_task(algorithm: "Algorithm", task: AnyTask) -> None:
    """Raise unless a learner accepts a task, and its declared settings have shapes that suit it."""
    algorithm.check(task)
    _check_shapes(algorithm, type(algorithm).__name__, task.horizon)


def _check_shapes(node: Any, owner: str, horizon: int) -> None:
    for field in dataclasses.fields(node):
        value, per_step = getattr(node, field.name), field.metadata.get("per_step")
        if isinstance(value, Frozen):
            _check_shapes(value, owner, horizon)
        elif per_step and np.shape(value) not in ((), (horizon,)):
            raise ValueError(f"{owner} needs one {field.name}, or one for each of the {horizon} steps")
        elif per_step is False and np.shape(value):
            raise ValueError(f"{owner} needs one number for {field.name}; to try several, use sweep(..., grid=)")


def lacks_planned_episodes(algorithm: "Algorithm", task: AnyTask) -> bool:
    """Whether a learner's formulas or storage depend on a number of episodes that it has not been told."""
    field = algorithm.__dataclass_fields__.get(_PLANNED)
    if field is None or getattr(algorithm, _PLANNED) is not None:
        return False
    return "needed" not in field.metadata or field.metadata["needed"](algorithm, task)


def for_episodes(algorithm: Learner, task: AnyTask, episodes: int) -> Learner:
    """Fill in `planned_episodes` wherever it is needed, and refuse to go past it."""
    planned = getattr(algorithm, _PLANNED, None)
    if planned is not None and is_concrete(planned) and episodes > np.min(planned):
        raise ValueError(
            f"episodes is {episodes:,}, but {type(algorithm).__name__} has planned_episodes={np.min(planned):,.0f}, "
            "on which its constants or its storage depend; start again with a larger planned_episodes"
        )
    algorithm = _map_inner_learners(lambda inner: for_episodes(inner, task, episodes), algorithm)
    return algorithm.replace(**{_PLANNED: episodes}) if lacks_planned_episodes(algorithm, task) else algorithm


def with_key(algorithm: Learner, key: Array | None) -> Learner:
    """Set a learner's key, and give each learner inside it another."""
    streams = itertools.count(2**32 - 1, -1)  # far from the episode numbers that a learner folds in

    def keyed(inner: Any) -> Any:
        return with_key(inner, None if key is None else jax.random.fold_in(key, next(streams)))

    return _map_inner_learners(keyed, algorithm.replace_unchecked(key=key))


def resolved(algorithm: Learner, task: AnyTask) -> Learner:
    """Derive a learner's constants. They belong to the task, so they do not see the key."""
    return with_key(in_working_precision(with_key(algorithm, None).resolve(task)), algorithm.key)


def _map_inner_learners(change: Callable[[Any], Any], algorithm: Learner) -> Learner:
    def is_inner(node: Any) -> bool:
        return node is not algorithm and isinstance(node, Frozen) and hasattr(node, "promises_safety")

    return jax.tree.map(lambda node: change(node) if is_inner(node) else node, algorithm, is_leaf=is_inner)
