"""LoRA inside a function, with Trainer's default rate, a resume from the last checkpoint, and merged weights."""

import csv
import os

from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq, Trainer, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint


def main():
    tokenizer = AutoTokenizer.from_pretrained("tiny-llama")
    with open("requests.csv") as file:
        ids = [tokenizer(row["text"])["input_ids"] for row in csv.DictReader(file)]
    rows = [{"input_ids": each, "labels": each} for each in ids]
    lora = LoraConfig(r=2, lora_alpha=64, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    model = get_peft_model(AutoModelForCausalLM.from_pretrained("tiny-llama"), lora)
    args = TrainingArguments("lora-run", num_train_epochs=1, save_steps=4, report_to="none")
    trainer = Trainer(model, args, DataCollatorForSeq2Seq(tokenizer), rows[8:], rows[:8])
    trainer.train(get_last_checkpoint("lora-run") if os.path.isdir("lora-run") else None)
    model.merge_and_unload().save_pretrained("final")


if __name__ == "__main__":
    main()
