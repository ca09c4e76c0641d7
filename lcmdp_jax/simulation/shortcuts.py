"""Forms of a listed problem that give the same episodes faster."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from lcmdp_jax._xla.compiler import store_in_order
from lcmdp_jax.core.horizon import Step
from lcmdp_jax.problems.cmdp import CMDP
from lcmdp_jax.problems.kernels import LinearKernel
from lcmdp_jax.problems.protocols import AnyTask, Problem


class _ColumnKernel(NamedTuple):
    """A `LinearKernel` whose features are held by column."""

    columns: Float[Array, "d S A"]
    mu: Float[Array, "H d S"]

    @property
    def features(self) -> Float[Array, "S A d"]:
        return jnp.moveaxis(self.columns, 0, -1)

    @property
    def steps(self) -> int:
        return len(self.mu)

    def expect(self, step: Step, values: Array) -> Array:
        return LinearKernel(self.features, self.mu).expect(step, values)

    def draw(self, step: Step, state: Array, action: Array, uniform: Array) -> Array:
        return LinearKernel(self.features, self.mu).draw(step, state, action, uniform)


def with_features_by_column(problem: Problem) -> Problem:
    """A product with one run's vector is fast only in that order, and XLA would transpose in every turn of a loop."""
    if not isinstance(problem, CMDP) or problem.kernel.features is None:
        return problem
    columns = store_in_order(jnp.moveaxis(problem.kernel.features, -1, 0))
    return problem.replace_unchecked(kernel=_ColumnKernel(columns, problem.kernel.mu))


def task_in_loop(problem: Problem) -> AnyTask:
    return problem.started_task if isinstance(problem, CMDP) else problem.task
