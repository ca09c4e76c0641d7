"""The paths that users give, and the files that nothing may write over."""

import os
from pathlib import Path

Location = str | os.PathLike[str]

MANIFEST_NAME = "study.json"
RESULTS_NAME = "results.nc"
LOCK_NAME = ".lock"
TILES_NAME = "tiles"
PROBLEMS_NAME = "problems"


def located(path: Location) -> Path:
    """Return a path with its `~` expanded, as a shell would."""
    return Path(os.path.expanduser(path))  # noqa: PTH111  `Path.expanduser` raises for a file named `~draft`


def destination(path: Location) -> Path:
    """Return the file to write for a user's path. Only `sweep` writes a study's own files."""
    given = located(path)
    file = given.resolve()
    if file.exists() and not file.is_file():
        raise ValueError(f"{given} is {'a folder' if file.is_dir() else 'no ordinary file'}; give the name of a file")
    for folder in file.parents:
        name = file.relative_to(folder).parts[0].lower()
        if name in (MANIFEST_NAME, RESULTS_NAME, LOCK_NAME, TILES_NAME, PROBLEMS_NAME) and is_study(folder):
            raise ValueError(f"{given} belongs to the study in {folder}; choose another file")
    return file


def is_study(folder: Path) -> bool:
    return (folder / MANIFEST_NAME).is_file()
