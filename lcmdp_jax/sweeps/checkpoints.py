"""A tile's progress, and its file."""

import dataclasses
from pathlib import Path
from typing import Any, Self

import numpy as np

from lcmdp_jax.files.arrays import DamagedFileError, by_name, filled, read_arrays, under, write_arrays
from lcmdp_jax.files.describe import difference
from lcmdp_jax.files.versions import check_version
from lcmdp_jax.sweeps import migration

FORMAT_VERSION = 2
ELSEWHERE = "choose another folder"


@dataclasses.dataclass
class Checkpoint:
    """How far a tile has come, and what it has recorded."""

    reached: int = 0
    episodes: list[np.ndarray] = dataclasses.field(default_factory=list)
    records: list[dict[str, np.ndarray]] = dataclasses.field(default_factory=list)  # each `[run, episode, ...]`
    state: dict[str, np.ndarray] | None = None  # as it was loaded

    @classmethod
    def load(cls, path: Path, stamp: str | None, horizon: int) -> Self:
        """Read a tile's file, which must bear any stamp that is given. A missing or damaged one starts again."""
        try:
            arrays = read_arrays(path)
        except (FileNotFoundError, DamagedFileError):
            return cls()
        if check_version(path, arrays.get("format_version"), FORMAT_VERSION) == 1:
            arrays = migration.upgraded_tile(arrays, horizon)
        elif stamp and arrays["stamp"] != stamp:
            raise ValueError(f"{path} was run with other problems or seeds than this call's; {ELSEWHERE}")
        return cls(int(arrays["reached"]), [arrays["episodes"]], [under("record/", arrays)], under("state/", arrays))

    def save(self, path: Path, stamp: str, state: Any) -> None:
        episodes, records = self.joined()
        arrays = {"format_version": FORMAT_VERSION, "stamp": stamp, "reached": self.reached, "episodes": episodes}
        # A tile that a power cut damages fails its checksum and is run again, so it need not wait for the disk.
        write_arrays(path, arrays | by_name(state, "state/") | by_name(records, "record/"), durable=False)

    def extend(self, stops: np.ndarray, records: dict[str, np.ndarray], wanted: np.ndarray) -> None:
        """Keep the records of a chunk that were asked for. They come first; the other stops only end or pad it."""
        before, after = np.searchsorted(wanted, [self.reached, stops[-1]], "right")
        self.episodes.append(wanted[before:after])
        self.records.append({name: values[:, : after - before].copy() for name, values in records.items()})
        self.reached = int(stops[-1])

    def joined(self) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        records = {name: np.concatenate([part[name] for part in self.records], 1) for name in self.records[0]}
        return np.concatenate(self.episodes), records

    def at(self, wanted: np.ndarray) -> dict[str, np.ndarray]:
        episodes, records = self.joined()
        if np.array_equal(episodes, wanted):
            return records
        return {name: values[:, np.searchsorted(episodes, wanted)] for name, values in records.items()}

    def check_covers(self, wanted: np.ndarray, policies: bool) -> None:
        """Raise if the tile has already passed an episode that is wanted now and was not recorded then."""
        missing = np.setdiff1d(wanted[wanted <= self.reached], np.concatenate([[], *self.episodes]))
        if len(missing) or (policies and self.reached > wanted[-1]):
            lost = f"record of episode {missing[0]:,}" if len(missing) else f"policy of episode {wanted[-1]:,}"
            raise ValueError(
                f"out has run to episode {self.reached:,} and kept no {lost}; ask as before, or {ELSEWHERE}"
            )

    def restored_state(self, fresh: Any) -> Any:
        """Return the saved state in the structure of `fresh`, or `fresh` itself if nothing was saved."""
        if self.state is None:
            return fresh
        shapes = ({name: np.shape(x) for name, x in state.items()} for state in (self.state, by_name(fresh)))
        if found := difference("state", *shapes):
            raise ValueError(f"out was saved by a learner with another state: {found}; {ELSEWHERE}")
        return filled(fresh, self.state)
