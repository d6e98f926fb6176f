"""LoRA for classification, with one table of a TOML file for each object that it builds."""

import csv
from pathlib import Path

import tomlkit
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments

recipe = tomlkit.parse(Path("adapter_from_toml.toml").read_text()).unwrap()
tokenizer = AutoTokenizer.from_pretrained(recipe["base"])
with open("requests.csv") as file:
    rows = [{**tokenizer(row["text"]), "labels": int(row["label"])} for row in csv.DictReader(file)]

model = get_peft_model(AutoModelForSequenceClassification.from_pretrained(recipe["base"]), LoraConfig(**recipe["lora"]))
trainer = Trainer(model, TrainingArguments(**recipe["trainer"]), train_dataset=rows[:48], eval_dataset=rows[48:])
trainer.train()
model.save_pretrained("final")
