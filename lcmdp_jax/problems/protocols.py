"""What learners and the simulator may ask of a task or a problem, whether or not its states are listed."""

from collections.abc import Callable
from typing import Any, Protocol, Self, TypeVar

from jax import Array
from jaxtyping import Float

from lcmdp_jax.core.horizon import Step
from lcmdp_jax.problems.constraint import Constraint
from lcmdp_jax.problems.objective import Objective
from lcmdp_jax.problems.records import Mixture, Policy, Score, Trajectory

Values = TypeVar("Values")


class AnyTask(Protocol):
    """What a learner may know: a `Task` or a `FunctionTask`."""

    @property
    def horizon(self) -> int: ...

    @property
    def actions(self) -> int: ...

    @property
    def dim(self) -> int: ...

    @property
    def constraint(self) -> Constraint: ...

    @property
    def objective(self) -> Objective: ...

    @property
    def depth(self) -> int:
        """The horizon, and one more if the last state has payoffs."""

    @property
    def stationary(self) -> bool:
        """Whether the transitions are known to be the same at every step."""

    @property
    def available(self) -> Any:
        """A mask `[1 or H, S, A]`, or None if every action can always be taken."""

    @property
    def safe_policy(self) -> Policy: ...

    @property
    def slack(self) -> Float[Array, "*M"]: ...

    @property
    def noise(self) -> Array: ...

    @property
    def ridge(self) -> Array: ...

    @property
    def is_table(self) -> bool:
        """Whether the features are one-hot."""

    @property
    def knows_payoffs(self) -> bool:
        """Whether the reward and the constraint's payoff are given."""

    def backward_from_start(
        self, backup: Callable[[Step, Values], tuple[Values, Any]], terminal: Values
    ) -> tuple[Values, Any]:
        """Run `backward`, and return its values at the start with every step's output."""

    def discounted(self, table: Array, step: Step) -> Array:
        """Weigh the payoffs of one step."""

    def terminal_values(self) -> tuple[Array, Array]:
        """Return the reward and the safety with which an episode ends, as learners use them."""

    def uniform_policy(self) -> Policy: ...

    def fall_back(self, condition: Array, policy: Policy) -> Policy:
        """Return the safe policy if `condition` holds, else `policy`."""

    def checked_trajectory(self, trajectory: Trajectory) -> Trajectory:
        """Return an episode as arrays, or raise ValueError."""


class Problem(Protocol):
    """A task together with the truth behind it: a `CMDP` or a `FunctionCMDP`."""

    @property
    def task(self) -> AnyTask: ...

    @property
    def horizon(self) -> int: ...

    @property
    def constraint(self) -> Constraint: ...

    @property
    def threshold(self) -> Float[Array, "*M"]: ...

    @property
    def budget(self) -> Float[Array, "*M"] | None: ...

    @property
    def slack(self) -> Float[Array, "*M"]: ...

    @property
    def sampling_bytes(self) -> int:
        """About how much memory one estimate of a policy's value takes; 0 if values are exact."""

    def with_limit(self, limit: Any) -> Self: ...

    def with_noise(self, noise: Any) -> Self: ...

    def rollout(self, policy: Policy, key: Array, episode: Array) -> Trajectory:
        """Play one episode. Its randomness depends only on the raw key and the episode's number."""

    def score(self, played: Policy | Mixture, key: Array, episode: Array) -> Score:
        """Judge a policy or a mixture. The value is NaN if it holds anything but distributions."""

    def step_violations(self, trajectory: Trajectory) -> Array | None:
        """Count the actions of an episode that cost more than the step limit, if there is one."""
