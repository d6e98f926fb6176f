"""The script that `tune.py` tunes: four small real tasks, on stock transformers.

python benchmarks/tune_task.py TASK DATA --learning_rate RATE --output_dir FOLDER
"""

import sys
from pathlib import Path
from typing import Any

import shared
import transformers as hf

STEPS = 96
Rows = list[dict[str, Any]]
Task = tuple[hf.PreTrainedModel, Any, Rows, Rows, Rows]
"""The model, the collator, and the rows for training, validation and the test."""


def banking77(folder: Path) -> Task:
    tokenizer = hf.AutoTokenizer.from_pretrained(shared.ENCODER)
    model = hf.AutoModelForSequenceClassification.from_pretrained(shared.ENCODER, num_labels=10)
    rows = shared.intents(folder / "train.csv", 576, tokenizer)
    test = shared.intents(folder / "test.csv", 256, tokenizer)
    return model, hf.DataCollatorWithPadding(tokenizer), rows[64:], rows[:64], test


def imbalanced(folder: Path) -> Task:
    """One request in five has one of two intents, and a LoRA adapter must find those."""
    import peft

    tokenizer = hf.AutoTokenizer.from_pretrained(shared.ENCODER)
    model = hf.AutoModelForSequenceClassification.from_pretrained(shared.ENCODER, num_labels=2)
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", r=8, lora_alpha=16))
    rows, test = (
        [row | {"labels": int(row["labels"] < 2)} for row in shared.intents(folder / name, count, tokenizer)]
        for name, count in (("train.csv", 512), ("test.csv", 256))
    )
    return model, hf.DataCollatorWithPadding(tokenizer), rows[128:], rows[:128], test


def f1(outputs: hf.EvalPrediction) -> dict[str, float]:
    found = outputs.predictions.argmax(-1)
    return {"f1": float(2 * (found & outputs.label_ids).sum() / (found.sum() + outputs.label_ids.sum()))}


def lora(file: Path) -> Task:
    import peft

    tokenizer = hf.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, fan_in_fan_out=True)
    model = peft.get_peft_model(hf.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"), config)
    texts = [tokenizer(row["dialogue"])["input_ids"][:32] for row in shared.read_csv(file)[:300]]
    rows = [{"input_ids": ids, "labels": ids} for ids in texts if len(ids) == 32]
    return model, hf.default_data_collator, rows[80:], rows[:16], rows[16:80]


def summaries(file: Path) -> Task:
    tokenizer = hf.AutoTokenizer.from_pretrained("google-t5/t5-small")
    rows = [
        dict(
            tokenizer(f"summarize: {row['dialogue']}", truncation=True, max_length=48),
            labels=tokenizer(row["section_text"], truncation=True, max_length=12)["input_ids"],
        )
        for row in shared.read_csv(file)[:300]
    ]
    model = hf.AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small")
    return model, hf.DataCollatorForSeq2Seq(tokenizer), rows[88:], rows[:24], rows[24:88]


TASKS = {"banking77": (banking77, 4), "imbalanced": (imbalanced, 4), "lora": (lora, 1), "summaries": (summaries, 1)}


def train(name: str, data: str, flags: list[str]) -> tuple[hf.Trainer, Rows]:
    build, batch = TASKS[name]
    fixed = [f"--max_steps={STEPS}", f"--per_device_train_batch_size={batch}", "--per_device_eval_batch_size=16"]
    fixed += ["--use_cpu", "--save_strategy=no", "--report_to=none", "--disable_tqdm=True"]
    fixed += ["--metric_for_best_model=f1"] if build is imbalanced else []
    (args,) = hf.HfArgumentParser(hf.TrainingArguments).parse_args_into_dataclasses([*fixed, *flags])
    hf.set_seed(args.seed)
    model, collator, training, validation, test = build(Path(data))
    trainer = hf.Trainer(
        model, args, collator, training, validation, compute_metrics=f1 if build is imbalanced else None
    )
    trainer.train()
    return trainer, test


if __name__ == "__main__":
    train(sys.argv[1], sys.argv[2], sys.argv[3:])
