"""The examples' reader, on files as people save them."""

import json

import datasets
import pytest

from common import data, tables
from common.tables import Column, DataError

WANTED = [Column("--text_column", ["text"]), Column("--label_column", ["label"])]
ROWS = [('café, "au lait"; €2', "NA"), ("None", "007"), ("two\nlines", "1.50")]
CSV = 'text,label\n"café, ""au lait""; €2",NA\nNone,007\n"two\nlines",1.50\n'
RECORDS = [{"text": text, "label": label} for text, label in ROWS]
SEMICOLONS = CSV.replace(",label", ";label").replace(",NA", ";NA").replace(",0", ";0").replace(",1", ";1")


def read(tmp_path, content, name="mes données é.csv"):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return data.rows_of(path, "training", WANTED)


@pytest.mark.parametrize(
    "content",
    [
        *(CSV.encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")),
        CSV.encode("cp1252"),
        CSV + "\x1a",
        CSV.replace("\n", "\r\n"),
        "sep=;\n" + SEMICOLONS,
        SEMICOLONS.replace(";l", "\tl").replace(";N", "\tN").replace(";0", "\t0").replace(";1", "\t1"),
        CSV.replace("text,label", " Text , LABEL ,,"),
        'Export of "tickets, May\n,\n\n' + CSV.replace("007\n", "007\n,\n\n"),
        json.dumps(RECORDS, indent=2),
        f"```csv\n{CSV}```\n",
        f"```json\n{json.dumps(RECORDS)}\n```",
        "# exported in May\n" + "\n".join(map(json.dumps, RECORDS)),
        json.dumps({"data": RECORDS}),
        "\n\n".join(map(json.dumps, RECORDS)).replace('"1.50"', "1.50").encode("utf-16"),
    ],
)
def test_any_saving_gives_the_same_rows(tmp_path, content):
    assert read(tmp_path, content) == ROWS


def test_windows_1252_that_looks_like_utf8_in_places(tmp_path):
    assert read(tmp_path, "text,label\n„groß“,x\n".encode("cp1252")) == [("„groß“", "x")]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("cell", ["café", "don't €2", "<meta charset=utf-16> é", "\x1b[0m\x01"])
def test_one_odd_cell_at_the_end_of_a_long_file(tmp_path, cell, encoding):
    assert read(tmp_path, ("text,label\n" + f"{'a' * 999},b\n" * 300 + f"{cell},c").encode(encoding))[-1] == (cell, "c")


def test_a_file_that_is_not_utf8_gets_a_note_that_shows_how_it_was_read(tmp_path, capsys):
    read(tmp_path, "text,label\né,a\n".encode() + "é,b\n".encode("cp1252"))
    assert "read as Windows-1252. If 'Ã©,a' looks wrong" in capsys.readouterr().out


def test_parquet(tmp_path):
    datasets.Dataset.from_list(RECORDS).to_parquet(tmp_path / "rows.parquet")
    assert data.rows_of(tmp_path / "rows.parquet", "training", WANTED) == ROWS


def test_empty_cells_are_counted(tmp_path, capsys):
    assert read(tmp_path, CSV + "no label,\n,no text\n") == ROWS
    assert "2 of 5 rows have an empty cell" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("sentence;kind\na;b\n", "no column 'text'. The columns found are 'sentence', 'kind'"),
        ("text,label,Text\na,b,c\n", "appears twice"),
        ("text,label\nwell, then,b\n", "line 2 has 3 cells"),
        ('text,label\na,b\n"open,c\nd,e\n', "line 3 has a quote that is not closed"),
        ("text,label\na,b\nこれは、テストです,b\n".encode("shift_jis"), "unknown encoding"),
        ('{"text": "a", "label": "b"}\n{"text": "a",\n', "not valid JSON"),
        ('[{"text": ["a"], "label": "b"}]', "holds a list"),
        ("text,label\n" + "a,b\n" * 9 + "c\0,d\n", "no text"),
        ('words,kind\n"see\n{""a"": 1}",b\n', "The columns found are 'words', 'kind'"),
        (b"PK\x03\x04...", "Excel"),
        ("text,label\n", "no rows"),
        (" \n", "empty"),
        pytest.param("text,label\n" + "a" * (tables.MAX_ROW_CHARS + 1) + ",b\n", "line 2 is longer", id="long line"),
    ],
)
def test_what_is_ambiguous_is_refused_with_the_cause(tmp_path, content, cause):
    with pytest.raises(DataError, match=cause):
        read(tmp_path, content)
