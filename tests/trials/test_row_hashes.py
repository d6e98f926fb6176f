"""A row has one hash, whatever holds it, whatever its columns are called and however it is padded."""

import time

import pytest
import torch

from hf_ddp_ext.trials.checks import row_hashes
from hf_ddp_ext.trials.checks.row_hashes import read, total

ROWS = [
    {
        "input_ids": [2 + (number * place) % 7 for place in range(1 + number % 5)],
        "attention_mask": [1] * (1 + number % 5),
        "label": number % 3,
        "text": f"row {number}",
        "image": [[number / 7, 0.5], [0.0, 1.0]],
        "answer": {"start": [number], "text": None if number % 2 else "yes"},
    }
    for number in range(700)
]


class Computed(torch.utils.data.Dataset):
    def __init__(self, rows, change):
        self.rows = rows
        self.change = change

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index] | self.change(self.rows[index])


def totals(data):
    return {name: total(hashes) for name, hashes in read(data).columns.items()}


def test_a_table_a_list_and_tensors_hash_alike():
    table = pytest.importorskip("datasets").Dataset.from_list(ROWS)
    tensors = Computed(ROWS, lambda row: {name: torch.tensor(row[name]) for name in ("input_ids", "label", "image")})
    assert read(table).rows().tolist() == read(ROWS).rows().tolist()
    assert totals(table.shuffle()) == totals(ROWS)
    assert totals(table.select(range(0, 700, 2))) == totals(ROWS[::2])
    assert totals(tensors) == totals(ROWS)


def test_names_do_not_count():
    renamed = [{f"the {name}": value for name, value in row.items()} for row in ROWS]
    assert total(read(renamed).rows()) == total(read(ROWS).rows())


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_does_not_count(side):
    def padded(row):
        def pad(values, filler):
            padding = [filler] * (8 - len(values))
            return padding + values if side == "left" else values + padding

        return {"input_ids": pad(row["input_ids"], 1), "attention_mask": pad(row["attention_mask"], 0)}

    assert totals(Computed(ROWS, padded)) == totals(ROWS)


@pytest.mark.parametrize(
    ("name", "value"),
    [("input_ids", [2, 4, 3, 5]), ("text", "x"), ("image", [[0.5, 8 / 7], [0.0, 1.0]]), ("answer", {"start": [9]})],
)
def test_one_changed_cell_changes_its_column_only(name, value):
    changed = totals([*ROWS[:8], ROWS[8] | {name: value}, *ROWS[9:]])
    assert [column for column, digest in totals(ROWS).items() if changed[column] != digest] == [name]


def test_tokens_are_told_from_other_columns():
    assert read(ROWS).tokens == {"input_ids", "attention_mask"}
    assert read([{"label_ids": [1, 2]}]).tokens == {"labels"}
    assert read([{"labels": [1.0, 0.0]}]).tokens == set()


def test_a_randomly_augmented_column_is_left_out_and_the_random_state_stays():
    before = torch.get_rng_state()
    hashes = read(Computed(ROWS, lambda row: {"image": torch.rand(2)}), ["image", "label"])
    assert list(hashes.columns) == ["labels"]
    assert torch.equal(before, torch.get_rng_state())


def test_a_stream_is_never_touched():
    class Stream(torch.utils.data.IterableDataset, Computed):
        def __iter__(self):
            return map(self.__getitem__, range(len(self)))

    touched = []
    assert read(Stream(ROWS, lambda row: touched.append(row) or {})) is None
    assert not touched


def test_slow_rows_and_large_tables_give_a_sample(monkeypatch):
    table = pytest.importorskip("datasets").Dataset.from_list(ROWS)
    whole = read(ROWS).rows().tolist()
    monkeypatch.setattr(row_hashes, "_READING_S", 0.1)
    monkeypatch.setattr(row_hashes, "_ARROW_BYTES", 20_000)
    for data in (table, Computed(ROWS, lambda row: time.sleep(0.002) or {})):
        sample = read(data)
        assert not sample.is_whole
        assert sample.rows().tolist() == whole[: len(sample.rows())]
