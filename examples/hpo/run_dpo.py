"""Tune DPO's beta with LoRA. TRL reads beta in its constructor, so each trial builds a trainer of its own.

hf-ddp launch --nproc-per-node 2 examples/hpo/run_dpo.py --output_dir out/dpo
"""

import argparse
import random
import sys
from pathlib import Path

import optuna
from datasets import Dataset
from peft import LoraConfig
from transformers import set_seed
from trl import DPOConfig, DPOTrainer

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from common import data, tables
from hf_ddp_ext import DDPArgumentsMixin, DDPCallback, PruningCallback, optimize

COLUMNS = ("prompt", "chosen", "rejected")
# DPO's loss and rewards scale with beta, so they cannot be compared between trials. This share of pairs can.
METRIC = "eval_rewards/accuracies"


class Config(DDPArgumentsMixin, DPOConfig):
    """DPO's arguments, which also start the process group."""


def load_pairs(path: Path) -> tuple[Dataset, Dataset]:
    """Return the training pairs, and a quarter of the file's pairs to validate on."""
    table = tables.read(path, [tables.Column(None, [name]) for name in COLUMNS])
    rows = [row for row in zip(*table.columns, strict=True) if all(row)]
    for note in [*table.notes, *["Rows with an empty cell are left out."] * (len(rows) < len(table.columns[0]))]:
        data.say(f"note: {note}")
    if len(rows) < 4:
        raise tables.DataError(f"{path} has {len(rows)} whole pairs, and at least 4 are needed.")
    random.Random(0).shuffle(rows)
    pairs = [
        {"prompt": prompt, "chosen": f" {chosen}", "rejected": f" {rejected}"} for prompt, chosen, rejected in rows
    ]
    return Dataset.from_list(pairs[len(pairs) // 4 :]), Dataset.from_list(pairs[: len(pairs) // 4])


def main(argv: list[str] | None = None) -> optuna.Study:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model_name_or_path", default="distilbert/distilgpt2")
    parser.add_argument("--train_file", type=Path, default=Path(__file__).parent / "data" / "support_replies.jsonl")
    parser.add_argument("--output_dir", default="out/dpo")
    parser.add_argument("--n_trials", type=int, default=4)
    parser.add_argument("--ranks_per_trial", type=int)
    options = parser.parse_args(argv)
    settings = {"num_train_epochs": 2, "per_device_train_batch_size": 2, "learning_rate": 5e-4, "bf16": False}
    settings |= {"eval_strategy": "epoch", "save_strategy": "epoch", "report_to": "none"}
    Config(options.output_dir, **settings)  # joins the other ranks, so that they report bad data together
    train, validation = data.together(lambda: load_pairs(options.train_file))

    def objective(trial: optuna.Trial) -> float:
        config = Config(options.output_dir, beta=trial.suggest_float("beta", 0.01, 1, log=True), **settings)
        set_seed(config.seed)
        trainer = DPOTrainer(
            options.model_name_or_path,
            args=config,
            train_dataset=train,
            eval_dataset=validation,
            peft_config=LoraConfig(task_type="CAUSAL_LM", r=8, target_modules="all-linear"),
            callbacks=[DDPCallback(), PruningCallback(trial, METRIC)],
        )
        trainer.train()
        trainer.save_model()
        trial.set_user_attr("adapter", trainer.args.output_dir)
        return next(entry[METRIC] for entry in reversed(trainer.state.log_history) if METRIC in entry)

    study = optimize(
        objective,
        options.n_trials,
        direction="maximize",
        pruner=optuna.pruners.MedianPruner(n_startup_trials=2),
        ranks_per_trial=options.ranks_per_trial,
        keep_checkpoints="best",
    )
    best = study.best_trial
    data.say(
        f"Best: beta {best.params['beta']:.3g}, {METRIC} {best.value:.3f}, adapter in {best.user_attrs['adapter']}"
    )
    return study


if __name__ == "__main__":
    main()
