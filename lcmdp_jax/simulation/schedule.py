"""Which episodes are recorded."""

import itertools
from collections.abc import Sequence

import numpy as np

from lcmdp_jax.core import checks

_MARKS = (10, 12, 14, 16, 18, 20, 25, 30, 35, 40, 45, 50, 60, 70, 80, 90)  # recorded in every decade


def record_count(episodes: int, record: str | Sequence[int] | None) -> int:
    """Return the length of `recorded_episodes`, without listing every episode."""
    if isinstance(record, str) and checks.known_name("record", record, ["all"]):
        return episodes
    return len(recorded_episodes(episodes, record))


def recorded_episodes(episodes: int, record: str | Sequence[int] | None = None) -> np.ndarray:
    """Return the episodes to record. By default: 1 to 9, 16 round numbers in every decade, and the last episode."""
    if isinstance(record, str):
        checks.known_name("record", record, ["all"])
        return np.arange(1, episodes + 1, dtype=np.int32)
    if record is not None:
        listed = checks.real_array("record", record)
        wrong = (listed < 1) | (listed > episodes) | (listed != listed.round())
        checks.refuse_where(wrong, "record", listed, f"list whole numbers from 1 to {episodes:,}")
        return np.union1d(listed, [episodes]).astype(np.int32)
    marks = itertools.chain(range(1, 10), (mark * 10**power for power in itertools.count() for mark in _MARKS))
    return np.array([*itertools.takewhile(lambda mark: mark < episodes, marks), episodes], np.int32)
