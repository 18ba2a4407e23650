"""Reads the rows of CSV, TSV and Parquet files as records, with only the columns that count."""

import contextlib
import csv
import itertools
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import InputError, first_line
from . import files
from .files import Record, RecordTooLong
from .records import FIELDS, LAYOUTS, has_layout

_DELIMITERS = ",\t;|"
_MOST_TITLE_LINES, _LONGEST_TITLE = 20, 4096
_ROWS_AT_ONCE = 8  # of Parquet, where each may be as long as a record can be


class _Header(NamedTuple):
    line: int
    names: list[str]
    delimiter: str
    spaced: bool  # a space follows each delimiter, and is no part of a cell


def _columns(path: Path, names: list[str]) -> dict[str, int]:
    """The place of each column that is a field of a record."""
    fields = [name.strip("\ufeff \t\xa0").lower() for name in names]
    for field in FIELDS:
        if fields.count(field) > 1:
            raise InputError(f'{path} has several columns named "{field}". Keep one.')
    return {field: index for index, field in enumerate(fields) if field in FIELDS}


def _lines(path: Path) -> Iterator[str]:
    """One that is too long for a record is cut after the limit."""
    begun: list[str] = []
    size = 0
    for chunk in files.read_chunks(path):
        *ends, rest = chunk.split("\n")
        for end in ends:
            yield "".join([*begun, end, "\n"])
            begun, size = [], 0
        begun.append(rest)
        if (size := size + len(rest)) > files.MOST_RECORD_CHARACTERS:
            break
    yield "".join(begun)


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _header(path: Path, lines: Iterator[str]) -> _Header:
    """The first line that names a record's fields. Titles above it must have fewer cells."""
    own, titles = "\t" if files.format_of(path) == ".tsv" else ",", list[str]()
    for number, line in enumerate(itertools.islice(lines, _MOST_TITLE_LINES), 1):
        if len(line) > files.MOST_RECORD_CHARACTERS:
            raise RecordTooLong(path, f"line {number}")
        for delimiter in own + _DELIMITERS:
            names = _cells(line, delimiter)
            if has_layout(_columns(path, names)) and all(
                _filled(_cells(title, delimiter)) < max(_filled(names), 2) for title in titles
            ):
                spaced = 0 < line.count(delimiter) == line.count(f"{delimiter} ")
                return _Header(number, names, delimiter, spaced)
        if len(line) > _LONGEST_TITLE:
            break
        titles.append(line)
    raise InputError(
        f"{path} needs a header that names its columns: {LAYOUTS}. "
        "To read it as plain text, rename it to .txt."
    )


def _rows(path: Path, lines: Iterator[str], header: _Header) -> Iterator[Record]:
    """The cells of each row below the header."""
    start, size = header.line + 1, 0

    def measured() -> Iterator[str]:
        nonlocal size
        for line in lines:
            if (size := size + len(line)) > files.MOST_RECORD_CHARACTERS:
                raise RecordTooLong(path, f"line {start}")
            yield line

    reader = csv.reader(
        measured(), delimiter=header.delimiter, skipinitialspace=header.spaced, strict=True
    )
    try:
        for cells in reader:
            yield f"line {start}", cells
            start, size = header.line + reader.line_num + 1, 0
    except csv.Error as error:
        raise InputError(
            f"{path}, line {start}, has a stray quotation mark ({error}). Put the whole cell in "
            "quotation marks, and double those within it."
        ) from None


def csv_records(path: Path) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), files.MOST_RECORD_CHARACTERS))
    lines = _lines(path)
    header = _header(path, lines)
    columns, names = _columns(path, header.names), list(header.names)
    while not names[-1].strip():
        names.pop()
    for where, cells in _rows(path, lines, header):
        blank = not _filled(cells) and not len(cells) == len(names) == 1  # that is an empty text
        if blank or cells[: len(names)] == names:  # files that were joined repeat their header
            continue
        if len(cells) < len(names) or _filled(cells[len(names) :]):
            raise InputError(
                f"{path}, {where}, has {len(cells)} cells where the header has {len(names)}. A "
                f"cell that holds {header.delimiter!r} or a line break must be in quotation marks."
            )
        yield where, {field: cells[index] for field, index in columns.items()}


@contextlib.contextmanager
def _seekable(path: Path) -> Iterator[Any]:
    """Parquet is read from its end, so a compressed file is unpacked onto the disk."""
    with files.unpacked(path) as file:
        if not files.is_packed(path):
            yield file
            return
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(file, copy)
            yield copy


def _parquet_record(path: Path, where: str, row: Any, names: dict[str, str]) -> dict[str, Any]:
    """`row` is a batch of one. Beside a text, other columns are left as they are."""
    record, size = {}, 0
    for field in sorted(names, key=lambda field: field != "text"):
        cell = row[names[field]]
        if hasattr(cell, "dictionary_decode"):  # a categorical cell's size is that of all values
            cell = cell.dictionary_decode()
        if (size := size + cell.nbytes) > files.MOST_RECORD_CHARACTERS:
            raise RecordTooLong(path, where)
        try:
            record[field] = cell[0].as_py()
        except (ValueError, OverflowError, KeyError) as error:  # such as a date beyond Python's
            cause = first_line(error)
            raise InputError(f'{path}, {where}, has an unreadable "{field}": {cause}.') from None
        if field == "text" and record[field] and isinstance(record[field], str):
            break
    return record


def _mean_row_bytes(group: Any, columns: list[str]) -> float:
    """By a row group's metadata, which is known before anything is unpacked."""
    leaves = map(group.column, range(group.num_columns))
    read = (leaf for leaf in leaves if leaf.path_in_schema.partition(".")[0] in columns)
    return sum(leaf.total_uncompressed_size for leaf in read) / max(group.num_rows, 1)


def _parquet_rows(path: Path, table: Any) -> Iterator[Record]:
    every = table.schema_arrow.names
    names = {field: every[index] for field, index in _columns(path, every).items()}
    if not has_layout(names):
        raise InputError(f"{path} needs these columns: {LAYOUTS}.")
    columns, number = list(names.values()), 0
    for group in range(table.num_row_groups):
        if _mean_row_bytes(table.metadata.row_group(group), columns) > files.MOST_RECORD_CHARACTERS:
            raise RecordTooLong(path, f"row {number + 1} or one soon after it")
        for batch in table.iter_batches(_ROWS_AT_ONCE, [group], columns, use_threads=False):
            for at in range(len(batch)):
                number += 1
                where = f"row {number}"
                yield where, _parquet_record(path, where, batch.slice(at, 1), names)


def parquet_records(path: Path) -> Iterator[Record]:
    import pyarrow.parquet  # slow to import, and seldom needed

    with _seekable(path) as file:
        try:
            # Without a buffer's size, a whole column of a row group is read at once.
            table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            yield from _parquet_rows(path, table)
        except (pyarrow.ArrowException, OSError, UnicodeError) as error:
            raise InputError(f"{path} is not a Parquet file: {first_line(error)}") from None
