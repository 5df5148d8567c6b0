"""Reading a delimited text file, an xlsx workbook, a Parquet file or a DataFrame into a `Table`."""

import csv
import io
import re
import zipfile
from collections.abc import Callable, Iterator, Sequence
from compression import bz2, gzip, lzma, zstd
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice, takewhile
from os import PathLike
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
lazy import openpyxl
lazy import pyarrow.parquet as pq

from dbvae_lib.data.ids import format_id_sample
from dbvae_lib.data.schema import Schema
from dbvae_lib.data.tables import Source, Table, build_table
from dbvae_lib.data.validation import RowPattern, drop_non_data_rows
from dbvae_lib.utils.errors import CannotRun
from dbvae_lib.utils.memory import require_memory

_MEMORY_PER_BYTE = 8  # the size limit: the peak memory of dv.read per uncompressed byte, with a margin
_MIN_ROW_BYTES = 24  # shorter rows need as much memory as rows of this size
_CHUNK_BYTES = 2**22
_MAX_LINE_BYTES = 2**21  # pyarrow cannot parse a row that is longer than two of its blocks
_PARQUET_BATCH_ROWS = 2**13
_HEADER_SEARCH_ROWS = 50
_SEPARATORS = (",", ";", "\t", "|")
_DECOMPRESSORS: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".lzma": lzma.open,
    ".zst": zstd.open,
}
_UNSUPPORTED_SUFFIX = r"\.(xls[bm]?|ods|feather|arrow|orc|pkl|pickle|tar(\.\w+)?|tgz|7z|rar)$"
_JSON_START = r'\s*((\[\s*)?\{\s*"|\[\s*\[)'
_IGNORED_ZIP_PREFIXES = (".", "readme", "license", "licence")
_QUOTE_HINT = "Close the quote, or set quotes=False if quotation marks are ordinary characters in this file."


@dataclass(frozen=True)
class TableReader:
    """Reads tables. The fields are the options of `dv.read` for text files."""

    sep: str | None = None
    encoding: str = "utf-8"
    quotes: bool = True

    def read(self, source: Source, schema: Schema, header: Sequence[str] | None) -> Table:
        if isinstance(header, str | int):
            raise ValueError(f"{schema.header_option}= takes a list of column names, not {header!r}.")
        if isinstance(source, str | PathLike):
            try:
                table = self._read_file(Path(source).expanduser(), schema, header)
            except MemoryError:
                raise CannotRun(f"Reading {source} ran out of memory. Pass fewer rows or columns.") from None
        else:
            table = _read_frame(source, schema, "The DataFrame", header)
        return drop_non_data_rows(table, schema, has_explicit_header=header is not None)

    def _read_file(self, path: Path, schema: Schema, header: Sequence[str] | None) -> Table:
        if path.is_dir():
            raise FileNotFoundError(
                f"{path} is a directory. Use dv.load for a data set directory, or pd.read_parquet for a partitioned "
                "Parquet table."
            )
        if not path.is_file():
            raise FileNotFoundError(f"There is no file {path.absolute()}.")
        if re.search(_UNSUPPORTED_SUFFIX, path.name.lower()):
            raise schema.make_layout_error(f"{path} has an unsupported format.")
        match path.suffix.lower():
            case ".parquet" | ".pq":
                return _read_frame(_read_parquet(path), schema, str(path), header)
            case ".xlsx":
                return _read_workbook(path, schema, header)
            case _:
                try:
                    return _TextFile(path, self.encoding, self.quotes, schema).read_table(self.sep, header)
                except UnicodeError as error:
                    raise ValueError(
                        f"{path} is not {self.encoding} text ({error}). Set its encoding, such as encoding='cp1252' "
                        "or encoding='utf-16'."
                    ) from None


def _validate_size(path: Path, byte_count: int, row_count: int = 0) -> None:
    """Raise `CannotRun` if this much uncompressed content exceeds the size limit."""
    size = max(byte_count, _MIN_ROW_BYTES * row_count)
    require_memory(_MEMORY_PER_BYTE * size, f"Reading {path}", "Pass fewer rows or columns.")


@contextmanager
def _open_binary(path: Path) -> Iterator[IO[bytes]]:
    """Open `path`, and convert the errors of the library that decodes it. openpyxl alone raises many types."""
    with path.open("rb") as file:
        try:
            yield file
        except CannotRun, MemoryError:
            raise
        except Exception as error:
            raise ValueError(f"{path} is truncated, corrupt or not a supported {path.suffix} file: {error}") from None


