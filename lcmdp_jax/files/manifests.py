"""`study.json`: what a study's folder holds."""

import json
from pathlib import Path
from typing import Any

from lcmdp_jax.files.atomic import replacing
from lcmdp_jax.files.paths import MANIFEST_NAME
from lcmdp_jax.files.versions import check_version

FORMAT_VERSION = 2

# `int` stands for a count, a list for any number of its one entry, and a dict keyed by `str` for any keys.
_FIRST_FORM = {
    "settings": {"algorithms": {str: dict}},
    "batches": [{"seeds": [int], "width": int, "shared": bool}],
    "episodes": int,
    "planned_episodes": int,
}
_FORMS = {
    1: _FIRST_FORM,
    2: _FIRST_FORM
    | {
        "code": {str: {"program": str, "source": str, "platform": str}},
        "draw": str,
        "unfinished": {"seeds": int, "episodes": int},
    },
}


def read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST_NAME
    try:
        manifest = json.loads(path.read_text(encoding="utf-8-sig"))
        _check_form("the file", manifest, dict)
    except ValueError as error:
        raise _damaged(path, error) from error
    version = check_version(path, manifest.get("format_version"), FORMAT_VERSION)
    try:
        _check_form("", manifest, _FORMS[version])
        if not all(batch["seeds"] and batch["width"] for batch in manifest["batches"]):
            raise ValueError("a batch is empty")
    except ValueError as error:
        raise _damaged(path, error) from error
    return manifest


def write_manifest(folder: Path, manifest: dict[str, Any]) -> None:
    with replacing(folder / MANIFEST_NAME) as temporary:
        temporary.write_text(json.dumps(manifest), encoding="utf-8")


def _damaged(path: Path, error: Exception) -> ValueError:
    return ValueError(f"{path} is damaged ({error}); restore it, or choose another folder")


def _check_form(place: str, value: Any, form: Any) -> None:
    kind: Any = form if isinstance(form, type) else type(form)
    if type(value) is not kind or (kind is int and not 0 <= value < 2**31):
        names = {dict: "an object", list: "a list", int: "a count", bool: "true or false", str: "text"}
        raise ValueError(f"{place.strip()} must be {names[kind]}")
    if isinstance(form, list):
        for entry in value:
            _check_form(f"{place} entry", entry, form[0])
    elif isinstance(form, dict):
        for key in value if str in form else form:
            _check_form(f"{place} {key}", value.get(key), form.get(str) or form[key])
