"""Masked language modelling, with its arguments in a YAML file, and a check that its folder is new."""

import math
import os

import yaml
from datasets import Dataset
from transformers import AutoModelForMaskedLM, AutoTokenizer, Trainer, TrainingArguments

with open("settings.yaml") as file:
    settings = yaml.safe_load(file)
args = TrainingArguments(**settings["training"])
if os.path.isdir(args.output_dir) and os.listdir(args.output_dir):
    raise SystemExit(f"{args.output_dir} is not empty.")


def hide_first_word(row):
    ids = tokenizer(row["text"], padding="max_length", max_length=8)["input_ids"]
    return {"input_ids": [2, *ids[1:]], "labels": [ids[0], *[-100] * 7]}


tokenizer = AutoTokenizer.from_pretrained(settings["model"])
data = Dataset.from_csv("requests.csv").map(hide_first_word, remove_columns=["text", "label"])
trainer = Trainer(
    model_init=lambda: AutoModelForMaskedLM.from_pretrained(settings["model"]),
    args=args,
    train_dataset=data.select(range(48)),
    eval_dataset=data.select(range(48, 64)),
)
trainer.train()
print("Perplexity:", math.exp(trainer.evaluate()["eval_loss"]))
trainer.save_model("final")
