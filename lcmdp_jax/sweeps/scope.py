"""What a study's `results.nc` holds, so that a later call adds to it and never takes from it."""

from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from lcmdp_jax.files.arrays import DamagedFileError
from lcmdp_jax.files.results import open_results
from lcmdp_jax.simulation.schedule import recorded_episodes


class Scope(NamedTuple):
    seeds: list[int]
    recorded: np.ndarray
    policies: bool

    @classmethod
    def from_file(cls, path: Path) -> Self | None:
        """Return None for a file that is missing or damaged, which the tiles can make again."""
        try:
            with open_results(path) as data:
                for variable in data.variables.values():
                    variable.copy(deep=False).load()  # which tests its checksum
                return cls(data.seed.values.tolist(), data.episode.values, "final_policy" in data)
        except (FileNotFoundError, DamagedFileError):
            return None

    @property
    def episodes(self) -> int:
        return int(self.recorded[-1])

    def covers(self, other: "Scope") -> bool:
        same_end = self.episodes == other.episodes
        recorded = other.recorded if same_end else other.recorded_before(self.episodes)
        reaches = self.episodes >= other.episodes and self.policies >= other.policies
        return reaches and set(self.seeds) >= set(other.seeds) and bool(np.isin(recorded, self.recorded).all())

    def recorded_before(self, end: int) -> np.ndarray:
        """Return the episodes to keep in a run that ends elsewhere. The default sequence follows the end."""
        thinned = np.array_equal(self.recorded, recorded_episodes(self.episodes))
        kept = recorded_episodes(end) if thinned else self.recorded
        return kept[kept <= min(end, self.episodes)]

    def widened(self, saved: "Scope") -> "Scope":
        """Add what the saved results hold, as far as that takes no more episodes to be played."""
        recorded = np.union1d(self.recorded, saved.recorded_before(self.episodes)).astype(np.int32)
        seeds, asked, had = self.seeds, set(self.seeds), set(saved.seeds)
        if self.episodes == saved.episodes and not asked >= had:
            seeds = [*saved.seeds, *(seed for seed in self.seeds if seed not in had)]
        replaces = self.episodes >= saved.episodes and set(seeds) >= had
        return Scope(seeds, recorded, self.policies or (saved.policies and replaces))
