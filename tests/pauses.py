"""Runs random searches under the scheduler, and compares each trial that completes with a training by itself.

python tests/pauses.py --count 100
"""

import gc
import random

import optuna
import psutil
import torch
import transformers
from transformers.trainer_callback import ExportableState

import differential
import hf_ddp_ext
import toys
from harness import Ranks
from interruptions import Augmented, Shuffling

RATES = [0.002, 0.08, 0.03, 0.005, 0.05]


class Budget(transformers.TrainerCallback, ExportableState):
    """Stops after some evaluations. Unlike EarlyStoppingCallback, it never sets its counter back."""

    def __init__(self, evaluations):
        self.evaluations, self.used = evaluations, 0

    def on_evaluate(self, args, state, control, **kwargs):
        self.used += 1
        control.should_training_stop |= self.used >= self.evaluations

    def state(self):
        return {"args": {"evaluations": self.evaluations}, "attributes": {"used": self.used}}


def draw(seed):
    chance = random.Random(seed)
    pick = chance.choice
    ranks, per_trial = pick([(1, None), (2, None), (2, 1), (2, 1), (3, 1), (4, 2)])
    workers = pick([0, 0, 1, 2])
    # Dropout masks and a worker's random numbers depend on how many ranks run the trial.
    kinds = ["plain", "grouped", "text"] + ["augmented", "stream", "own loader"] * (per_trial is None)
    data = pick(kinds)
    settings = {
        "gradient_accumulation_steps": pick([1, 1, 2]),
        "per_device_train_batch_size": pick([2, 3]),
        "dataloader_num_workers": workers,
        "dataloader_persistent_workers": bool(workers) and pick([False, True]),
        "ignore_data_skip": pick([False, True]),
        "restore_callback_states_from_checkpoint": pick([False, False, True]),
        "optim": "sgd" if per_trial else pick(["sgd", "adamw_torch"]),
    }
    if data == "text":  # its batches are cut by length, and Adam magnifies the rounding errors of that
        settings["optim"] = "sgd"
    by_steps = data == "stream" or pick([False, True])
    settings |= {"max_steps": chance.randint(9, 14)} if by_steps else {"max_steps": -1, "num_train_epochs": 3}
    strategy = "steps" if data == "stream" else pick(["steps", "steps", "epoch"])
    settings |= {"eval_strategy": strategy, "eval_steps": pick([2, 3]), "metric_for_best_model": "loss"}
    if pick([False, True]):
        settings |= {"save_strategy": strategy, "save_steps": settings["eval_steps"], "load_best_model_at_end": True}
    if data == "grouped":
        settings |= {"group_by_length": True} if differential.IS_OLD else {"train_sampling_strategy": "group_by_length"}
    return {
        "search": pick(["hyperparameter_search", "optimize"]),
        "ranks": ranks,
        "ranks_per_trial": per_trial,
        "trials": pick([2, 4, 5]),
        "data": data,
        "rows": chance.randint(19, 30),
        "dropout": 0.0 if per_trial else 0.2,
        "stopping": pick([None, "patience", "budget", "one rate"]),
        "settings": settings,
    }


def stoppers(case):
    class OneRate(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            control.should_training_stop |= args.learning_rate == RATES[0]

    kinds = {"patience": transformers.EarlyStoppingCallback(2, 0.02), "budget": Budget(3), "one rate": OneRate()}
    return [kinds[case["stopping"]]] if case["stopping"] else []


def build(rank, case, callbacks, **changes):
    def collate(items):
        return toys.collate([{name: item[name] for name in ("x", "labels", "row")} for item in items])

    def regressor():
        return toys.Regressor(dropout=case["dropout"])

    settings = case["settings"] | {"remove_unused_columns": False} | changes
    if case["data"] == "text":
        given = {"train": toys.sentences(case["rows"]), "evaluation": toys.sentences(5, 100)}
        options = {"data_collator": toys.padding_collator()}
        return toys.trainer(lambda: toys.classifier(), callbacks=callbacks, options=options, **given | settings)
    rows = [row | {"input_ids": [1] * (1 + row["row"] * 5 % 7)} for row in toys.points(case["rows"])]
    given = {"train": {"augmented": Augmented, "stream": Shuffling}.get(case["data"], list)(rows)}
    given["evaluation"] = [row | {"input_ids": [1]} for row in toys.points(5, 500)]
    if case["data"] == "own loader":
        workers = {name: settings[f"dataloader_{name}"] for name in ("num_workers", "persistent_workers")}
        own = torch.utils.data.DataLoader(Augmented(rows[: 12 + 4 * rank]), 3, True, collate_fn=collate, **workers)
        given["cls"] = toys.with_loader(own)
    return toys.trainer(regressor, callbacks=callbacks, options={"data_collator": collate}, **given | settings)


def run(rank, case):
    """Return the scores and this rank's ends of trainings, of the search and of the trainings by themselves."""
    gc.disable()  # it would end some workers that were left behind
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    ends, shared = {}, stoppers(case)

    class NoteEnd(transformers.TrainerCallback):
        def on_train_end(self, args, state, control, model, **kwargs):
            ends[args.learning_rate] = (state.global_step, toys.weights(model))

    def space(trial):
        assert not psutil.Process().children(), "WorkerError: a trial has left a process behind"
        return toys.rate_space(trial)

    def objective(trial):
        trainer = build(rank, case, [*shared, NoteEnd(), hf_ddp_ext.PruningCallback(trial, "loss")], **space(trial))
        trainer.train()
        return trainer.evaluate()["eval_loss"]

    study = optuna.create_study()
    for rate in RATES:
        study.enqueue_trial({"learning_rate": rate})
    options = {"n_trials": case["trials"], "study": study, "ranks_per_trial": case["ranks_per_trial"]}
    if case["search"] == "optimize":
        hf_ddp_ext.optimize(objective, scheduler="halving", **options)
    else:
        build(rank, case, [*shared, NoteEnd()]).hyperparameter_search(space, scheduler="halving", **options)
    assert not psutil.Process().children(), "WorkerError: the search has left a process behind"
    scores = {each.params["learning_rate"]: each.value for each in study.trials if each.state.name == "COMPLETE"}
    searched, expected = dict(ends), {}
    for rate in scores:
        trainer = build(rank, case, [*stoppers(case), NoteEnd()], learning_rate=rate, output_dir=f"alone-{rate}")
        trainer.train()
        expected[rate] = (trainer.evaluate()["eval_loss"], *ends[rate])
    return scores, searched, expected


def check(seed, folder):
    case = draw(seed)
    results = Ranks(folder).run(lambda rank: run(rank, case), case["ranks"], deadline=240)
    scores, _, expected = results[0]
    assert scores, "no trial has completed"
    tolerance = 2e-5 if case["ranks_per_trial"] or case["data"] == "text" else 0
    for rate, (score, steps, weights) in expected.items():
        last_step, got = max(searched[rate] for _, searched, _ in results if rate in searched)
        assert last_step == steps, f"rate {rate} has ended at step {last_step}, and by itself at step {steps}"
        assert got == toys.close_to(weights, tolerance), f"rate {rate} has other weights than by itself"
        # The last evaluation of a trial may draw other random numbers than one after training.
        if case["data"] != "own loader":
            assert scores[rate] == toys.close_to(score, tolerance), f"rate {rate} scores {scores[rate]}, not {score}"


if __name__ == "__main__":
    import pauses  # so that the ranks find these functions by name
    from seeded import run_seeds

    run_seeds(pauses, 100)
