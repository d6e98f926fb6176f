"""Interrupts random set-ups at random steps, resumes them, and compares each with its unbroken run.

python tests/interruptions.py --count 200
"""

import os
import random
import signal
from pathlib import Path

import numpy as np
import torch
import transformers

import differential
import toys
from harness import Ranks


class Augmented(list):
    """A data set that adds noise from all three generators."""

    def __getitem__(self, index):
        row = super().__getitem__(index)
        return row | {"x": row["x"] + 0.1 * (torch.rand(()) + random.random() + np.random.rand())}


class Shuffling(toys.Stream):
    def __iter__(self):
        rows = list(super().__iter__())
        return iter(random.sample(rows, len(rows)))


def draw(seed):
    chance = random.Random(seed)
    pick = chance.choice
    workers = pick([0, 0, 1, 2])
    settings = {"gradient_accumulation_steps": pick([1, 2]), "per_device_train_batch_size": pick([2, 3])}
    settings |= {
        "dataloader_num_workers": workers,
        "dataloader_persistent_workers": bool(workers) and pick([False, True]),
    }
    data = pick(["plain", "augmented", "augmented", "grouped", "own loader", "stream"])
    settings |= (
        {"max_steps": 11} if data == "stream" or pick([False, True]) else {"max_steps": -1, "num_train_epochs": 3}
    )
    strategy = "steps" if data == "stream" else pick(["steps", "epoch"])
    settings |= {"eval_strategy": strategy, "save_strategy": strategy, "eval_steps": 2, "save_steps": pick([2, 2, 4])}
    if data == "grouped":
        settings |= {"group_by_length": True} if differential.IS_OLD else {"train_sampling_strategy": "group_by_length"}
    case = {"ranks": pick([1, 2, 2, 3]), "rows": chance.randint(19, 30), "data": data, "settings": settings}
    case |= {"noisy_collator": pick([False, True]), "patience": pick([1, 2, 9])}
    case |= {"signal": pick([signal.SIGTERM, signal.SIGKILL]), "step": chance.randint(1, 8)}
    return case | {"decays": pick([False, True])}


def run(rank, case, folder, interrupts=False, resume=None):
    steps = {}

    def collate(items):
        batch = toys.collate([{name: item[name] for name in ("x", "labels", "row")} for item in items])
        return batch | {"x": batch["x"] + 0.1 * torch.rand(())} if case["noisy_collator"] else batch

    def spy(hidden, row):
        if hidden.requires_grad:
            toys.learning_from(steps.setdefault(trainer.state.global_step, []))(hidden, row)

    def interrupt():
        if interrupts and rank == case["ranks"] - 1:
            toys.fire()
            os.kill(os.getpid(), case["signal"])

    def decay(state, control):
        with torch.no_grad():
            model.last.weight *= 0.9

    rows = [row | {"input_ids": [1] * (1 + row["row"] * 5 % 7)} for row in toys.points(case["rows"])]
    given = {"train": {"augmented": Augmented, "stream": Shuffling}.get(case["data"], list)(rows)}
    if case["data"] == "own loader":
        own = torch.utils.data.DataLoader(Augmented(rows[: 12 + 4 * rank]), 3, shuffle=True, collate_fn=collate)
        given["cls"] = toys.with_loader(own)
    callbacks = [transformers.EarlyStoppingCallback(case["patience"], 0.02), toys.at_step(case["step"], interrupt)]
    callbacks += [toys.On(epoch_end=decay)] * case["decays"]
    settings = case["settings"] | {"load_best_model_at_end": True, "output_dir": folder, "remove_unused_columns": False}
    evaluation = [row | {"input_ids": [1]} for row in toys.points(9, 500)]
    model = toys.Regressor(spy=spy, dropout=0.2)
    trainer = toys.trainer(
        model, callbacks=callbacks, options={"data_collator": collate}, evaluation=evaluation, **given | settings
    )
    trainer.train(resume)
    evaluations = [(entry["step"], entry["eval_loss"]) for entry in trainer.state.log_history if "eval_loss" in entry]
    return {
        "rows": steps,
        "stopped at": trainer.state.global_step,
        "evaluations": evaluations,
        "weights": toys.weights(model),
    }


def check(seed, folder):
    case, ranks = draw(seed), Ranks(folder)
    unbroken = ranks.run(lambda rank: run(rank, case, "unbroken"), case["ranks"])
    outcome = ranks.launch(lambda rank: run(rank, case, "out", interrupts=True), case["ranks"])
    is_reached = case["step"] <= unbroken[0]["stopped at"]  # if not, a finished run is resumed
    assert Path(folder, "fired").exists() == is_reached == all(outcome.codes), outcome.output
    has_checkpoint = any(Path(folder).glob("out/checkpoint-*"))
    assert has_checkpoint or case["signal"] == signal.SIGKILL or not is_reached, "SIGTERM has left no checkpoint"
    resumed = ranks.run(lambda rank: run(rank, case, "out", resume=has_checkpoint), case["ranks"])
    for got, expected in zip(resumed, unbroken, strict=True):
        expected["rows"] = {
            step: rows for step, rows in expected["rows"].items() if step >= min(got["rows"], default=99)
        }
        for name, value in expected.items():
            assert got[name] == value, f"{name}: {got[name]}, where the unbroken run has {value}"


if __name__ == "__main__":
    import interruptions  # so that the ranks find these functions by name
    from seeded import run_seeds

    run_seeds(interruptions, 200)
