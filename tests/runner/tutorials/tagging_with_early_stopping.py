"""Token classification with early stopping, a folder named by the time, and a test set."""

import json
import time

from datasets import Dataset
from transformers import (
    AutoModelForTokenClassification,
    AutoTokenizer,
    DataCollatorForTokenClassification,
    EarlyStoppingCallback,
    Trainer,
    TrainingArguments,
    set_seed,
)

set_seed(7)
tokenizer = AutoTokenizer.from_pretrained("tiny-bert")


def tag(row):
    ids = tokenizer(row["text"])["input_ids"]
    return {"input_ids": ids, "labels": [each % 2 for each in ids]}


data = Dataset.from_csv("requests.csv").map(tag, remove_columns=["text", "label"])
trainer = Trainer(
    AutoModelForTokenClassification.from_pretrained("tiny-bert"),
    TrainingArguments(
        f"tagger-{time.time_ns()}",
        learning_rate=1e-2,
        num_train_epochs=3,
        eval_strategy="epoch",
        save_strategy="epoch",
        metric_for_best_model="loss",
        load_best_model_at_end=True,
        report_to="none",
    ),
    DataCollatorForTokenClassification(tokenizer),
    train_dataset=data.select(range(32)),
    eval_dataset=data.select(range(32, 48)),
    callbacks=[EarlyStoppingCallback(1)],
)
trainer.train()
with open("test.json", "w") as file:
    json.dump(trainer.evaluate(data.select(range(48, 64))), file)
trainer.save_model("final")
