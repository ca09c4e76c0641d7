"""What a learner may need of a task, with what to say if the task lacks it."""

from collections.abc import Callable
from typing import NamedTuple

from lcmdp_jax.problems.protocols import AnyTask
from lcmdp_jax.problems.task import Task


class Need(NamedTuple):
    is_met: Callable[[AnyTask], bool]
    description: str


LISTED_STATES = Need(lambda task: isinstance(task, Task), "listed states; use OPSE or BernsteinOPSE")
TABLE = Need(lambda task: task.is_table, "a table: it bounds each transition probability; for features, use OPSE")
KNOWN_PAYOFFS = Need(lambda task: task.knows_payoffs, "the task's reward and utility, unless it is learning them")
ONE_CONSTRAINT = Need(
    lambda task: task.constraint.count == 1, "a single constraint; for several, use OPSE or BernsteinOPSE"
)
LIMIT_ON_TOTAL = Need(
    lambda task: task.constraint.kind != "step_limit",
    "a limit on the episode's total; for a limit on each step, use NCSLSVI",
)


def require(algorithm: object, task: AnyTask, *needs: Need) -> None:
    for need in needs:
        if not need.is_met(task):
            raise ValueError(f"{type(algorithm).__name__} needs {need.description}")