def _read_frame(frame: Any, schema: Schema, source: str, header: Sequence[str] | None) -> Table:
    """Read a table of pandas, polars or pyarrow. A named index counts as a column."""
    if not isinstance(frame, pd.DataFrame):
        if not (hasattr(frame, "to_pandas") and hasattr(frame, "columns")):
            raise schema.make_layout_error(f"A {type(frame).__name__} is neither a file path nor a DataFrame.")
        frame = frame.to_pandas()
    frame = frame.copy(deep=False)
    for index, dtype in enumerate(frame.dtypes):
        # polars exports strings as Arrow string views, on which pandas supports few operations.
        if isinstance(dtype, pd.ArrowDtype) and pa.types.is_string_view(dtype.pyarrow_dtype):
            frame.isetitem(index, pd.array(pa.array(frame.iloc[:, index]).cast(pa.large_string()), dtype="str"))
    has_named_index = all(frame.index.names) and not set(frame.index.names) & set(frame.columns)
    return build_table(frame.reset_index() if has_named_index else frame, schema, source, header)


def _read_parquet(path: Path) -> pd.DataFrame:
    """Read in batches, because the metadata does not give the size of decoded dictionary columns."""
    with _open_binary(path) as file:
        parquet_file = pq.ParquetFile(file)
        batches, byte_count, validated_byte_count = [], 0, -_CHUNK_BYTES
        for batch in parquet_file.iter_batches(_PARQUET_BATCH_ROWS):
            batches.append(batch)
            byte_count += batch.get_total_buffer_size()
            if byte_count >= validated_byte_count + _CHUNK_BYTES:
                _validate_size(path, byte_count, parquet_file.metadata.num_rows)
                validated_byte_count = byte_count
        return pa.Table.from_batches(batches, parquet_file.schema_arrow).to_pandas(split_blocks=True)


def _read_workbook(path: Path, schema: Schema, header: Sequence[str] | None) -> Table:
    """Read the first sheet. Another sheet with the same header is an error, as it may continue the table."""
    with _open_binary(path) as file:
        with zipfile.ZipFile(file) as archive:
            _validate_size(path, sum(member.file_size for member in archive.infolist()))
        with closing(openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)) as workbook:
            first_sheet, *other_sheets = workbook.worksheets
            rows = dict(_iterate_sheet_rows(first_sheet))
            other_heads = {
                sheet.title: dict(islice(_iterate_sheet_rows(sheet), _HEADER_SEARCH_ROWS)) for sheet in other_sheets
            }
    if not rows:
        raise ValueError(f"The first sheet of {path} is empty. Move the table to the first sheet.")
    column_count = max(map(len, rows.values()))
    _validate_size(path, 4 * len(rows) * column_count)  # one distant cell pads every row
    padded_rows = [row + [""] * (column_count - len(row)) for row in rows.values()]
    frame = pd.DataFrame(padded_rows, index=list(rows), dtype=object)
    if header is not None:
        return build_table(frame, schema, str(path), header)
    head = [[str(cell).strip() for cell in row] for row in padded_rows[:_HEADER_SEARCH_ROWS]]
    header_row = schema.find_header_row(head)
    table = build_table(frame.iloc[header_row + 1 :], schema, str(path), head[header_row])
    RowPattern(table, schema).validate_title_rows({f"row {frame.index[row]}": head[row] for row in range(header_row)})
    if titles := [title for title, other in other_heads.items() if rows[frame.index[header_row]] in other.values()]:
        raise ValueError(
            f"{path} has the first sheet's columns in {titles} too. Select or concatenate the sheets with "
            "pd.read_excel, and pass the DataFrame."
        )
    return table


def _iterate_sheet_rows(sheet: Any) -> Iterator[tuple[int, list[Any]]]:
    """Yield the number and the values of each non-empty row."""
    sheet.reset_dimensions()  # some programs write dimensions that are too small, which would truncate the sheet
    for row_number, row in enumerate(sheet.rows, 1):
        values = [_get_cell_value(cell) for cell in row]
        while values and values[-1] == "":
            values.pop()
        if values:
            yield row_number, values


def _get_cell_value(cell: Any) -> Any:
    if cell.value is None or cell.data_type == "e":  # an error value, such as #N/A
        return ""
    # A spreadsheet keeps 15 digits. As a float, a longer id is rejected by format_id.
    return float(cell.value) if isinstance(cell.value, int) and abs(cell.value) >= 2**53 else cell.value


def _read_decompressed(path: Path) -> bytes:
    """Read in chunks, so that a compressed file is rejected before it expands beyond the size limit."""
    content, line_count = io.BytesIO(), 0
    with _open_binary(path) as file, _decompress_file(file, path.suffix.lower()) as stream:
        while chunk := stream.read(_CHUNK_BYTES):
            if len(chunk) > _MAX_LINE_BYTES and b"\n" not in chunk and b"\r" not in chunk:
                raise ValueError(f"it has a line of more than {_MAX_LINE_BYTES:,} bytes.")
            line_count += _count_byte(chunk, b"\n") or _count_byte(chunk, b"\r")
            _validate_size(path, content.tell() + len(chunk), line_count)
            content.write(chunk)
    return content.getvalue()


