"""`.npz` files."""

import contextlib
import errno
import io
import math
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import jax
import numpy as np

from lcmdp_jax.core import memory
from lcmdp_jax.core.pytree import as_numbers, is_key
from lcmdp_jax.files.atomic import replacing

_END_OF_DIRECTORY = b"PK\x05\x06"
_LONGEST_END = 22 + 2**16  # that record, and a comment


class DamagedFileError(ValueError):
    """A file does not hold what was written to it."""


def write_arrays(path: Path, arrays: dict[str, Any], durable: bool = True) -> None:
    with replacing(path, durable) as temporary, temporary.open("wb") as file:
        np.savez(file, allow_pickle=False, **arrays)


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """Return every array of a file, as it was written. Damage anywhere in it raises `DamagedFileError`."""
    with path.open("rb") as file:
        with _as_damage(path):
            archive = zipfile.ZipFile(file)
            members = archive.infolist()
            # The directory has no checksum, and a wrong length in it makes `zipfile` skip the entries that follow.
            if min(len(members), 0xFFFF) != _declared_count(file):
                raise zipfile.BadZipFile("its directory is incomplete")
        stored = sum(member.file_size for member in members if member.compress_type != zipfile.ZIP_STORED)
        memory.require(2 * (stored + path.stat().st_size), f"reading {path}", "use a smaller file")
        return {member.filename.removesuffix(".npy"): _read_member(path, archive, member) for member in members}


def _read_member(path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> np.ndarray:
    with _as_damage(path):
        content = io.BytesIO(archive.read(member))  # whole, so that its checksum is tested before it is believed
        formats = np.lib.format
        old = formats.read_magic(content) == (1, 0)
        shape, _, dtype = (formats.read_array_header_1_0 if old else formats.read_array_header_2_0)(content)
    if dtype.hasobject:
        raise ValueError(f"{path} holds a Python object, such as None; save only arrays of numbers")
    what = f"{member.filename.removesuffix('.npy')} in {path}, which declares the shape {shape},"
    memory.require(math.prod(shape) * dtype.itemsize, what, "save a smaller array")
    with _as_damage(path):
        content.seek(0)
        return formats.read_array(content)


def _declared_count(file: IO[bytes]) -> int:
    file.seek(max(file.seek(0, io.SEEK_END) - _LONGEST_END, 0))
    record = file.read().rpartition(_END_OF_DIRECTORY)[2]
    return int.from_bytes(record[6:8], "little")


@contextlib.contextmanager
def _as_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # damage reaches the decoders as a dozen kinds of error
        if isinstance(error, MemoryError) or getattr(error, "errno", None) not in (None, errno.EINVAL):
            raise
        raise DamagedFileError(f"{path} is not a whole .npz file ({error}); write it with numpy.savez") from error


def by_name(tree: Any, prefix: str = "") -> dict[str, Any]:
    """Return the leaves of a tree by their dotted paths. A typed key becomes its words."""
    return {prefix + _name(path): as_numbers(leaf) for path, leaf in jax.tree.leaves_with_path(tree)}


def under(prefix: str, arrays: dict[str, Any]) -> dict[str, Any]:
    """Return the arrays that `by_name` gave this prefix, without it."""
    return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}


def filled(template: Any, arrays: dict[str, np.ndarray]) -> Any:
    """Undo `by_name`, given a tree of the same structure."""

    def fill(path: Any, leaf: Any) -> Any:
        array = arrays[_name(path)]
        return (
            jax.random.wrap_key_data(jax.numpy.asarray(array), impl=jax.random.key_impl(leaf))
            if is_key(leaf)
            else array
        )

    return jax.tree.map_with_path(fill, template)


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")
