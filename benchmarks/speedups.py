"""What a speed-up gains by itself, on MiniLM's training steps, from runs with it and without it in turn.

python benchmarks/speedups.py shared-memory BANKING77_FOLDER
python benchmarks/speedups.py by-length BANKING77_FOLDER
"""

import argparse
import math
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import shared

STEPS = 10
WARM_UP_STEPS = 2


def train(data: Path, rows_per_step: int, folder: str) -> tuple[float, float]:
    """Return the mean wall and CPU seconds of this rank's steps."""
    import transformers

    clocks: list[tuple[float, float]] = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *args: object, **kwargs: object) -> None:
            clocks.append((time.perf_counter(), time.process_time()))

    tokenizer = transformers.AutoTokenizer.from_pretrained(shared.ENCODER)
    settings = {"max_steps": WARM_UP_STEPS + STEPS, "per_device_train_batch_size": rows_per_step}
    trainer = transformers.Trainer(
        transformers.AutoModelForSequenceClassification.from_pretrained(shared.ENCODER, num_labels=10),
        **shared.setup(True, output_dir=folder, **settings),
        train_dataset=shared.intents(data / "train.csv", 384, tokenizer),
        processing_class=tokenizer,
    )
    trainer.add_callback(Clock())
    trainer.train()
    first, last = clocks[WARM_UP_STEPS - 1], clocks[-1]
    return (last[0] - first[0]) / STEPS, (last[1] - first[1]) / STEPS


def with_shared_memory(is_on: bool, data: Path, folder: str) -> tuple[float, float]:
    from hf_ddp_ext.trainer.strategies import all_reduce

    with mock.patch.object(all_reduce, "SHARE_FROM_BYTES", all_reduce.SHARE_FROM_BYTES if is_on else math.inf):
        return train(data, 8, folder)


def with_batches_by_length(is_on: bool, data: Path, folder: str) -> tuple[float, float]:
    """Only the scheduler turns them on. Here no trial is run, so that no pause or evaluation is in the figure."""
    from hf_ddp_ext.trainer.training.step import Step

    begin = Step.begin

    def begin_step(step: Step, *args: object) -> list[object]:
        step.cuts_by_length = is_on
        return begin(step, *args)

    with mock.patch.object(Step, "begin", begin_step):
        return train(data, 16, folder)


def compare(what: str, data: Path, repeats: int, folder: str) -> str:
    run = with_shared_memory if what == "shared-memory" else with_batches_by_length
    pairs = [(run(True, data, folder), run(False, data, folder)) for _ in range(repeats)]
    lines = []
    for index, clock in enumerate(["wall", "CPU"]):
        ratios = sorted(on[index] / off[index] for on, off in pairs)
        spread = f"{ratios[0]:.2f} to {ratios[-1]:.2f}"
        lines.append(f"{clock} time with it, over that without: {statistics.median(ratios):.2f} ({spread})")
    return "\n".join(lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["shared-memory", "by-length"])
    parser.add_argument("data", type=Path)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--work-in", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.work_in:
        result = compare(options.what, options.data, options.repeats, options.work_in)
        Path(options.work_in, f"result-{os.environ.get('RANK', 0)}").write_text(result)
        raise SystemExit
    with tempfile.TemporaryDirectory() as name:
        launcher = shared.two_ranks() if options.what == "shared-memory" else [sys.executable]
        shared.timed([[*launcher, *sys.argv, f"--work-in={name}"]], Path(name, "log"))
        print(Path(name, "result-0").read_text())