def _count_byte(content: bytes, byte: bytes) -> int:
    """Return `content.count(byte)`, which is several times slower and would add 5% to `dv.read`."""
    return int(np.count_nonzero(np.frombuffer(content, np.uint8) == ord(byte)))


def _decompress_file(file: IO[bytes], suffix: str) -> IO[bytes]:
    if suffix != ".zip":
        return _DECOMPRESSORS[suffix](file) if suffix in _DECOMPRESSORS else file
    archive = zipfile.ZipFile(file)
    files = [name for name in archive.namelist() if not name.endswith("/")]
    tables = [name for name in files if not PurePosixPath(name).name.lower().startswith(_IGNORED_ZIP_PREFIXES)]
    if len(tables) != 1:
        raise ValueError(f"expected one table, but it has {format_id_sample(tables)}. Extract the one to read.")
    return archive.open(tables[0])


class _Record(NamedTuple):
    """One CSV row. It spans several lines if a quoted cell has a line break."""

    first_line_number: int
    lines: list[str]
    cells: list[str]

    @property
    def last_line_number(self) -> int:
        return self.first_line_number + len(self.lines) - 1


class _Layout(NamedTuple):
    sep: str
    column_names: list[str]
    skipped_line_count: int  # the header and the lines above it


@dataclass(frozen=True)
class _TextFile:
    """A delimited text file. pyarrow parses the rows; the csv module finds the header and the line numbers."""

    path: Path
    encoding: str
    quotes: bool
    schema: Schema

    def read_table(self, sep: str | None, header: Sequence[str] | None) -> Table:
        content = _read_decompressed(self.path)
        layout = self._find_layout(content, sep, header)
        has_quotes = self.quotes and b'"' in content
        parsed = self._parse_rows(content, layout, has_quotes)
        title_records = takewhile(
            lambda record: record.last_line_number < layout.skipped_line_count,
            self._iterate_records(content, layout.sep),
        )
        title_rows = {f"line {record.first_line_number}": record.cells for record in title_records}
        is_multiline = has_quotes and any(_has_line_breaks(column) for column in parsed.columns)
        data_records = self._iterate_data_records(content, layout) if is_multiline else ()
        del content, title_records  # lowers the peak memory; only an error reads the file again, for its line number
        locate_line = partial(self._locate_line, layout)
        table = build_table(parsed.to_pandas(), self.schema, str(self.path), layout.column_names, locate_line)
        pattern = RowPattern(table, self.schema)
        pattern.validate_title_rows(title_rows)
        for record in data_records:
            self._validate_quotes(record, layout.sep, pattern)
        return table

    def _iterate_lines(self, content: bytes) -> Iterator[str]:
        text = io.TextIOWrapper(io.BytesIO(content), self.encoding, newline="")
        return chain([text.readline().removeprefix("\ufeff")], text)

    def _iterate_records(self, content: bytes, sep: str) -> Iterator[_Record]:
        line_number, record_lines = 1, []

        def collect_lines() -> Iterator[str]:
            for line in self._iterate_lines(content):
                record_lines.append(line)
                yield line

        try:
            for cells in csv.reader(collect_lines(), delimiter=sep, quotechar='"' if self.quotes else None):
                yield _Record(line_number, record_lines, cells)
                line_number, record_lines = line_number + len(record_lines), []
        except csv.Error as error:
            raise ValueError(f"{self.path}, line {line_number}: {error}. Is a quote open? {_QUOTE_HINT}") from None

    def _iterate_data_records(self, content: bytes, layout: _Layout) -> Iterator[_Record]:
        records = self._iterate_records(content, layout.sep)
        return (record for record in records if record.first_line_number > layout.skipped_line_count)

    def _locate_line(self, layout: _Layout, row: int) -> str:
        """Return the line of a parsed row. pyarrow keeps exactly the records with the header's cell count."""
        records = self._iterate_data_records(_read_decompressed(self.path), layout)
        parsed_records = (record for record in records if len(record.cells) == len(layout.column_names))
        record = next(islice(parsed_records, row, None), None)
        return f"line {record.first_line_number}" if record else "its last line"

    def _list_candidate_layouts(self, content: bytes, sep: str) -> list[_Layout]:
        """Return a layout for each of the first non-blank rows, with that row as the header."""
        layouts = (
            _Layout(sep, [cell.strip().strip('"') for cell in record.cells], record.last_line_number)
            for record in self._iterate_records(content, sep)
        )
        return list(islice((layout for layout in layouts if any(layout.column_names)), _HEADER_SEARCH_ROWS))

    def _find_layout(self, content: bytes, sep: str | None, header: Sequence[str] | None) -> _Layout:
        first_lines = list(islice(self._iterate_lines(content), _HEADER_SEARCH_ROWS))
        if re.match(_JSON_START, "".join(first_lines)):  # with header=, JSON Lines would parse as CSV
            raise self.schema.make_layout_error(f"{self.path} is not delimited text.", first_lines)
        if sep and (len(sep) > 1 or not sep.isascii() or sep in '"\r\n'):
            raise self.schema.make_layout_error(f"{self.path}: sep={sep!r} is not supported.", first_lines)
        candidates = {mark: self._list_candidate_layouts(content, mark) for mark in ([sep] if sep else _SEPARATORS)}
        if not all(candidates.values()):
            raise ValueError(f"{self.path} is empty.")
        if header:
            matching_sep = max(candidates, key=lambda mark: len(candidates[mark][0].column_names) == len(header))
            layout = _Layout(matching_sep, list(header), 0)
        else:
            layouts = sorted(
                chain(*candidates.values()), key=lambda each: (each.skipped_line_count, -len(each.column_names))
            )
            layout = layouts[self.schema.find_header_row([each.column_names for each in layouts])]
        self.schema.match_columns(layout.column_names, str(self.path), first_lines)
        return layout

    def _parse_rows(self, content: bytes, layout: _Layout, has_quotes: bool) -> pa.Table:
        labels = [str(index) for index in range(len(layout.column_names))]
        try:
            return pa.csv.read_csv(
                pa.py_buffer(content),
                pa.csv.ReadOptions(skip_rows=layout.skipped_line_count, column_names=labels, encoding=self.encoding),
                pa.csv.ParseOptions(
                    delimiter=layout.sep,
                    quote_char='"' if has_quotes else False,
                    newlines_in_values=has_quotes,
                    invalid_row_handler=lambda row: "error" if row.text.strip(f"{layout.sep} \t") else "skip",
                ),
                pa.csv.ConvertOptions(column_types=dict.fromkeys(labels, pa.large_string())),
            )
        except pa.ArrowInvalid as error:
            self._validate_cell_counts(content, layout)
            raise ValueError(f"{self.path} has no rows that can be read ({error}).") from None

    def _validate_cell_counts(self, content: bytes, layout: _Layout) -> None:
        for record in self._iterate_data_records(content, layout):
            self._validate_quotes(record, layout.sep, None)
            if len(record.cells) != len(layout.column_names) and record.lines[0].strip(f"{layout.sep} \t\r\n"):
                problem = (
                    f"{self.path}, line {record.first_line_number}: {len(record.cells)} cells with "
                    f"sep={layout.sep!r}, but the header has {len(layout.column_names)}."
                )
                if len(record.lines) > 1:
                    raise ValueError(f"{problem} {_QUOTE_HINT}")
                raise self.schema.make_layout_error(f"{problem} Fix or delete the line.", self._iterate_lines(content))

    def _validate_quotes(self, record: _Record, sep: str, pattern: RowPattern | None) -> None:
        """Raise if an unbalanced quote has merged several rows into one cell. Quoted multiline text is valid."""
        if len(record.lines) == 1 and '"' not in record.lines[0]:
            return
        is_multiline = any("\n" in cell or "\r" in cell for cell in record.cells)
        if is_multiline and (not _is_valid_csv(record.lines, sep) or _contains_rows(record.lines, sep, pattern)):
            raise ValueError(
                f"{self.path}, line {record.first_line_number}: a quote opens here and extends to line "
                f"{record.last_line_number}. {_QUOTE_HINT}"
            )


def _has_line_breaks(column: pa.ChunkedArray) -> bool:
    buffers = (chunk.buffers()[2].to_pybytes() for chunk in column.chunks)  # much faster than a search per cell
    return any(b"\n" in buffer or b"\r" in buffer for buffer in buffers)


def _is_valid_csv(lines: list[str], sep: str) -> bool:
    """Return whether every quote that opens a cell closes at the end of that cell."""
    try:
        list(csv.reader(lines, delimiter=sep, strict=True))
    except csv.Error:
        return False
    return True


def _contains_rows(lines: list[str], sep: str, pattern: RowPattern | None) -> bool:
    """Return whether at least two `lines` are complete data rows. In prose, a space follows the separator."""
    if pattern is None:
        return False
    candidates = [line for line in lines if line.count(sep) >= pattern.column_count - 1]
    candidates = [line for line in candidates if not line.partition(sep)[2].startswith(" ")]
    if len(candidates) < 2:
        return False
    return sum(pattern.matches_row(line.rstrip("\r\n").replace('"', "").split(sep)) for line in candidates) >= 2
