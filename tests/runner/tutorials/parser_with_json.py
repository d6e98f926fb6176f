# args: parser_with_json.json
"""A causal model, with all of its arguments either on the command line or in one JSON file."""

import sys
from dataclasses import dataclass

import pandas as pd
import transformers


@dataclass
class Inputs:
    model_name_or_path: str
    train_file: str
    validation_rows: int = 8


parser = transformers.HfArgumentParser((Inputs, transformers.TrainingArguments))
if sys.argv[-1].endswith(".json"):
    inputs, training = parser.parse_json_file(sys.argv[-1])
else:
    inputs, training = parser.parse_args_into_dataclasses()

tokenizer = transformers.AutoTokenizer.from_pretrained(inputs.model_name_or_path)
rows = [tokenizer(text) for text in pd.read_csv(inputs.train_file)["text"]]
trainer = transformers.Trainer(
    model=transformers.AutoModelForCausalLM.from_pretrained(inputs.model_name_or_path),
    args=training,
    data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
    train_dataset=rows[inputs.validation_rows :],
    eval_dataset=rows[: inputs.validation_rows],
)
trainer.save_metrics("train", trainer.train().metrics)
trainer.save_metrics("eval", trainer.evaluate())
trainer.save_model()
