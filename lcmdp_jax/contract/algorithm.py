"""The contract between a learner and the library."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Generic, Self, TypeVar

from lcmdp_jax.contract.methods import compile_methods
from lcmdp_jax.core.pytree import Frozen, is_key
from lcmdp_jax.core.settings import part
from lcmdp_jax.problems.protocols import AnyTask
from lcmdp_jax.problems.records import Decision, Trajectory

TaskKind = TypeVar("TaskKind", bound=AnyTask)
State = TypeVar("State")


class Algorithm(Frozen, Generic[TaskKind, State]):
    """A learner: `init`, `plan` and `update` for one run, in JAX. The library compiles and batches them.

    Its settings are its fields. Numbers are leaves, so a new value never recompiles.

    Attributes:
        key: The run's own random key, the same in every episode. `sweep` and `simulate` set it.
    """

    key: Any = part("a key from jax.random.key", lambda key: is_key(key) or getattr(key, "dtype", None) == "uint32")

    promises_safety: ClassVar[bool] = False

    def init(self, task: TaskKind) -> State:
        """Return the state before any episode."""
        raise NotImplementedError(f"{type(self).__name__} must define init(task)")

    def plan(self, task: TaskKind, state: State) -> tuple[Decision, State]:
        """Decide what to play next. A search may be written as `attempt(task, state) -> (decision, state, done)`."""
        raise NotImplementedError(f"{type(self).__name__} must define plan(task, state)")

    def update(self, task: TaskKind, state: State, trajectory: Trajectory) -> State:
        """Learn from one episode."""
        raise NotImplementedError(f"{type(self).__name__} must define update(task, state, trajectory)")

    def resolve(self, task: TaskKind) -> Self:
        """Optional: derive the settings that were left out. The three methods above are called on the result."""
        return self

    def check(self, task: AnyTask) -> None:
        """Optional: raise ValueError for a task that this learner cannot handle."""

    def assumptions(self) -> Sequence[Callable[[Any], None]]:
        """Optional: functions that raise ValueError if a simulated problem breaks what its task cannot show."""
        return ()

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        compile_methods(cls)


compile_methods(Algorithm)
