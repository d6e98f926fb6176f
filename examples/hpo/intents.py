"""The classifier's data: its options, and the labelled rows that they lead to."""

import random
import unicodedata
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from common import data
from common.tables import Column, DataError

SHIPPED = Path(__file__).parent / "data" / "home_requests.csv"
_HELD_OUT = 0.25

Rows = list[tuple[str, ...]]


@dataclass
class DataArguments:
    dataset_name: str | None = field(default=None, metadata={"help": "A data set on the Hub, or a local folder."})
    dataset_config_name: str | None = None
    train_file: str | None = field(default=None, metadata={"help": "CSV, TSV, JSON, JSON Lines or Parquet."})
    validation_file: str | None = field(default=None, metadata={"help": "Default: a quarter of the training rows."})
    text_column: str | None = field(default=None, metadata={"help": "Default: text or sentence."})
    label_column: str | None = field(default=None, metadata={"help": "Default: label, labels, category or intent."})
    max_train_samples: int | None = field(default=None, metadata={"help": "Use a random subset of this size."})
    max_eval_samples: int | None = None
    max_seq_length: int = 128


def load(options: DataArguments, seed: int) -> tuple[Rows, Rows, list[str]]:
    """Training rows, validation rows and the labels."""
    data.check_positive(options, "max_train_samples", "max_eval_samples", "max_seq_length")
    wanted = [
        Column("--text_column", [options.text_column] if options.text_column else ["text", "sentence"]),
        Column(
            "--label_column",
            [options.label_column] if options.label_column else ["label", "labels", "category", "intent"],
        ),
    ]
    train_source, validation_source = _sources(options)
    train = data.rows_of(train_source, "training", wanted)
    random.Random(seed).shuffle(train)  # files are often sorted by label
    labels = sorted({label for _, label in train})
    if len(labels) < 2:
        raise DataError(f"The training data has one label only, {labels[0]!r}. Check --label_column.")
    _note_lookalikes(labels)
    if validation_source is None:
        cut = max(1, int(len(train) * _HELD_OUT))
        train, validation = train[cut:], train[:cut]
    else:
        validation = _with_known_labels(data.rows_of(validation_source, "validation", wanted), set(labels))
        random.Random(seed).shuffle(validation)
    return train[: options.max_train_samples], validation[: options.max_eval_samples], labels


def _sources(options: DataArguments) -> tuple[Any, Any]:
    if options.dataset_name and (options.train_file or options.validation_file):
        raise DataError("Give --dataset_name or files, not both.")
    if options.dataset_name:
        splits = data.load_splits(options.dataset_name, options.dataset_config_name)
        if "train" not in splits:
            raise DataError(f"{options.dataset_name} has no train split, only {', '.join(splits)}.")
        return splits["train"], splits.get("validation", splits.get("test"))
    train = options.train_file or data.channel_file("train")
    if options.validation_file and not train:
        raise DataError("--validation_file needs --train_file.")
    return train or SHIPPED, options.validation_file or data.channel_file("validation")


def _note_lookalikes(labels: list[str]) -> None:
    spellings: dict[str, list[str]] = {}
    for label in labels:
        spellings.setdefault(unicodedata.normalize("NFKC", label).casefold().rstrip("."), []).append(label)
    if alike := [" and ".join(map(repr, group)) for group in spellings.values() if len(group) > 1]:
        data.say(f"Note: these labels look alike but are separate classes: {'; '.join(alike[:5])}.")


def _with_known_labels(rows: Rows, known: set[str]) -> Rows:
    unseen = Counter(label for _, label in rows if label not in known)
    listed = ", ".join(f"{label!r} ({count})" for label, count in unseen.most_common(5))
    if unseen.total() == len(rows):
        raise DataError(f"No validation label occurs in the training data: {listed}. Spell them alike in both.")
    if unseen:
        data.say(f"Note: {unseen.total()} validation rows have a label unseen in training and are left out: {listed}.")
    return [row for row in rows if row[1] in known]
