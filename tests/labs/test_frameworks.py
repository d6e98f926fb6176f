"""Frameworks that wrap Trainer, each in an environment of its own, and with no network.

`tune` must leave the files that the framework's own command leaves once the advised values are written into its file.
"""

import json
import re
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

import environments
import lab
from commands import Command, result_in, succeed
from toys import save_tiny

pytestmark = pytest.mark.long

PACKAGES = {
    "llamafactory": ["llamafactory==0.9.5"],
    "unsloth": ["unsloth==2026.10.9", "unsloth-zoo==2026.12.13"],
    "qlora": ["bitsandbytes==0.51.0", "transformers==5.27.1", "peft==0.22.0", "datasets==5.2.0"],
    "axolotl": ["axolotl==0.19.0", "triton==3.7.*"],
}
OWN_RATE = "1.0e-5"
"""It is far too low, so that the advice differs from it."""

LLAMA_FACTORY = f"""
model_name_or_path: tiny
stage: sft
do_train: true
finetuning_type: lora
lora_rank: 4
lora_target: all
dataset: orders
dataset_dir: data
template: empty
cutoff_len: 32
output_dir: out
overwrite_output_dir: true
report_to: none
use_cpu: true
per_device_train_batch_size: 4
learning_rate: {OWN_RATE}
num_train_epochs: 2
lr_scheduler_type: cosine
val_size: 0.25
eval_strategy: epoch
"""

AXOLOTL = f"""
base_model: tiny
adapter: lora
lora_r: 4
lora_alpha: 8
lora_dropout: 0.0
lora_target_linear: true
lora_mlp_kernel: false
lora_qkv_kernel: false
lora_o_kernel: false
datasets:
  - path: data/orders.jsonl
    type: completion
val_set_size: 0.25
dataset_num_proc: 1
sequence_len: 32
output_dir: out
seed: 1
bf16: false
optimizer: adamw_torch
micro_batch_size: 4
gradient_accumulation_steps: 1
learning_rate: {OWN_RATE}
num_epochs: 2
"""

UNSLOTH = f"""
from unsloth import FastLanguageModel
from datasets import load_dataset
from trl import SFTConfig, SFTTrainer

model, tokenizer = FastLanguageModel.from_pretrained("tiny", max_seq_length=32, load_in_4bit=False)
model = FastLanguageModel.get_peft_model(model, r=4, lora_alpha=8, random_state=1)
data = load_dataset("json", data_files="data/orders.jsonl", split="train").select_columns("text")
data = data.train_test_split(0.25, seed=1)
args = SFTConfig(
    output_dir="out",
    learning_rate={OWN_RATE},
    num_train_epochs=2,
    per_device_train_batch_size=4,
    gradient_accumulation_steps=1,
    optim="adamw_torch",
    dataset_num_proc=1,
    report_to="none",
)
SFTTrainer(model, args, train_dataset=data["train"], eval_dataset=data["test"], processing_class=tokenizer).train()
model.save_pretrained("out")
tokenizer.save_pretrained("out")
"""

QLORA = f"""
import bitsandbytes
import peft
import transformers
from datasets import load_dataset

transformers.set_seed(1)
tokenizer = transformers.AutoTokenizer.from_pretrained("tiny")
four_bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
model = transformers.AutoModelForCausalLM.from_pretrained("tiny", quantization_config=four_bits, device_map="cpu")
assert isinstance(model.model.layers[0].mlp.up_proj, bitsandbytes.nn.Linear4bit)
model = peft.prepare_model_for_kbit_training(model)
model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM"))
data = load_dataset("json", data_files="data/orders.jsonl", split="train")
data = data.map(lambda row: tokenizer(row["text"]), remove_columns=data.column_names).train_test_split(0.25, seed=1)
args = transformers.TrainingArguments(
    "out", learning_rate={OWN_RATE}, num_train_epochs=2, per_device_train_batch_size=4, use_cpu=True, report_to="none"
)
collate = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
trainer = transformers.Trainer(model, args, collate, data["train"], data["test"])
trainer.train()
trainer.save_model()
"""

# For each: the user's file, its text, and the words before it for `tune` and for the framework's own command.
CASES = {
    "llamafactory": ("sft.yaml", LLAMA_FACTORY, "-m llamafactory.launcher", "-m llamafactory.cli train"),
    "axolotl": ("lora.yaml", AXOLOTL, "-m axolotl.cli.train", "-m axolotl.cli.train"),
    "unsloth": ("train.py", UNSLOTH, "", ""),
    "qlora": ("train.py", QLORA, "", ""),
}


