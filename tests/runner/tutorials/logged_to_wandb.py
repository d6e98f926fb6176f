"""Its settings live in the config of a Weights & Biases run."""

import wandb
from datasets import Dataset
from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments

run = wandb.init(project="requests", config={"lr": 1e-3, "steps": 6})
config = wandb.config

tokenizer = AutoTokenizer.from_pretrained("tiny-bert")
train, test = Dataset.from_csv("requests.csv").map(lambda row: tokenizer(row["text"])).train_test_split(0.2).values()
args = TrainingArguments(f"runs/{run.id}", learning_rate=config.lr, max_steps=config.steps, report_to="wandb")
trainer = Trainer(AutoModelForSequenceClassification.from_pretrained("tiny-bert"), args, None, train, test, tokenizer)
trainer.train()
wandb.log(trainer.evaluate())
trainer.save_model("final")
wandb.finish()
