"""What batches by length gain on MiniLM's training steps, from runs with them and without them in turn.

python benchmarks/by_length.py BANKING77_FOLDER
"""

import argparse
import statistics
import tempfile
from pathlib import Path
from unittest import mock

import shared
import torch

STEPS = 10
WARM_UP_STEPS = 2


def train(data: Path, folder: str) -> tuple[float, float]:
    """Return the mean wall and CPU seconds of a step."""
    settings = {"max_steps": WARM_UP_STEPS + STEPS, "per_device_train_batch_size": 16}
    clocks = shared.clocks_of_steps(True, data, output_dir=folder, **settings)
    first, last = clocks[WARM_UP_STEPS - 1], clocks[-1]
    return (last[0] - first[0]) / STEPS, (last[1] - first[1]) / STEPS


def with_batches_by_length(is_on: bool, data: Path, folder: str) -> tuple[float, float]:
    """Only the scheduler turns them on. Here no trial is run, so that no pause or evaluation is in the figure."""
    from hf_ddp_ext.trainer.training.step import Step

    begin = Step.begin

    def begin_step(step: Step, *args: object) -> list[object]:
        step.cuts_by_length = is_on
        return begin(step, *args)

    with mock.patch.object(Step, "begin", begin_step):
        return train(data, folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as name:
        pairs = [
            [with_batches_by_length(is_on, options.data, name) for is_on in (True, False)]
            for _ in range(options.repeats)
        ]
    for index, clock in enumerate(["wall", "CPU"]):
        ratios = sorted(on[index] / off[index] for on, off in pairs)
        spread = f"{ratios[0]:.2f} to {ratios[-1]:.2f}"
        print(f"{clock} time with them, over that without: {statistics.median(ratios):.2f} ({spread})")
