"""Reading a table as people really save it. Every cell stays text."""

import csv
import io
import json
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import chardet

MAX_ROW_CHARS = 5_000_000
_HEADER_WITHIN_ROWS = 50
_DELIMITERS = ",;\t|"
_JSON_START = re.compile(r'\s*(\[\s*[\[{\]]|\{\s*["}])')
_NOT_TEXT = {b"PK\x03\x04": "an Excel workbook or a zip archive", b"\xd0\xcf\x11\xe0": "an Excel workbook"}
_NOT_TEXT |= {b"\x1f\x8b": "compressed with gzip", b"%PDF": "a PDF"}
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")


class DataError(ValueError):
    """A problem with the user's data. The message has the cause and the remedy."""


@dataclass(frozen=True)
class Column:
    flag: str | None
    """The option that names it, if there is one."""
    names: Sequence[str]
    """The user's name for it, or else the usual ones in order of preference."""
    required: bool = True


@dataclass
class Table:
    columns: list[list[str]]
    """In the order asked for. A column that is absent, and not required, is all empty."""
    notes: list[str] = field(default_factory=list)


def read(path: str | Path, wanted: Sequence[Column]) -> Table:
    """CSV, TSV, JSON, JSON Lines or Parquet, told apart by content and not by extension."""
    try:
        data = Path(path).expanduser().read_bytes()
        if data.startswith(b"PAR1") and data.endswith(b"PAR1"):
            return _from_parquet(data, wanted)
        for start, kind in _NOT_TEXT.items():
            if data.startswith(start):
                raise DataError(f"it is {kind}. Save it as CSV, JSON or Parquet.")
        text, notes = _decode(data)
        del data
        text = _without_wrapping(text)
        _refuse_long_line(text)
        table = from_records(_json_records(text), wanted) if _JSON_START.match(text) else _from_delimited(text, wanted)
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}. Check the path.") from None
    except DataError as error:
        raise DataError(f"{path}: {error}") from None
    table.notes[:0] = notes
    return table


def from_records(records: Iterable[Mapping[str, Any]], wanted: Sequence[Column]) -> Table:
    records = list(records)
    found = list({_key(name): name for record in records for name in record}.values())
    if not records:
        raise DataError("there are no rows.")
    keys = [None if index is None else _key(found[index]) for index in _locate_or_explain(found, wanted)]
    columns: list[list[str]] = [[] for _ in wanted]
    for number, record in enumerate(records, 1):
        if all(value in (None, "") for value in record.values()):
            continue
        for key, column in zip(keys, columns, strict=True):
            values = [value for name, value in record.items() if _key(name) == key]
            if len(values) > 1:
                raise DataError(f"row {number} has the column {key!r} twice. Rename one.")
            column.append(_cell(values[0] if values else None, f"row {number}"))
    return Table(columns)


def _from_parquet(data: bytes, wanted: Sequence[Column]) -> Table:
    import pyarrow
    import pyarrow.parquet
    from datasets import Dataset

    try:
        return from_dataset(Dataset(pyarrow.parquet.read_table(io.BytesIO(data))), wanted)
    except pyarrow.ArrowException as error:
        raise DataError(f"it is a damaged Parquet file ({error}). Export it again.") from None


def from_dataset(dataset: Any, wanted: Sequence[Column]) -> Table:
    """From a datasets.Dataset. Class labels become their names."""
    columns = []
    for index in _locate_or_explain(dataset.column_names, wanted):
        name = None if index is None else dataset.column_names[index]
        values = [None] * len(dataset) if name is None else dataset[name][:]
        if classes := getattr(dataset.features.get(name), "names", None):
            values = [None if value is None or value < 0 else classes[value] for value in values]
        columns.append([_cell(value, f"row {number}") for number, value in enumerate(values, 1)])
    return Table(columns)


