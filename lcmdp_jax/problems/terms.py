"""Reading the arguments that `Task` and the constructors of listed problems share."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lcmdp_jax.core import checks
from lcmdp_jax.core.pytree import Frozen, is_concrete, static
from lcmdp_jax.problems import tables
from lcmdp_jax.problems.constraint import Constraint, Kind
from lcmdp_jax.problems.objective import Objective


class Terms(Frozen):
    """Checked arrays. Each table has a step axis, of length 1 if it holds at every step; an unknown one is None."""

    reward: Any
    payoff: Any
    terminal_reward: Any
    terminal_payoff: Any
    limit: Any
    available: Any
    discount: Any
    initial_state: Any
    safe_policy: Any
    noise: Any
    kind: Kind = static()
    horizon: int = static()

    @jax.jit
    def fields(self, rewards: Any = (0.0, 1.0), payoffs: Any = (0.0, 1.0)) -> dict[str, Any]:
        """Return the fields of a `Tabulated` that these settle, given the extremes of any unknown payoffs."""
        discounted = self.discount is not None
        return {
            "objective": Objective.from_payoff(self.reward, self.terminal_reward, rewards),
            "constraint": Constraint.from_payoff(
                self.kind, self.payoff, self.limit, self.horizon, self.terminal_payoff, discounted, payoffs
            ),
            **{name: getattr(self, name) for name in ("available", "discount", "initial_state", "noise")},
        }


def read_terms(
    given: Mapping[str, Any],
    pair: tuple[int, ...],
    steps: Mapping[str, int | None] | None = None,
    may_be_unknown: bool = False,
) -> Terms:
    """Check a constructor's arguments, by name, given `(S, A)` and the lengths of its other arrays' step axes."""
    kind, limit = _stated_limit(given, may_be_unknown)
    name = "cost" if kind in ("budget", "step_limit") else "utility"
    leading = {"reward": (), name: limit.shape, "available": (), "safe_policy": ()}
    arrays = {
        name: tables.shaped(name, given[name], pair, axes, given.get("horizon"))
        for name, axes in leading.items()
        if given.get(name) is not None
    }
    lengths = {name: x.shape[-3] for name, x in arrays.items() if x.ndim == len(leading[name]) + 3}
    horizon = tables.find_horizon(given.get("horizon"), {**(steps or {}), **lengths})
    tables.refuse_if_too_large((horizon, *pair), limit.size, max(lengths.values(), default=1))
    available = tables.availability(arrays.get("available"))
    reward, payoff = (
        tables.payoff(each, arrays[each], available, leading[each]) if each in arrays else None
        for each in ("reward", name)
    )
    terminal_reward, terminal_payoff = _terminal_payoffs(given, kind, limit.shape, pair[0])
    return Terms(
        reward=reward,
        payoff=np.zeros((1, *pair)) if kind == "none" else payoff,
        terminal_reward=terminal_reward,
        terminal_payoff=terminal_payoff,
        limit=limit,
        available=available,
        discount=_discount(given.get("discount")),
        initial_state=tables.start(given["initial_state"], pair[0]),
        safe_policy=tables.policy("safe_policy", arrays["safe_policy"], available) if "safe_policy" in arrays else None,
        noise=None if given["noise"] is None else _as_array(checks.number("noise", given["noise"])),
        kind=kind,
        horizon=horizon,
    )


def _stated_limit(given: Mapping[str, Any], may_be_unknown: bool) -> tuple[Kind, Any]:
    kinds: list[Any] = [kind for kind in ("threshold", "budget", "step_limit") if given.get(kind) is not None]
    payoffs = [name for name in ("utility", "cost") if given.get(name) is not None]
    if not kinds and not payoffs:
        return "none", np.zeros(())
    matching = ["utility" if kinds == ["threshold"] else "cost"]
    if len(kinds) != 1 or (payoffs != matching and (payoffs or not may_be_unknown)):
        raise ValueError(
            f"the constraint was given as {' and '.join([*payoffs, *kinds])}; "
            "pass utility= with threshold=, cost= with budget=, or cost= with step_limit="
        )
    return kinds[0], tables.limit(kinds[0], given[kinds[0]])


def _terminal_payoffs(given: Mapping[str, Any], kind: Kind, constraints: tuple[int, ...], states: int) -> list[Any]:
    """Return both terminal payoffs or neither, since either one makes the last arrival matter."""
    shapes = {"terminal_reward": (states,), "terminal_cost": (*constraints, states)}
    if given.get("terminal_cost") is not None and kind != "budget":
        raise ValueError("terminal_cost counts against a budget; pass cost= and budget= too")
    if all(given.get(name) is None for name in shapes):
        return [None, None]
    found = {name: np.zeros(shape) if given.get(name) is None else given[name] for name, shape in shapes.items()}
    for name, shape in shapes.items():
        found[name] = tables.within_precision(name, checks.real_array(name, found[name]))
        if found[name].shape != shape:
            raise ValueError(f"{name} has shape {found[name].shape}, but needs {shape}: a number for each last state")
    return list(found.values())


def _discount(value: Any) -> Any:
    if value is None:
        return None
    checked = checks.in_range("discount", checks.number("discount", value), above=0, at_most=1)
    return _as_array(checked)


def _as_array(number: Any) -> Any:
    return np.asarray(number) if is_concrete(number) else jnp.asarray(number, float)
