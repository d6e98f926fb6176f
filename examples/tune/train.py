"""A plain Trainer script, with no flags and nothing of hf_ddp_ext in it. It sorts requests to a home assistant.

hf-ddp tune examples/tune/train.py
"""

import csv
import random
from pathlib import Path

from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments

MODEL = "sentence-transformers/all-MiniLM-L6-v2"

with (Path(__file__).parents[1] / "hpo/data/home_requests.csv").open(encoding="utf-8", newline="") as file:
    table = list(csv.DictReader(file))
random.Random(0).shuffle(table)
labels = sorted({row["label"] for row in table})
tokenizer = AutoTokenizer.from_pretrained(MODEL)
rows = [{**tokenizer(row["text"]), "labels": labels.index(row["label"])} for row in table]

args = TrainingArguments("out/demo", learning_rate=2e-5, num_train_epochs=3, save_strategy="no", report_to="none")
model = AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=len(labels))
trainer = Trainer(model, args, train_dataset=rows[40:], eval_dataset=rows[:40], processing_class=tokenizer)
trainer.train()
trainer.save_model("out/demo/final")
