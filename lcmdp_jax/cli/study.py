"""Reading a study's TOML file into the arguments of `sweep`."""

import functools
import inspect
import tomllib
from pathlib import Path
from typing import Any

import jax

from lcmdp_jax import envs
from lcmdp_jax.algorithms.catalogue import build_algorithm
from lcmdp_jax.core import checks
from lcmdp_jax.files.models import from_table
from lcmdp_jax.files.paths import located
from lcmdp_jax.files.problems import load_problem
from lcmdp_jax.files.versions import check_version
from lcmdp_jax.problems.cmdp import CMDP

FORMAT_VERSION = 1
_KEYS = ("seeds", "episodes", "problem", "algorithms", "grid", "out", "record", "policies", "format_version")


def read_study(path: Path, overrides: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments of `sweep`. Paths inside the file are relative to it."""
    try:
        study = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text, which TOML must be; save it as UTF-8") from error
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"{path} is not valid TOML: {error}") from error
    check_version(path, study.pop("format_version", FORMAT_VERSION), FORMAT_VERSION)
    try:
        for key in study:
            checks.known_name("key", key, _KEYS)
        study["out"] = (
            path.parent / located(_typed(study, "out", str)) if "out" in study else Path("results", path.stem)
        )
        study |= {name: value for name, value in overrides.items() if value is not None}
        _typed(study, "policies", bool)
        problem, algorithms = _typed(study, "problem", dict), _typed(study, "algorithms", dict) or {"BernsteinOPSE": {}}
        for key in ("seeds", "episodes"):
            if key not in study:
                raise ValueError(f"{key} is missing; it belongs above the first [table]")
        if "problem" not in study:
            raise ValueError("[problem] is missing")
        built = {label: build_algorithm({"name": label} | _typed(algorithms, label, dict)) for label in algorithms}
        rest = {key: value for key, value in study.items() if key not in ("problem", "algorithms")}
        return {"algorithm": built, "cmdp": _problem(problem, path.parent), **rest}
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def _typed(table: dict[str, Any], key: str, kind: type) -> Any:
    value = table.get(key, kind())
    if not isinstance(value, kind):
        form = {dict: "a [table]", str: "text in quotes", bool: "true or false"}[kind]
        raise ValueError(f"{key} is {value!r}; it must be {form}")
    return value


def read_problem(path: Path, settings: dict[str, Any]) -> CMDP:
    """Read a problem's arrays, or its rows with the arguments of `from_table`."""
    with path.open("rb") as file:
        holds_arrays = path.suffix.lower() == ".npz" or (file.read(2) == b"PK" and path.suffix.lower() != ".xlsx")
    if holds_arrays:
        if settings:
            raise ValueError(f"{path} holds a whole problem, so it takes no {min(settings)}; that is for a CSV model")
        return load_problem(path)
    for name in settings:
        checks.known_name("setting of a CSV model", name, list(inspect.signature(from_table).parameters)[1:])
    return from_table(path, **settings)


def _problem(table: dict[str, Any], folder: Path) -> Any:
    """Return a problem from a file, an environment's instance, or a function that draws one for each seed."""
    if "file" in table:
        settings = {key: value for key, value in table.items() if key != "file"}
        return read_problem(folder / located(_typed(table, "file", str)), settings)
    builders = {name: getattr(envs, name) for name in envs.__all__ if name != "hard"} | envs.hard.FAMILIES
    if "name" not in table:
        raise ValueError('[problem] needs name = "..." for a built-in environment, or file = "..." for your own')
    build: Any = builders[checks.known_name("environment", table["name"], builders)]
    parameters = inspect.signature(build).parameters
    settings = {key: value for key, value in table.items() if key != "name"}
    for key, value in settings.items():
        checks.known_name(f"setting of {table['name']}", key, parameters)
        if isinstance(value, bool) or not isinstance(value, int | float):
            raise ValueError(f"{key} is {value!r}; it must be one number")
        if parameters[key].annotation is float:
            settings[key] = float(value)
    if "key" in settings:
        return build(jax.random.key(checks.count("key", settings.pop("key"), least=0)), **settings)
    return functools.partial(build, **settings) if "key" in parameters else build(**settings)
