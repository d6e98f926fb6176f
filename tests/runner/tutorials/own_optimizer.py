"""An optimizer and a schedule of its own, with a higher rate for the head."""

import torch
from datasets import Dataset
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    Trainer,
    TrainingArguments,
    get_cosine_schedule_with_warmup,
)

BASE_LR = 5e-4

tokenizer = AutoTokenizer.from_pretrained("tiny-bert")
model = AutoModelForSequenceClassification.from_pretrained("tiny-bert")
data = Dataset.from_csv("requests.csv").map(lambda row: tokenizer(row["text"])).train_test_split(0.2, seed=1)
groups = [{"params": model.bert.parameters()}, {"params": model.classifier.parameters(), "lr": 10 * BASE_LR}]
optimizer = torch.optim.AdamW(groups, lr=BASE_LR)
trainer = Trainer(
    model,
    TrainingArguments("checkpoints", max_steps=10, report_to="none"),
    train_dataset=data["train"],
    eval_dataset=data["test"],
    processing_class=tokenizer,
    optimizers=(optimizer, get_cosine_schedule_with_warmup(optimizer, 2, 10)),
)
trainer.train()
trainer.save_model("final")