def _decode(data: bytes) -> tuple[str, list[str]]:
    encoding = str(chardet.detect(data, max_bytes=len(data) + 1, include_encodings=_ENCODINGS)["encoding"])
    try:
        text = data.decode(encoding)
    except (UnicodeDecodeError, LookupError):
        raise DataError("it is no text, or is in an unknown encoding. Save it as CSV or JSON, in UTF-8.") from None
    if encoding.lower().startswith("utf") or not (sample := re.search(r"[^\0-\x7f].{0,30}", text)):
        return text, []
    return text, [f"it is not UTF-8, and was read as {encoding}. If {sample[0]!r} looks wrong, save it as UTF-8"]


def _without_wrapping(text: str) -> str:
    """Remove what editors and chat windows put around a table, and make all line ends alike."""
    text = text.lstrip("\ufeff").rstrip("\0\x1a").replace("\r\n", "\n").replace("\r", "\n")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise DataError(f"line {line} has a NUL byte. Remove it, or if this is no text file, save it as CSV or JSON.")
    if text.lstrip().startswith("```") and text.rstrip().endswith("\n```"):  # pasted with its Markdown fence
        text = re.sub("```.*", "", text, count=1).rstrip().removesuffix("```")
    if not text.strip():
        raise DataError("it is empty.")
    return text


def _refuse_long_line(text: str) -> None:
    if text.lstrip()[:1] in "[{":
        return  # a JSON array may be one line; its cells are measured instead
    start = 0
    while len(text) - start > MAX_ROW_CHARS:
        end = text.rfind("\n", start, start + MAX_ROW_CHARS + 1)
        if end < 0:
            raise _too_long(f"line {text.count(chr(10), 0, start) + 1}")
        start = end + 1


def _too_long(where: str) -> DataError:
    return DataError(
        f"{where} is longer than the limit of {MAX_ROW_CHARS:,} characters. Shorten it, or look for an unclosed quote."
    )


def _json_records(text: str) -> Iterator[Mapping[str, Any]]:
    decoder = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda name: None, strict=False)
    blank = re.compile(r"[\s\ufeff]*")
    values, position = [], blank.match(text).end()  # type: ignore[union-attr]
    try:
        while position < len(text):
            value, position = decoder.raw_decode(text, position)
            values.append(value)
            position = blank.match(text, position).end()  # type: ignore[union-attr]
    except json.JSONDecodeError as error:
        raise DataError(
            f"line {error.lineno}, column {error.colno} is not valid JSON ({error.msg}). Correct it."
        ) from None
    except RecursionError:
        raise DataError("its JSON is nested too deeply to be a table.") from None
    if len(values) == 1 and isinstance(values[0], dict):
        lists = [part for part in values[0].values() if isinstance(part, list) and part and isinstance(part[0], dict)]
        if len(lists) > 1:
            raise DataError(f"it holds several tables ({', '.join(values[0])}). Put each in a file of its own.")
        values = lists or values  # such as {"data": [...]}
    for number, record in enumerate(
        (each for value in values for each in (value if isinstance(value, list) else [value])), 1
    ):
        if record is not None and not isinstance(record, dict):
            raise DataError(f'row {number} is not a JSON object. Write each row as {{"column": "value"}}.')
        yield record or {}


def _from_delimited(text: str, wanted: Sequence[Column]) -> Table:
    csv.field_size_limit(MAX_ROW_CHARS)
    lines = text.split("\n", _HEADER_WITHIN_ROWS)[:_HEADER_WITHIN_ROWS]
    # Each line is read by itself, so that a quote in a title cannot swallow the header.
    rows = [(n, mark, _split_line(line, mark)) for n, line in enumerate(lines) for mark in _DELIMITERS]
    fits = [(n, mark, cells) for n, mark, cells in rows if _locate(cells, wanted) is not None]
    if not fits:
        if records := _json_below_title(text, lines):
            return from_records(records, wanted)
        likeliest = max(
            rows[: 10 * len(_DELIMITERS)], key=lambda row: (min(sum(map(bool, row[2])), 2), -row[0], len(row[2]))
        )
        _locate_or_explain([cell.strip() for cell in likeliest[2] if cell.strip()], wanted)
    first, mark, header = max(fits, key=lambda row: (-row[0], len(row[2])))
    indices = _locate_or_explain(header, wanted)
    try:
        return _read_rows(text, first, mark, header, indices, csv.QUOTE_MINIMAL)
    except DataError:
        if mark != "\t" or any(line.count("\t") != len(header) - 1 for line in text.split("\n")[first:] if line):
            raise
        return _read_rows(text, first, mark, header, indices, csv.QUOTE_NONE)  # TSV often has no quoting at all


