"""A training step, prediction and peak memory on two ranks, beside stock Trainer.

python benchmarks/overhead.py step BANKING77_FOLDER
python benchmarks/overhead.py predict MTS_DIALOG_VALIDATION_CSV
python benchmarks/overhead.py logits MTS_DIALOG_VALIDATION_CSV
"""

import argparse
import json
import os
import resource
import statistics
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import shared


def step(ours: bool, data: Path, folder: Path) -> float:
    """The median seconds of a MiniLM step, with 8 rows on each rank."""
    clocks = shared.clocks_of_steps(ours, data, output_dir=str(folder), max_steps=24, per_device_train_batch_size=8)
    return statistics.median(after - before for (before, _), (after, _) in pairwise(clocks[3:]))


def predict(ours: bool, data: Path, folder: Path) -> float:
    """The seconds that t5-small takes to summarize 50 dialogues, in batches of 8."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained("google-t5/t5-small")
    rows = [dict(tokenizer(f"summarize: {row['dialogue']}", truncation=True)) for row in shared.read_csv(data)[:50]]
    trainer = transformers.Seq2SeqTrainer(
        transformers.AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small"),
        **shared.setup(ours, True, output_dir=str(folder), predict_with_generate=True, generation_max_length=32),
        processing_class=tokenizer,
    )
    began = time.perf_counter()
    trainer.predict(rows)
    return time.perf_counter() - began


def logits(ours: bool, data: Path, folder: Path) -> float:
    """The seconds that distilgpt2 takes to predict 64 texts of 64 tokens, whose logits fill 0.8 GiB."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    ids = tokenizer(" ".join(row["dialogue"] for row in shared.read_csv(data)), verbose=False)["input_ids"]
    rows = [{"input_ids": ids[start : start + 64]} for start in range(0, 64 * 64, 64)]
    trainer = transformers.Trainer(
        transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"),
        **shared.setup(ours, output_dir=str(folder), per_device_eval_batch_size=4),
    )
    began = time.perf_counter()
    trainer.predict(rows)
    return time.perf_counter() - began


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["step", "predict", "logits"])
    parser.add_argument("data", type=Path)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--work-in", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.work_in:
        seconds = globals()[options.what](options.work_in.name == "ours", options.data, options.work_in)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        (options.work_in / f"{os.environ['RANK']}.json").write_text(json.dumps([seconds, peak]))
        raise SystemExit
    runs: dict[str, list[list[float]]] = {"stock": [], "ours": []}
    for side in list(runs) * options.repeats:
        with tempfile.TemporaryDirectory() as name:
            (folder := Path(name, side)).mkdir()
            shared.timed(
                [[*shared.two_ranks(), __file__, options.what, str(options.data), f"--work-in={folder}"]],
                folder / "log",
            )
            by_rank = [json.loads(path.read_text()) for path in folder.glob("?.json")]
            runs[side].append([max(column) for column in zip(*by_rank, strict=True)])
    for index, unit in enumerate(["seconds", "MiB at the peak"]):
        stock, ours = (statistics.median(run[index] for run in runs[side]) for side in runs)
        print(f"{unit:16} stock {stock:.4g}   ours {ours:.4g}   ours/stock {ours / stock:.2f}")
