# args: schedule.steps=8
"""Text to text. OmegaConf merges a file with the command line, and works out the folder's name."""

import pandas as pd
import transformers as hf
from omegaconf import OmegaConf

cfg = OmegaConf.merge(OmegaConf.load("merged_omegaconf.yaml"), OmegaConf.from_cli())
print(OmegaConf.to_yaml(cfg, resolve=True))

tokenizer = hf.AutoTokenizer.from_pretrained(cfg.model)
model = hf.AutoModelForSeq2SeqLM.from_pretrained(cfg.model)
pairs = [tokenizer(text, text_target=" ".join(text.split()[-2:])) for text in pd.read_csv("requests.csv").text]
args = hf.Seq2SeqTrainingArguments(
    cfg.folder,
    learning_rate=cfg.schedule.peak_lr,
    max_steps=cfg.schedule.steps,
    lr_scheduler_type=cfg.schedule.shape,
    report_to="none",
)
trainer = hf.Seq2SeqTrainer(model, args, hf.DataCollatorForSeq2Seq(tokenizer, model), pairs[12:], pairs[:12])
trainer.train()
trainer.save_model("final")
OmegaConf.save(cfg, "final/recipe.yaml")