def _json_below_title(text: str, first_lines: list[str]) -> list[Mapping[str, Any]]:
    start = 0
    for line in first_lines:
        if _JSON_START.match(text, start):
            with suppress(DataError):  # it was a cell of a delimited file after all
                return list(_json_records(text[start:]))
            break
        start += len(line) + 1
    return []


def _split_line(line: str, mark: str) -> list[str]:
    return next(csv.reader([line[:10_000]], delimiter=mark, skipinitialspace=mark != "\t"), [])


def _read_rows(text: str, first: int, mark: str, header: list[str], indices: list[int | None], quoting: Any) -> Table:
    lines = islice(io.StringIO(text), first + 1, None)
    # Spaces after a closing quote are harmless, but the strict reader, which finds unclosed quotes, refuses them.
    padded = (re.sub(r'" +$', '"', line) for line in lines)
    reader = csv.reader(padded, delimiter=mark, quoting=quoting, strict=True, skipinitialspace=mark != "\t")
    columns: list[list[str]] = [[] for _ in indices]
    width = max(index for index, name in enumerate(header) if name.strip()) + 1
    line = first + 2
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells[width:]):
                raise DataError(
                    f"line {line} has {len(cells)} cells, but the header has {width}. Put quotes around any text that "
                    f"contains {mark!r}."
                )
            if any(cell.strip() for cell in cells) and cells != header:
                for index, column in zip(indices, columns, strict=True):
                    column.append(
                        _cell(cells[index] if index is not None and index < len(cells) else "", f"line {line}")
                    )
            line = first + 2 + reader.line_num
    except csv.Error as error:
        if "limit" in str(error):
            raise _too_long(f"the row at line {line}") from None
        raise DataError(
            f'the row at line {line} has a quote that is not closed, or one in the middle of quoted text. Write "" for '
            "a quote inside quotes."
        ) from None
    if not columns[0]:
        raise DataError("there is a header but no rows.")
    return Table(columns)


def _key(name: str) -> str:
    return re.sub(r"[\s_\-\ufeff\u200b]+", " ", unicodedata.normalize("NFC", name)).strip().casefold()


def _locate(found: Sequence[str], wanted: Sequence[Column]) -> list[int | None] | None:
    keys = [_key(name) for name in found]
    indices = [next((keys.index(_key(name)) for name in column.names if _key(name) in keys), None) for column in wanted]
    complete = all(index is not None or not column.required for index, column in zip(indices, wanted, strict=True))
    return indices if complete else None


def _locate_or_explain(found: Sequence[str], wanted: Sequence[Column]) -> list[int | None]:
    listed = ", ".join(repr(name[:40]) for name in found[:30])
    indices = _locate(found, wanted)
    if indices is None:
        column = next(column for column in wanted if _locate(found, [column]) is None)
        names = " or ".join(map(repr, column.names))
        remedy = f"Name one with {column.flag}." if column.flag else "Rename one in the file."
        raise DataError(f"there is no column {names}. The columns found are {listed}. {remedy}")
    for index in indices:
        if index is not None and sum(_key(name) == _key(found[index]) for name in found) > 1:
            raise DataError(f"the column {found[index].strip()!r} appears twice among {listed}. Rename one.")
    return indices


def _cell(value: Any, where: str) -> str:
    if isinstance(value, list | dict | bytes):
        raise DataError(
            f"{where} holds a {type(value).__name__} where text is expected. Choose a column of plain values."
        )
    text = "" if value is None or value != value else str(value).lower() if isinstance(value, bool) else str(value)
    if len(text) > MAX_ROW_CHARS:
        raise _too_long(where)
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n").strip())
