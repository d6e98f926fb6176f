"""Text classification, with its settings as constants and a split that has no seed."""

import numpy as np
from datasets import Dataset
from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments

MODEL = "tiny-bert"
EPOCHS = 2
LEARNING_RATE = 2e-3

tokenizer = AutoTokenizer.from_pretrained(MODEL)
data = Dataset.from_csv("requests.csv").map(lambda rows: tokenizer(rows["text"]), batched=True)
data = data.train_test_split(test_size=0.25)


def compute_metrics(prediction):
    return {"accuracy": float(np.mean(prediction.predictions.argmax(-1) == prediction.label_ids))}


args = TrainingArguments(
    "results",
    num_train_epochs=EPOCHS,
    learning_rate=LEARNING_RATE,
    eval_strategy="epoch",
    save_strategy="epoch",
    load_best_model_at_end=True,
    report_to="none",
)
model = AutoModelForSequenceClassification.from_pretrained(MODEL)
trainer = Trainer(model, args, None, data["train"], data["test"], tokenizer, compute_metrics=compute_metrics)
trainer.train()
trainer.save_model("final")
