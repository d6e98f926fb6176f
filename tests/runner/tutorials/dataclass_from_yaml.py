"""A regression with an optimizer of its own. A YAML file with a shared block fills a frozen dataclass."""

import csv
from dataclasses import dataclass

import torch
import yaml
from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments


@dataclass(frozen=True)
class Experiment:
    model: str
    lr: float
    momentum: float
    steps: int

    @classmethod
    def named(cls, name):
        with open("dataclass_from_yaml.yaml", encoding="utf-8") as file:
            return cls(**yaml.safe_load(file)[name])


def run(experiment):
    tokenizer = AutoTokenizer.from_pretrained(experiment.model)
    with open("requests.csv") as file:
        rows = [{**tokenizer(row["text"]), "labels": float(row["label"])} for row in csv.DictReader(file)]
    model = AutoModelForSequenceClassification.from_pretrained(
        experiment.model, num_labels=1, ignore_mismatched_sizes=True
    )
    optimizer = torch.optim.SGD(model.parameters(), experiment.lr, experiment.momentum)
    args = TrainingArguments("regression", max_steps=experiment.steps, report_to="none")
    trainer = Trainer(model, args, train_dataset=rows[16:], eval_dataset=rows[:16], optimizers=(optimizer, None))
    trainer.train()
    trainer.save_model("final")


if __name__ == "__main__":
    run(Experiment.named("quick"))
