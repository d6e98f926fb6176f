"""Sequence to sequence, with its settings in a dictionary and a metric on generated text."""

import pandas as pd
from transformers import (
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
)

CONFIG = {"model": "tiny-t5", "lr": 3e-3, "steps": 8}

tokenizer = AutoTokenizer.from_pretrained(CONFIG["model"])
model = AutoModelForSeq2SeqLM.from_pretrained(CONFIG["model"])
pairs = [tokenizer(text, text_target=text.split()[-1]) for text in pd.read_csv("requests.csv")["text"]]
trainer = Seq2SeqTrainer(
    model,
    Seq2SeqTrainingArguments(
        "mt",
        learning_rate=CONFIG["lr"],
        max_steps=CONFIG["steps"],
        predict_with_generate=True,
        generation_max_length=3,
        report_to="none",
    ),
    DataCollatorForSeq2Seq(tokenizer, model),
    train_dataset=pairs[8:],
    eval_dataset=pairs[:8],
    compute_metrics=lambda out: {"first_word": float((out.predictions[:, 1] == out.label_ids[:, 0]).mean())},
)
trainer.train()
print(trainer.evaluate())
trainer.save_model("final")
