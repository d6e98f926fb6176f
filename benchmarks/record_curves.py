"""Record complete learning curves of one task, for `replay.py`. Each task takes up to 20 minutes on one core.

python benchmarks/record_curves.py classification BANKING77_FOLDER
python benchmarks/record_curves.py lora MTS_DIALOG_TRAINING_CSV
python benchmarks/record_curves.py summarization MTS_DIALOG_TRAINING_CSV
"""

import argparse
import json
import random
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import shared
import torch
import transformers

SETTINGS, STEPS, WARMUP, EVALUATE_EVERY = 30, 27, 3, 3
Values = dict[str, Any]
Task = tuple[Callable[[random.Random], Values], Callable[[Values], torch.nn.Module], dict[str, Any]]


def log_uniform(draw: random.Random, low: float, high: float) -> float:
    return float(f"{low * (high / low) ** draw.random():.3g}")


def classification(data: Path) -> Task:
    tokenizer = transformers.AutoTokenizer.from_pretrained(shared.ENCODER)
    return (
        lambda draw: {
            "learning_rate": log_uniform(draw, 1e-5, 3e-3),
            "lr_scheduler_type": draw.choice(["linear", "cosine", "constant_with_warmup"]),
            "per_device_train_batch_size": draw.choice([4, 8, 16]),
        },
        lambda _: transformers.AutoModelForSequenceClassification.from_pretrained(shared.ENCODER, num_labels=10),
        {
            "train_dataset": shared.intents(data / "train.csv", 448, tokenizer),
            "eval_dataset": shared.intents(data / "test.csv", 48, tokenizer),
            "processing_class": tokenizer,
        },
    )


def lora(data: Path) -> Task:
    import peft

    name = "distilbert/distilgpt2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    texts = [tokenizer(row["dialogue"])["input_ids"][:32] for row in shared.read_csv(data)]
    rows = [{"input_ids": ids, "labels": ids} for ids in texts if len(ids) == 32]

    def build(values: Values) -> torch.nn.Module:
        config = peft.LoraConfig(task_type="CAUSAL_LM", r=values["r"], lora_alpha=values["alpha"], fan_in_fan_out=True)
        return peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(name), config)

    return (
        lambda draw: {
            "learning_rate": log_uniform(draw, 2e-4, 1e-1),
            "r": draw.choice([2, 8, 32]),
            "alpha": draw.choice([8, 32]),
        },
        build,
        {"train_dataset": rows[8:], "eval_dataset": rows[:8]},
    )


def summarization(data: Path) -> Task:
    name = "google-t5/t5-small"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    rows = [
        dict(
            tokenizer(f"summarize: {row['dialogue']}", truncation=True, max_length=48),
            labels=tokenizer(row["section_text"], truncation=True, max_length=12)["input_ids"],
        )
        for row in shared.read_csv(data)[:200]
    ]
    collator = transformers.DataCollatorForSeq2Seq(tokenizer)
    return (
        lambda draw: {
            "learning_rate": log_uniform(draw, 3e-5, 1e-2),
            "lr_scheduler_type": draw.choice(["linear", "constant_with_warmup"]),
            "adam_beta1": draw.choice([0.5, 0.9]),
        },
        lambda _: transformers.AutoModelForSeq2SeqLM.from_pretrained(name),
        {"train_dataset": rows[12:], "eval_dataset": rows[:12], "data_collator": collator},
    )


def record(task: Task) -> list[dict[str, object]]:
    draw_values, build, parts = task
    draw, curves = random.Random(0), []
    for _ in range(SETTINGS):
        values = draw_values(draw)
        settings = {"max_steps": STEPS, "warmup_steps": WARMUP, "eval_strategy": "steps", "eval_steps": EVALUATE_EVERY}
        settings |= {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 16}
        settings |= {name: value for name, value in values.items() if name not in ("r", "alpha")}
        transformers.set_seed(0)
        with tempfile.TemporaryDirectory() as folder:
            trainer = transformers.Trainer(build(values), **shared.setup(False, output_dir=folder, **settings), **parts)
            trainer.train()
        losses = [round(entry["eval_loss"], 4) for entry in trainer.state.log_history if "eval_loss" in entry]
        curves.append({"values": values, "losses": losses})
    return curves


if __name__ == "__main__":
    tasks = {each.__name__: each for each in (classification, lora, summarization)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("data", type=Path)
    options = parser.parse_args()
    lines = ",\n".join(map(json.dumps, record(tasks[options.task](options.data))))
    head = json.dumps({"steps": STEPS, "warmup": WARMUP, "evaluate_every": EVALUATE_EVERY})[:-1]
    path = Path(__file__).with_name("curves") / f"{options.task}.json"
    path.parent.mkdir(exist_ok=True)
    path.write_text(f'{head}, "curves": [\n{lines}\n]}}\n', encoding="utf-8")
