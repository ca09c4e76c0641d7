"""The problems that a study was run on. A resumed study compares its own with them, and goes on with the saved ones."""

from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from lcmdp_jax.files.arrays import DamagedFileError, by_name, read_arrays, under, write_arrays
from lcmdp_jax.files.describe import difference
from lcmdp_jax.files.versions import check_version
from lcmdp_jax.sweeps import identity

FORMAT_VERSION = 1
_DERIVED = (".unit", ".floor", ".lowest", ".origin", "optimal_value")


class SavedProblems(NamedTuple):
    arrays: dict[str, np.ndarray]
    platform: str  # on which they were computed

    @classmethod
    def from_problems(cls, problems: Any) -> Self:
        return cls({name: np.asarray(leaf) for name, leaf in by_name(problems).items()}, identity.platform())

    @classmethod
    def load(cls, path: Path) -> Self | None:
        try:
            arrays = read_arrays(path)
        except (FileNotFoundError, DamagedFileError):
            return None
        check_version(path, arrays.get("format_version"), FORMAT_VERSION)
        return cls(under("value/", arrays), str(arrays["platform"]))

    def save(self, path: Path) -> None:
        arrays = {"format_version": FORMAT_VERSION, "platform": self.platform}
        write_arrays(path, arrays | by_name(self.arrays, "value/"), durable=False)

    def digest(self) -> str:
        return identity.digest(self.arrays[name] for name in sorted(self.arrays))

    def difference(self, other: "SavedProblems") -> str | None:
        """Describe the first entry in which another set of problems differs by more than rounding."""
        shapes = ({name: array.shape for name, array in each.arrays.items()} for each in (self, other))
        if found := difference("problem's shape of", *shapes):
            return found
        moved = self.platform != other.platform
        for name, ours in self.arrays.items():
            # Another machine may break a tie between safest actions another way, and then only the slack must agree.
            if name.endswith((*_DERIVED, "safe_policy" if moved else "slack")):
                continue
            theirs = other.arrays[name]
            rtol, atol = (1e-4, 1e-6 * np.abs(ours).max()) if moved else (1e-5, 0)
            if name.endswith("slack"):  # a difference, whose rounding is that of the limit
                atol = rtol * np.abs(self.arrays.get(name.replace("slack", "constraint.limit"), ours))
            same = np.isclose(ours, theirs, rtol, atol, equal_nan=True) if ours.dtype.kind == "f" else ours == theirs
            if not same.all():
                place = np.unravel_index(same.argmin(), same.shape)
                entry = f"{name}{list(map(int, place)) or ''}"
                return (
                    f"its problem is not this call's: {entry} is {ours[place]:.7g} there, and {theirs[place]:.7g} here"
                )
        return None
