"""The format version that every file carries."""

from pathlib import Path
from typing import Any

import numpy as np


def check_version(path: Path, found: Any, supported: int) -> int:
    """Return a file's version, if this release can read it."""
    if found is None:
        raise ValueError(f"{path} has no format_version, so lcmdp_jax did not write it")
    # Other programs save a number as an array of one entry.
    version = found.item() if isinstance(found, np.ndarray | np.generic) and found.size == 1 else found
    if isinstance(version, bool) or not isinstance(version, int | float) or not (version >= 1 and version % 1 == 0):
        raise ValueError(f"{path} has format_version {version!r}; it must be a whole number from 1 to {supported}")
    if version > supported:
        raise ValueError(
            f"{path} has format version {version}, but this release reads up to {supported}; upgrade lcmdp_jax"
        )
    return int(version)
