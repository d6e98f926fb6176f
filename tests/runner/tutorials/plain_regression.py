"""A plain torch module. The validation data is given only to evaluate(), and torch saves the weights."""

import os

import torch
from torch.utils.data import random_split
from transformers import Trainer, TrainingArguments


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.ReLU(), torch.nn.Linear(16, 1))

    def forward(self, features, labels):
        return {"loss": (self.layers(features)[:, 0] - labels).square().mean()}


if __name__ == "__main__":
    lr = 0.003
    train, validation = random_split([{"features": x, "labels": x.sum()} for x in torch.randn(100, 4)], [80, 20])
    model = Model()
    trainer = Trainer(model, TrainingArguments(learning_rate=lr, report_to="none"), train_dataset=train)
    trainer.train()
    print(trainer.evaluate(validation))
    os.makedirs("final", exist_ok=True)
    torch.save(model.state_dict(), "final/model.pt")
