"""TRL's packaged scripts, unedited, under `hf-ddp run` and `hf-ddp sweep`.

With FULL_MATRIX set, every trial is compared with its command run alone, and each rank is a new process.
"""

import importlib.util
import json
import os
from pathlib import Path

import pytest

import lab
import sweeps
import toys
from commands import HF_DDP, succeed
from hf_ddp_ext import cli
from hf_ddp_ext.search.study.storage import load_study
from test_other_trainers import rows
from toys import save_tiny

IS_FULL = bool(os.environ.get("FULL_MATRIX"))
FLAGS = """
    --model_name_or_path=tiny --dataset_name=data --use_peft --lora_dropout=0 --use_cpu --bf16=False --report_to=none
    --max_steps=4 --per_device_train_batch_size=2 --per_device_eval_batch_size=2 --eval_strategy=steps --eval_steps=2
""".split()  # noqa: SIM905


def on_two_ranks(ranks, command, *words):
    env = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(ranks.folder / "cache")}
    if IS_FULL or command == "sweep":
        succeed([*HF_DDP, command, "--nproc-per-node=2", *words], ranks.folder, env, deadline=900)
        return

    def body(rank):
        import datasets
        import huggingface_hub

        datasets.config.HF_DATASETS_CACHE = ranks.folder / "cache"  # a forked rank has read the variables already
        datasets.config.HF_HUB_OFFLINE = huggingface_hub.constants.HF_HUB_OFFLINE = True
        return cli.main([command, *words])

    assert ranks.agreed(body, env=env, deadline=600) == 0, ranks.output


@pytest.mark.parametrize("kind", ["SFT", "DPO"])
def test_a_trial_has_the_score_of_its_command_run_alone(ranks, kind):
    lab.need_modules("trl", "peft")
    save_tiny(toys.language_model(), ranks.folder / "tiny")
    for split, count in (("train", 24), ("test", 7)):
        rows(kind, count).to_json(ranks.folder / "data" / f"{split}.jsonl")
    space = {"learning_rate": [0.01, 0.05] if IS_FULL else [0.05], "lora_r": [2, 4]}
    space |= {"beta": [0.1, 0.5] if IS_FULL else [0.5]} if kind == "DPO" else {}
    parameters = {name: {"values": values} for name, values in space.items()}
    (ranks.folder / "sweep.json").write_text(json.dumps({"method": "grid", "parameters": parameters}))
    sft = Path(importlib.util.find_spec("trl").origin).parent / "scripts" / "sft.py"
    script = [str(sft), *FLAGS] if kind == "SFT" else ["-m", "trl.scripts.dpo", *FLAGS]

    scores = []
    for size in (1, 2) if IS_FULL else [{"SFT": 2, "DPO": 1}[kind]]:
        on_two_ranks(ranks, "sweep", f"--ranks-per-trial={size}", "sweep.json", *script, f"--output_dir=by-{size}")
        trials = load_study(ranks.folder / f"by-{size}" / "study.log", "sweep").trials
        scores.append([trial.value for trial in trials])
        assert len(list(ranks.folder.glob(f"by-{size}/run-*/trainer-0/adapter_model.safetensors"))) == len(trials)
    alone = []
    for trial in trials if IS_FULL else trials[-1:]:
        values = [f"--{name}={trial.params.get(name, values[0])}" for name, values in space.items()]
        on_two_ranks(ranks, "run", *script, *values, f"--output_dir=alone-{trial.number}")
        state = json.loads((ranks.folder / f"alone-{trial.number}/checkpoint-4/trainer_state.json").read_text())
        alone.append(state["log_history"][-1]["eval_loss"])
    print(kind, "in the sweeps:", scores, "alone:", alone)
    assert len({round(score, 4) for score in scores[0]}) == len(trials)
    assert all(each[-len(alone) :] == pytest.approx(alone, abs=1e-5) for each in scores)


GRPO = """
import datasets, transformers, trl

def reward(prompts, **columns):
    with open(f"{args.output_dir}/prompts.log", "a") as file:
        file.writelines(f"{trainer.state.global_step} {prompt}\\n" for prompt in prompts)
    return [float(number % 2) for number in range(len(prompts))]

settings = {"max_steps": 4, "num_generations": 4, "num_iterations": 2, "max_completion_length": 2, "bf16": False}
args = trl.GRPOConfig(**SETTINGS | settings | {"logging_strategy": "steps", "logging_steps": 1})
data = datasets.Dataset.from_dict({"prompt": "the to a in is on will at".split()})
trainer = trl.GRPOTrainer("tiny", reward, args, train_dataset=data)
trainer.train()
"""


def test_grpo_needs_a_metric_and_generates_alike_on_one_rank_and_on_all(ranks):
    lab.need_modules("trl")
    save_tiny(toys.language_model(), ranks.folder / "tiny")
    assert "name a metric" in sweeps.sweep_script(ranks, GRPO, code=2)
    for size in (1, 2):
        text = sweeps.grid({"learning_rate": [0.01]}, name=f"by-{size}", metric={"name": "train/reward"})
        sweeps.sweep_script(ranks, text=text, flags=[f"--ranks-per-trial={size}"], count=2, deadline=400)
    apart, together = (sorted(path.read_text().splitlines()) for path in ranks.folder.glob("out/run-*/*/prompts.log"))
    assert apart == together and len(apart) == 16
