"""Runs searches over random sets of training arguments, and gets the best trial's score again in three ways.

They are the model that the trainer holds, `train(trial=best)`, and `train()` after the best values were assigned.

python tests/repeats.py --count 100
"""

import argparse
import random
import sys
import tempfile

import optuna
import torch
import transformers

import toys
from harness import Ranks

SEEDS_IN_A_LAUNCH = 25
CHOICES = {
    "learning_rate": [0.003, 0.02, 0.1],
    "per_device_train_batch_size": [1, 2, 3, 6],
    "per_device_eval_batch_size": [1, 3, 8],
    "gradient_accumulation_steps": [2, 3],
    "num_train_epochs": [0.5, 2],
    "max_steps": [2, 5],
    "weight_decay": [0.1, 0.9],
    "warmup_steps": [1, 3],
    "lr_scheduler_type": ["cosine", "constant_with_warmup", "polynomial"],
    "optim": ["sgd", "adafactor", "adagrad", "adamw_torch"],
    "adam_beta1": [0.3, 0.7],
    "adam_beta2": [0.5, 0.9],
    "adam_epsilon": [1e-4, 1e-2],
    "max_grad_norm": [0.01, 0.2],
    "label_smoothing_factor": [0.0, 0.1, 0.3],
    "neftune_noise_alpha": [None, 2.0, 9.0],
    "seed": [1, 2, 3],
    "data_seed": [4, 5],
    "bf16": [False, True],
    "dataloader_drop_last": [False, True],
    "average_tokens_across_devices": [False, True],
    "gradient_checkpointing": [False, True],
    "eval_steps": [1, 3],
}
if hasattr(transformers.TrainingArguments, "train_sampling_strategy"):
    CHOICES["train_sampling_strategy"] = ["sequential", "group_by_length"]
GENERATION = {"generation_max_length": [3, 6], "generation_num_beams": [2, 3]}
MODELS = {
    "class": lambda dropout: toys.classifier(hidden_dropout_prob=dropout),
    "tokens": lambda dropout: toys.language_model(),
    "target": lambda dropout: toys.translator(),
}


def draw(seed):
    chance = random.Random(seed)
    kind = chance.choice(list(MODELS))
    offered = CHOICES | (GENERATION if kind == "target" else {})
    names = chance.sample(sorted(offered), chance.randint(1, 6))
    if "max_steps" in names and "num_train_epochs" in names:
        names.remove("max_steps")
    fixed = {"max_steps": -1, "num_train_epochs": 1, "dropout": chance.choice([0, 0.2])}
    fixed |= chance.choice([{}, {"label_smoothing_factor": 0.2}, {"neftune_noise_alpha": 5.0}])
    fixed |= toys.EVALUATING if "eval_steps" in names else chance.choice([{}, toys.EVALUATING, toys.KEEPING_BEST])
    return {"kind": kind, "space": {name: offered[name] for name in names}, "fixed": fixed}


def with_decoder_inputs(rows):
    """With label smoothing, Trainer keeps the labels from the model, which then cannot make these by itself."""
    batch = toys.collate(rows)
    return batch | {"decoder_input_ids": torch.nn.functional.pad(batch["labels"].clamp(0), (1, -1))}


def objective(metrics):
    return metrics["eval_loss"] + metrics.get("eval_generated", 0)


def scores(seed):
    """Return the best trial's score, and then the three that must equal it."""
    case = draw(seed)
    kind = case["kind"]
    settings = dict(case["fixed"], output_dir=f"seed-{seed}")
    dropout = settings.pop("dropout")
    settings |= {"train": toys.sentences(14, 0, kind), "evaluation": toys.sentences(17, 90, kind)}
    options = {"data_collator": with_decoder_inputs} if kind == "target" else {}
    if kind == "target" and case["space"].keys() & GENERATION.keys():
        options["compute_metrics"] = lambda outputs: {"generated": float(outputs.predictions.clip(0).sum()) / 1000}
        settings |= {"cls": transformers.Seq2SeqTrainer, "predict_with_generate": True}
        settings |= {"generation_max_length": 4, "per_device_eval_batch_size": 9}
    trainer = toys.trainer(lambda: MODELS[kind](dropout), options=options, **settings)
    best = trainer.hyperparameter_search(
        lambda trial: {name: trial.suggest_categorical(name, choices) for name, choices in case["space"].items()},
        objective,
        n_trials=2,
        direction="minimize",
        sampler=optuna.samplers.RandomSampler(seed),
        pruner=optuna.pruners.NopPruner(),
    )
    found = {"the best trial": best.objective, "the held model": objective(trainer.evaluate())}

    def with_the_trial():
        trainer.train(trial=best)
        found["train(trial=best)"] = objective(trainer.evaluate())

    def with_assigned_values():
        for name, value in best.hyperparameters.items():
            setattr(trainer.args, name, value)
        trainer.train()
        found["setattr and train()"] = objective(trainer.evaluate())

    for way in (with_the_trial, with_assigned_values)[:: 1 if seed % 2 else -1]:
        way()
    return found


def differences(seeds, ranks, folder):
    """Run the seeds in one launch, and return the scores of those where they do not agree."""
    found = Ranks(folder).agreed(lambda rank: {seed: scores(seed) for seed in seeds}, ranks, deadline=30 * len(seeds))
    return {seed: each for seed, each in found.items() if not max(each.values()) - min(each.values()) <= 1e-6}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("seeds", nargs="*", type=int, help="run only these")
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2])
    options = parser.parse_args()
    seeds = options.seeds or range(options.first, options.first + options.count)
    failed = []
    for ranks in options.ranks:
        for start in range(0, len(seeds), SEEDS_IN_A_LAUNCH):
            with tempfile.TemporaryDirectory() as folder:
                for seed, found in differences(seeds[start : start + SEEDS_IN_A_LAUNCH], ranks, folder).items():
                    failed.append(seed)
                    print(f"FAILED seed {seed} on {ranks} rank(s): {draw(seed)}\n  {found}", flush=True)
    print(f"{len(seeds) * len(options.ranks) - len(failed)} passed, {len(failed)} failed {failed or ''}")
    sys.exit(bool(failed))


if __name__ == "__main__":
    import repeats  # so that the ranks find these functions by name

    repeats.main()
