"""The results of a sweep as netCDF and CSV."""

import contextlib
import io
from collections.abc import Iterator
from pathlib import Path

import xarray as xr

from lcmdp_jax.core import memory
from lcmdp_jax.files.arrays import DamagedFileError
from lcmdp_jax.files.atomic import replacing
from lcmdp_jax.files.manifests import read_manifest
from lcmdp_jax.files.paths import RESULTS_NAME, Location, destination, is_study, located
from lcmdp_jax.files.sheets import write_sheet
from lcmdp_jax.files.versions import check_version

FORMAT_VERSION = 1


def save_results(data: xr.Dataset, path: Location) -> None:
    """Write the results of a sweep as netCDF."""
    write_results(data, destination(path))


def write_results(data: xr.Dataset, path: Path) -> None:
    checksums = {name: {"fletcher32": True} for name, x in data.variables.items() if x.ndim and x.dtype.kind in "bif"}
    # HDF5 crashes the interpreter after a write of its own has failed, so it writes to memory.
    content = io.BytesIO()
    data.assign_attrs(format_version=FORMAT_VERSION).to_netcdf(content, engine="h5netcdf", encoding=checksums)
    with replacing(path) as temporary:
        temporary.write_bytes(content.getvalue())


def load_results(path: Location) -> xr.Dataset:
    """Read a netCDF file of results, or those of the study in a folder."""
    path = located(path)
    if path.is_dir():
        folder, path = path, path / RESULTS_NAME
        if not path.exists():
            raise ValueError(f"{folder} holds no results.nc; if its study was interrupted, run it again to finish it")
        if is_study(folder) and (aim := read_manifest(folder).get("unfinished")) and aim["episodes"]:
            raise ValueError(
                f"{folder} has not finished its extension to {aim['seeds']:,} seeds and {aim['episodes']:,} episodes; "
                f"run that again, or read {path} for the results from before it"
            )
    with open_results(path) as data:
        memory.require(data.nbytes, f"the results in {path}", "read a part of them with xarray.open_dataset")
        return data.load().drop_encoding()


@contextlib.contextmanager
def open_results(path: Path) -> Iterator[xr.Dataset]:
    """Open a file of results without reading its variables."""
    path.open("rb").close()  # so that a file that cannot be read is not called damaged
    try:
        with xr.open_dataset(path, engine="h5netcdf") as data:
            check_version(path, data.attrs.get("format_version"), FORMAT_VERSION)
            yield data
    except (OSError, KeyError, RuntimeError) as error:
        raise DamagedFileError(
            f"{path} is not a whole netCDF file of results; give a .nc file or a study's folder"
        ) from error


def export_csv(data: xr.Dataset, path: Location) -> None:
    """Write a row for each run and recorded episode. Policies and other arrays stay in the netCDF file."""
    table = data.drop_dims(set(data.dims) - {*data.regret.dims, "constraint"})
    order = [dim for dim in data.regret.dims if dim != "episode"] + [
        d for d in ("episode", "constraint") if d in table.dims
    ]
    write_sheet(table.to_dataframe(order).reset_index(), destination(path), FORMAT_VERSION)