@pytest.fixture
def project(tmp_path):
    """A folder with a model that is wide enough for blocks of four bits, and with orders for it to learn."""
    folder = tmp_path / "project"
    transformers.set_seed(0)
    sizes = {"vocab_size": 20, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, pad_token_id=0, eos_token_id=1)
    save_tiny(transformers.LlamaForCausalLM(config), folder / "tiny")
    places = ["to", "in", "on", "at", "for", "up", "off", "is"]
    orders = [f"play {first} {second}" for first in places for second in places]
    rows = [{"instruction": each, "input": "", "output": "my lights", "text": f"{each} my lights"} for each in orders]
    (folder / "data").mkdir()
    (folder / "data" / "orders.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    (folder / "data" / "dataset_info.json").write_text(json.dumps({"orders": {"file_name": "orders.jsonl"}}))
    return folder


def in_environment(name, words, folder):
    """Return the arguments of `Command` for the framework's Python with these words."""
    python = environments.python_with(name, *PACKAGES[name])
    switches = ["HF_HUB_OFFLINE", "DO_NOT_TRACK", "AXOLOTL_DO_NOT_TRACK", "UNSLOTH_DISABLE_STATISTICS"]
    env = lab.NO_PROXY | dict.fromkeys(switches, "1") | {"HF_HOME": str(folder.parent / "cache"), "PYTHONPATH": None}
    env |= {"PYTHONHASHSEED": "0", "CUDA_VISIBLE_DEVICES": "", "WANDB_MODE": "offline"}
    return lab.isolated([python, *words]), folder, env


def names_in(folder):
    """Leave out the study, what a library caches, and what `hf-ddp run` adds to a checkpoint in order to resume."""
    paths = (path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    return {path for path in paths if not re.search(r"^hf-ddp-studies/|cache|/checkpoint-\d+/hf_ddp_ext_", path)}


def rates_in(folder):
    states = (json.loads(path.read_text()) for path in folder.glob("out/checkpoint-*/trainer_state.json"))
    last = max(states, key=lambda state: state["global_step"])
    return [entry["learning_rate"] for entry in last["log_history"] if "learning_rate" in entry]


def assert_same_files(tuned, plain, is_seeded):
    assert names_in(tuned) == names_in(plain)
    if is_seeded:
        torch.testing.assert_close(*(load_file(each / "out/adapter_model.safetensors") for each in (tuned, plain)))
    else:
        assert rates_in(tuned) == rates_in(plain) != []


@pytest.mark.parametrize("name", CASES)
def test_tune_leaves_the_files_of_the_frameworks_own_command(project, name):
    file, text, ours, theirs = CASES[name]
    edited = shutil.copytree(project, project.with_name("edited"))
    (project / file).write_text(text)

    tune = ["-m", "hf_ddp_ext", "tune", "--budget=6", *ours.split(), file]
    print(succeed(*in_environment(name, tune, project), deadline=1800))
    [study] = project.glob("hf-ddp-studies/*/")
    result = result_in(study)
    [(key, rate)] = result["values"].items()
    assert rate > float(OWN_RATE)
    assert f"--set {key}={rate:g}" in result["command"]
    assert (project / file).read_text() == text

    (edited / file).write_text(text.replace(OWN_RATE, f"{rate:.10e}"))
    succeed(*in_environment(name, [*theirs.split(), file], edited), deadline=600)
    assert_same_files(project, edited, is_seeded=name != "axolotl")  # it draws its adapter before any seed is set


def test_llama_factorys_command_is_refused_where_it_starts_torchrun(project):
    (project / "sft.yaml").write_text(LLAMA_FACTORY)
    tune = ["-m", "hf_ddp_ext", "tune", "--budget=6", "-m", "llamafactory.cli", "train", "sft.yaml"]
    words, folder, env = in_environment("llamafactory", tune, project)
    command = Command(words, folder, env | {"FORCE_TORCHRUN": "1"})  # as on two or more GPUs
    assert command.wait(600) == 2, command.output
    assert "llamafactory.cli starts a launcher (torchrun)" in command.output
    assert "-m llamafactory.launcher" in command.output
    assert not (project / "out").exists()
