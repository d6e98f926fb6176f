"""What the benchmarks share: starting ranks, and reading data."""

import csv
import os
import random
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from hf_ddp_ext.environments.network import free_port

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
ONE_CORE_EACH = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "TOKENIZERS_PARALLELISM": "false"}


def two_ranks() -> list[str]:
    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *address]


def timed(commands: list[list[str]], log: Path) -> float:
    """Seconds until all the commands, started together, have ended."""
    began = time.perf_counter()
    with log.open("w") as file:
        processes = [
            subprocess.Popen(words, env=os.environ | ONE_CORE_EACH, stdout=file, stderr=file) for words in commands
        ]
        codes = [process.wait() for process in processes]
    if any(codes):
        raise SystemExit(log.read_text()[-4000:])
    return time.perf_counter() - began


def read_csv(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def intents(path: Path, count: int, tokenizer: Any) -> list[dict[str, Any]]:
    """A sample of every eighth intent of a Banking77 file, which makes ten."""
    rows = read_csv(path)
    labels = {name: index for index, name in enumerate(sorted({row["category"] for row in rows})[::8])}
    chosen = random.Random(0).sample([row for row in rows if row["category"] in labels], count)
    return [
        dict(tokenizer(row["text"], truncation=True, max_length=32), labels=labels[row["category"]]) for row in chosen
    ]


def setup(ours: bool, seq2seq: bool = False, **settings: Any) -> dict[str, Any]:
    """`args` and `callbacks` for a Trainer, with this package or without."""
    import transformers

    settings = {"use_cpu": True, "save_strategy": "no", "report_to": "none", "disable_tqdm": True} | settings
    if not ours:
        kind = transformers.Seq2SeqTrainingArguments if seq2seq else transformers.TrainingArguments
        return {"args": kind(**settings), "callbacks": []}
    import hf_ddp_ext

    kind = hf_ddp_ext.DDPSeq2SeqTrainingArguments if seq2seq else hf_ddp_ext.DDPTrainingArguments
    return {"args": kind(**settings), "callbacks": [hf_ddp_ext.DDPCallback()]}


def clocks_of_steps(ours: bool, data: Path, **settings: Any) -> list[tuple[float, float]]:
    """Train MiniLM on Banking77, and return the wall and CPU clocks at the end of each step."""
    import transformers

    clocks: list[tuple[float, float]] = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *args: object, **kwargs: object) -> None:
            clocks.append((time.perf_counter(), time.process_time()))

    tokenizer = transformers.AutoTokenizer.from_pretrained(ENCODER)
    trainer = transformers.Trainer(
        transformers.AutoModelForSequenceClassification.from_pretrained(ENCODER, num_labels=10),
        **setup(ours, **settings),
        train_dataset=intents(data / "train.csv", 384, tokenizer),
        processing_class=tokenizer,
    )
    trainer.add_callback(Clock())
    trainer.train()
    return clocks
