# args: --config nested_yaml.yaml
"""A classifier whose folder is named for its rate. PyYAML reads that rate as text, so the script converts it."""

import argparse

import yaml
from datasets import Dataset
from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments

parser = argparse.ArgumentParser()
parser.add_argument("--config", required=True)
with open(parser.parse_args().config) as file:
    config = yaml.safe_load(file)

tokenizer = AutoTokenizer.from_pretrained(config["model"]["name"])
rows = Dataset.from_csv(config["data"]["file"]).map(lambda row: tokenizer(row["text"]))
splits = rows.train_test_split(config["data"]["held_out"], seed=0)
rate = float(config["optimizer"]["lr"])
trainer = Trainer(
    AutoModelForSequenceClassification.from_pretrained(config["model"]["name"]),
    TrainingArguments(f"runs/lr{rate}", learning_rate=rate, num_train_epochs=config["epochs"], report_to="none"),
    train_dataset=splits["train"],
    eval_dataset=splits["test"],
)
trainer.train()
trainer.save_model("final")
with open("final/used.yaml", "w") as file:
    yaml.safe_dump(config, file)
