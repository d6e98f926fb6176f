"""A class of settings, a Dataset of its own, and a Trainer with class weights, as in competition notebooks."""

import pandas as pd
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments


class CFG:
    lr = 1e-3
    epochs = 1


class Requests(torch.utils.data.Dataset):
    def __init__(self, table):
        self.encoded = tokenizer(list(table.text), padding=True, return_tensors="pt")
        self.labels = list(table.label)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return {name: values[index] for name, values in self.encoded.items()} | {"labels": self.labels[index]}


class WeightedTrainer(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, **kwargs):
        labels = inputs.pop("labels")
        outputs = model(**inputs)
        loss = torch.nn.functional.cross_entropy(outputs.logits, labels, outputs.logits.new_tensor([1.0, 2.0]))
        return (loss, outputs) if return_outputs else loss


tokenizer = AutoTokenizer.from_pretrained("tiny-bert")
table = pd.read_csv("requests.csv").sample(frac=1)
trainer = WeightedTrainer(
    model=AutoModelForSequenceClassification.from_pretrained("tiny-bert"),
    args=TrainingArguments(
        ".", learning_rate=CFG.lr, num_train_epochs=CFG.epochs, save_strategy="no", report_to="none"
    ),
    train_dataset=Requests(table[12:]),
    eval_dataset=Requests(table[:12]),
)
trainer.train()
pd.DataFrame(trainer.predict(Requests(table)).predictions).to_csv("submission.csv")
trainer.save_model("final")
