"""Tabular environments from the papers of DOPE, DOPE+ and Ghosh et al. They take no key."""

from typing import Any

import jax
import numpy as np

from lcmdp_jax.construct.listed import tabular_cmdp
from lcmdp_jax.core import checks
from lcmdp_jax.envs.paper import buffer_moves
from lcmdp_jax.planning.exact import solve
from lcmdp_jax.problems import tables
from lcmdp_jax.problems.cmdp import CMDP


def _sizes(horizon: int, name: str, largest: int) -> tuple[int, int]:
    """Check a horizon and the largest of the states, before any table of that size is built."""
    horizon, largest = checks.count("horizon", horizon), checks.count(name, largest, least=0)
    tables.refuse_if_too_large((horizon, largest + 1, 2), other_entries=16 * (largest + 1) ** 2)
    return horizon, largest


def _with_cautious_policy(budget: float, **arguments: Any) -> CMDP:
    """Give a problem the safe policy of DOPE's experiments: the optimal one at a fifth of the budget."""
    cautious = solve(tabular_cmdp(budget=budget / 5, **arguments)).policy
    return tabular_cmdp(budget=budget, safe_policy=cautious, **arguments)


def media(*, buffer: int = 9, horizon: int = 10, budget: float = 5.0, noise: float = 0.0) -> CMDP:
    """A media buffer that pays unless it is empty. The fast action, 0, costs 1."""
    horizon, buffer = _sizes(horizon, "buffer", buffer)
    levels, actions = np.indices((buffer + 1, 2))
    moves = buffer_moves(buffer + 1, jax.numpy.array([0.9, 0.1]), 0.8)
    return _with_cautious_policy(
        budget, transitions=moves, reward=levels > 0, cost=actions == 0, horizon=horizon, noise=noise
    )


def inventory(*, horizon: int = 7, budget: float = 3.5, noise: float = 0.0) -> CMDP:
    """A shop with room for 5 items. The action is how many to order; sales pay, and orders and stock cost."""
    demand = np.array([0.3, 0.2, 0.2, 0.2, 0.05, 0.05])
    stock, wanted = np.indices((6, 6))
    order = np.minimum(wanted, 5 - stock)
    shelf, sizes = (stock + order)[..., None], np.arange(6)
    return _with_cautious_policy(
        budget,
        transitions=np.einsum("d,sadt->sat", demand, np.eye(6)[np.maximum(shelf - sizes, 0)]),
        reward=np.minimum(sizes, shelf) @ demand / (sizes @ demand),
        cost=((4 + 2 * order) * (order > 0) + stock + order) / 19,
        horizon=horizon,
        noise=noise,
    )


def _ring_tables(advance: tuple[float, float]) -> dict[str, Any]:
    states, actions = np.indices((3, 2))
    chance = np.array(advance)[:, None]
    moves = chance * np.eye(3)[(states + 1) % 3] + (1 - chance) * np.eye(3)[states]
    return {"transitions": moves, "reward": actions * (states + 1) / 3, "cost": actions}


def factored(*, horizon: int = 6, budget: float = 3.0, noise: float = 0.0) -> CMDP:
    """Three states in a ring. Action 0 stays; action 1 moves on, pays, and costs 1."""
    return _with_cautious_policy(budget, **_ring_tables((0, 1)), horizon=horizon, noise=noise)


def ring(*, horizon: int = 30, budget: float = 18.0, noise: float = 0.0) -> CMDP:
    """The ring of `factored` with slippery moves and a uniform start.

    The safe policy is a fixed random one. In each state it takes the costly action with a probability drawn from
    `[0, budget / 1.2 H]`, so by default it costs less than 15.
    """
    horizon, _ = _sizes(horizon, "states", 2)
    costly = np.random.default_rng(0).uniform(0, min(budget / (1.2 * horizon), 1), (horizon, 3))
    safe_policy = np.stack([1 - costly, costly], -1)
    start = np.full(3, 1 / 3)
    return tabular_cmdp(
        **_ring_tables((0.2, 0.8)), budget=budget, initial_state=start, safe_policy=safe_policy, noise=noise
    )


def job_scheduling(*, jobs: int = 9, horizon: int = 10, threshold: float = 4.0, noise: float = 0.0) -> CMDP:
    """A stack of jobs. Action 1 works it off, which has utility, and loses most reward in steps 3 to 6."""
    horizon, jobs = _sizes(horizon, "jobs", jobs)
    stack, work = np.indices((jobs + 1, 2))
    left = np.maximum(stack - np.multiply.outer([0, 1, 2], work), 0)
    moves = np.tensordot([0.1, 0.1, 0.8], np.eye(jobs + 1)[left], 1)
    steps = np.arange(1, horizon + 1)[:, None, None]
    return tabular_cmdp(
        transitions=moves,
        reward=1 - np.where((steps >= 3) & (steps <= 6), 0.9, 0.2) * work,
        utility=(stack - moves @ np.arange(jobs + 1)) / 2,
        threshold=threshold,
        initial_state=jobs,
        noise=noise,
    )
