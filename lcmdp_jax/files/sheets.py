"""CSV files as people and spreadsheets save them."""

import csv
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from lcmdp_jax.core import memory
from lcmdp_jax.files.atomic import replacing

_SEPARATORS = ",;\t|"
_LINES_BEFORE_HEADER = 100
_BYTES_PER_CHARACTER = 30  # once every cell is a Python string
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")

_DECORATION = re.compile(r"[\s'\u2019$€£¥]")  # currency signs, and the marks that only ever group digits
_NUMBERS = {
    mark: re.compile(rf"[+-]?(?:[1-9]\d{{0,2}}(?:[{other}]\d{{3}})+|\d*)(?:[{mark}]\d*)?(?:[eE][+-]?\d+)?")
    for mark, other in (".,", ",.")
}


def column_name(heading: Any) -> str:
    """Return a heading in lower case, with its words joined by underscores."""
    return re.sub(r"[\s_-]+", "_", str(heading).strip().lower()).replace("nextstate", "next_state")


def read_sheet(path: Path, required: Collection[str]) -> tuple[pd.DataFrame, str]:
    """Return the cells under the line that has the required headings, as text by line number, and their separator."""
    memory.require(_BYTES_PER_CHARACTER * path.stat().st_size, "reading it", "build a sparse matrix instead")
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            lines = file.readlines()
        start, separator = _find_header(lines[:_LINES_BEFORE_HEADER], required)
        reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True)
        headings, rows = next(reader), dict(enumerate(reader, start + 2))
    except (UnicodeDecodeError, csv.Error) as error:
        raise ValueError(f"it is not UTF-8 text in rows ({error}); save it as CSV UTF-8") from error
    for line, row in rows.items():
        if len(row) > len(headings) and "".join(row[len(headings) :]).strip():
            raise ValueError(
                f"line {line} has {len(row)} cells, but there are {len(headings)} headings; "
                f"put quotes around any cell that holds {separator!r}"
            )
        row[:] = (row + [""] * len(headings))[: len(headings)]
    return pd.DataFrame(list(rows.values()), pd.Index(list(rows), name="line"), headings, object), separator


def _find_header(lines: list[str], required: Collection[str]) -> tuple[int, str]:
    found = {
        (start, separator): [*map(column_name, next(csv.reader([line], delimiter=separator, skipinitialspace=True)))]
        for start, line in enumerate(lines)
        for separator in _SEPARATORS
    }
    best = max(found, key=lambda place: len(set(required) & set(found[place])), default=None)
    if best is None or not set(required) & set(found[best]):
        raise ValueError(f"no line has the headings {', '.join(required)}; add one, and save the file as CSV UTF-8")
    return best


def place(cells: pd.Series | pd.DataFrame, position: Any) -> str:
    return f"{'line' if cells.index.name == 'line' else 'row'} {cells.index[position]}"


def as_numbers(cells: pd.DataFrame, separator: str = ",") -> pd.DataFrame:
    """Read columns of numbers. The cells that can be read only one way settle the decimal mark of the others."""
    if separator == ",":
        try:
            return _finite(cells.astype(float), cells)
        except (ValueError, TypeError):
            pass  # some cell is decorated, or wrong, and the careful reading below says which
    codes, texts = pd.factorize(cells.to_numpy(object).ravel(), use_na_sentinel=False)
    point, comma = (np.array([_number(text, mark) for text in texts]) for mark in ".,")
    only_point, only_comma = np.isnan(comma) & ~np.isnan(point), np.isnan(point) & ~np.isnan(comma)

    def first(chosen: np.ndarray) -> str:
        row, column = np.divmod(chosen[codes].argmax(), cells.shape[1])
        return f"{cells.columns[column]} in {place(cells, row)} is {cells.iloc[row, column]!r}"

    if only_point.any() and only_comma.any():
        raise ValueError(f"{first(only_point)}, but {first(only_comma)}; use one decimal mark throughout")
    if not (only_point | only_comma).any() and (unclear := (point != comma) & ~np.isnan(point)).any():
        raise ValueError(f"{first(unclear)}, whose mark may set off decimals or thousands; add a decimal, or drop it")
    numbers = (comma if only_comma.any() else point)[codes].reshape(cells.shape)
    return _finite(pd.DataFrame(numbers, cells.index, cells.columns), cells)


def _finite(numbers: pd.DataFrame, cells: pd.DataFrame) -> pd.DataFrame:
    for row, column in np.argwhere(~np.isfinite(numbers.to_numpy()))[:1]:
        cell = cells.iloc[row, column]
        shown = "empty" if pd.isna(cell) or not str(cell).strip() else repr(cell)
        raise ValueError(f"{cells.columns[column]} in {place(cells, row)} is {shown}; it must be a finite number")
    return numbers


def _number(cell: Any, mark: str) -> float:
    """Read a cell with this decimal mark, or return NaN. It may be a percentage, a fraction, or a debt in brackets."""
    if isinstance(cell, int | float | np.number):
        return float(cell)
    text = _DECORATION.sub("", str(cell)).replace("\u2212", "-")
    if text.startswith("(") and text.endswith(")"):
        return -_number(text[1:-1], mark)
    if text.endswith("%"):
        return _number(text[:-1], mark) / 100
    if fraction := re.fullmatch(r"(\d+)/([1-9]\d*)", str(cell).strip()):
        return int(fraction[1]) / int(fraction[2])
    if not _NUMBERS[mark].fullmatch(text) or not re.match(r"[+-]?[.,]?\d", text):
        return np.nan
    return float(text.replace(".,".replace(mark, ""), "").replace(mark, "."))


def as_text(label: Any) -> Any:
    """Keep a spreadsheet from running a name such as "=A1" as a formula."""
    return f"'{label}" if isinstance(label, str) and label.startswith(_FORMULA_STARTS) else label


def write_sheet(table: pd.DataFrame, path: Path, version: int) -> None:
    """Write a table whose last column is its format version."""
    texts = {name: column.map(as_text) for name, column in table.items() if column.dtype.kind not in "biuf"}
    with replacing(path) as temporary:
        table.assign(**texts, format_version=version).to_csv(temporary, index=False, encoding="utf-8-sig")  # type: ignore[arg-type]
