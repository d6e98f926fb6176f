"""Tune a text classifier with Optuna, on as many ranks as the launcher starts.

hf-ddp launch --nproc-per-node 2 examples/hpo/run_hpo.py --output_dir out/hpo
"""

import hashlib
import json
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import optuna
import torch
import transformers
from transformers import AutoModelForSequenceClassification, AutoTokenizer, EvalPrediction, HfArgumentParser, Trainer

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from common import data
from hf_ddp_ext import DDPCallback, DDPTrainingArguments
from hf_ddp_ext.cli import main as hf_ddp
from hpo import intents

DECISIVE = (
    *("num_train_epochs", "max_steps", "per_device_train_batch_size", "gradient_accumulation_steps", "seed", "optim"),
    *("lr_scheduler_type", "warmup_steps", "warmup_ratio", "max_grad_norm", "label_smoothing_factor", "bf16", "fp16"),
    *("eval_strategy", "eval_steps", "metric_for_best_model", "greater_is_better"),
)


@dataclass
class SearchArguments:
    model_name_or_path: str = "sentence-transformers/all-MiniLM-L6-v2"
    n_trials: int = field(
        default=10, metadata={"help": "In all. The same command again finishes an interrupted search."}
    )
    timeout: float | None = field(default=None, metadata={"help": "Start no trial after this many seconds."})
    ranks_per_trial: int | None = field(default=None, metadata={"help": "Run trials side by side. Default: all ranks."})
    scheduler: str | None = field(default=None, metadata={"help": "'halving' pauses and promotes. Default: a pruner."})
    storage: str | None = field(default=None, metadata={"help": "A file or an Optuna URL. Default: in --output_dir."})
    use_lora: bool = field(
        default=False, metadata={"help": "Train LoRA adapters, and search for their rank too.", "aliases": ["--lora"]}
    )


@dataclass
class TuningArguments(DDPTrainingArguments):
    def __post_init__(self) -> None:
        # Pruning needs evaluations, and keeping the best model needs a checkpoint at each.
        self.eval_strategy = "epoch" if self.eval_strategy == "no" else self.eval_strategy
        self.save_strategy, self.save_steps = self.eval_strategy, self.eval_steps or self.logging_steps
        self.load_best_model_at_end = True
        super().__post_init__()


def accuracy(prediction: EvalPrediction) -> dict[str, float]:
    logits = prediction.predictions[0] if isinstance(prediction.predictions, tuple) else prediction.predictions
    return {"accuracy": float((logits.argmax(-1) == prediction.label_ids).mean())}


def main(argv: list[str] | None = None) -> dict[str, Any]:
    parser = HfArgumentParser([SearchArguments, intents.DataArguments, TuningArguments])
    parser.set_defaults(metric_for_best_model="accuracy", save_total_limit=1, report_to="none", logging_strategy="no")
    parser.set_defaults(ddp_find_unused_parameters=False)  # DDPCallback copes with unused ones, and torch would warn
    search, data_options, args = parser.parse_args_into_dataclasses(argv)
    data.together(lambda: data.check_positive(search, "n_trials"))
    train, validation, labels = data.together(lambda: intents.load(data_options, args.seed))
    data.say(f"{len(train)} rows to train on, {len(validation)} to validate on, world size {args.world_size}")

    transformers.logging.disable_progress_bar()
    tokenizer = AutoTokenizer.from_pretrained(search.model_name_or_path)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    ids = {label: index for index, label in enumerate(labels)}

    def encode(rows: intents.Rows) -> list[dict[str, Any]]:
        limit = min(data_options.max_seq_length, tokenizer.model_max_length)
        return [{**tokenizer(text, truncation=True, max_length=limit), "labels": ids[label]} for text, label in rows]

    def model_init(trial: optuna.Trial | None) -> torch.nn.Module:
        verbosity = transformers.logging.get_verbosity()
        transformers.logging.set_verbosity_error()  # or each trial reports that the head is new
        model = AutoModelForSequenceClassification.from_pretrained(
            search.model_name_or_path,
            id2label=dict(enumerate(labels)),
            label2id=ids,
            pad_token_id=tokenizer.pad_token_id,
            ignore_mismatched_sizes=True,
        )
        transformers.logging.set_verbosity(verbosity)
        if not search.use_lora:
            return model
        from peft import LoraConfig, get_peft_model

        rank = trial.suggest_categorical("lora_rank", [4, 8, 16]) if trial else 8
        return get_peft_model(
            model, LoraConfig(task_type="SEQ_CLS", r=rank, lora_alpha=2 * rank, target_modules="all-linear")
        )

    def hp_space(trial: optuna.Trial) -> dict[str, float]:
        scale = 10 if search.use_lora else 1
        return {
            "learning_rate": trial.suggest_float("learning_rate", 1e-5 * scale, 1e-3 * scale, log=True),
            "weight_decay": trial.suggest_float("weight_decay", 0, 0.1),
        }

    trainer = Trainer(
        model_init=model_init,
        args=args,
        train_dataset=encode(train),
        eval_dataset=encode(validation),
        processing_class=tokenizer,
        compute_metrics=accuracy,
        callbacks=[DDPCallback()],
    )
    metric, output = f"eval_{args.metric_for_best_model.removeprefix('eval_')}", Path(args.output_dir)
    # A study is taken up again only by a command that poses the same problem.
    problem = [search.model_name_or_path, search.use_lora, data_options.max_seq_length, train, validation]
    problem += [str(getattr(args, name, None)) for name in DECISIVE]
    study_name = f"hpo-{hashlib.sha256(json.dumps(problem).encode()).hexdigest()[:8]}"
    storage = search.storage or str(output / "study.log")
    best = trainer.hyperparameter_search(
        hp_space,
        compute_objective=lambda metrics: metrics[metric],
        direction="maximize" if args.greater_is_better else "minimize",
        backend="optuna",
        hp_name=lambda trial: f"{study_name}-{trial.number}",
        n_trials=search.n_trials,
        max_trials=search.n_trials,
        timeout=search.timeout,
        ranks_per_trial=search.ranks_per_trial,
        sampler=optuna.samplers.TPESampler(seed=args.seed, n_startup_trials=6),
        scheduler=search.scheduler,
        pruner=None if search.scheduler else optuna.pruners.MedianPruner(n_startup_trials=2),
        catch=(torch.OutOfMemoryError,),
        storage=storage,
        study_name=study_name,
        load_if_exists=True,
        keep_checkpoints="best",
    )

    summary = {"run_id": best.run_id, "objective": best.objective, "hyperparameters": best.hyperparameters}
    if trainer.is_world_process_zero():
        (output / "best_run.json").write_text(json.dumps({"version": 1, **summary}, indent=2), encoding="utf-8")
        print()
        study = [f"--study-name={study_name}", "--", storage]
        hf_ddp(["study", "status", *study])
        hf_ddp(["study", "report", f"--output={output / 'report.html'}", *study])
        if not trainer.state.best_model_checkpoint:
            raise SystemExit(f"The best trial's checkpoint has been removed from {output}, so no model was saved.")
        (trainer.model.merge_and_unload() if search.use_lora else trainer.model).save_pretrained(output)
        tokenizer.save_pretrained(output)
        print(f"The model and best_run.json are in {output}")
    return summary


if __name__ == "__main__":
    main()
