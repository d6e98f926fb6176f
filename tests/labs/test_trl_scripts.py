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
@pytest.mark.long_cases("DPO")
def test_a_trial_has_the_score_of_its_command_run_alone(ranks, kind):
    lab.need_modules("trl", "peft")
    save_tiny(toys.language_model(), ranks.folder / "tiny")
    for split, places in (("train", range(24)), ("test", range(24, 31))):
        rows(kind, 31).select(places).to_json(ranks.folder / "data" / f"{split}.jsonl")
    space = {"learning_rate": [0.01, 0.05] if IS_FULL else [0.05], "lora_r": [2, 4]}
    space |= {"beta": [0.1, 0.5] if IS_FULL else [0.5]} if kind == "DPO" else {}
    parameters = {name: {"values": values} for name, values in space.items()}
    (ranks.folder / "sweep.json").write_text(json.dumps({"method": "grid", "parameters": parameters}))
    sft = Path(importlib.util.find_spec("trl").origin).parent / "scripts" / "sft.py"
    script = [str(sft), *FLAGS] if kind == "SFT" else ["-m", "trl.scripts.dpo", *FLAGS]

    scores = []
    for size in (1, 2) if IS_FULL else [{"SFT": 2, "DPO": 1}[kind]]:
        flags = [f"--ranks-per-trial={size}", f"--study-dir=by-{size}", "--no-final-run"]
        on_two_ranks(ranks, "sweep", *flags, "sweep.json", *script, "--output_dir=out")
        trials = load_study(ranks.folder / f"by-{size}" / "study.log", "sweep").trials
        scores.append([trial.value for trial in trials])
        assert not (ranks.folder / "out").exists()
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


def test_grpo_is_scored_by_its_reward_and_generates_alike_on_one_rank_and_on_all(ranks):
    lab.need_modules("trl")
    save_tiny(toys.language_model(), ranks.folder / "tiny")
    for size in (1, 2):
        text = sweeps.grid({"learning_rate": [0.01]}, name=f"by-{size}")
        flags = [f"--ranks-per-trial={size}", "--no-final-run"]
        output = sweeps.sweep_script(ranks, GRPO, text=text, flags=flags, count=2, deadline=400)
        assert "maximizes train/reward" in output
    logs = ranks.folder.glob(f"{sweeps.KEPT}/run-*/**/prompts.log")
    apart, together = (sorted(path.read_text().splitlines()) for path in logs)
    assert apart == together and len(apart) == 16


def test_tune_gives_grpos_ranks_different_fresh_seeds_and_goes_by_the_reward(ranks):
    lab.need_modules("trl")
    save_tiny(toys.language_model(), ranks.folder / "tiny")
    script = GRPO.replace("train_dataset=data", "train_dataset=data.select(range(6)), eval_dataset=data.select([6, 7])")
    script = script.replace("    return [float", "    print('SEED', torch.initial_seed())\n    return [float")
    text = sweeps.grid({"learning_rate": [0.01]})
    output = sweeps.sweep_script(ranks, script, text=text, flags=["--seeds=1", "--no-final-run"], count=2, deadline=400)
    assert "maximizes eval_reward" in output
    logs = sorted(ranks.folder.glob(f"{sweeps.KEPT}/run-best-seed-1/output*.log"))
    assert len({log.read_text().split("SEED")[1].split()[0] for log in logs}) == 2


EMBEDDING = """
import sentence_transformers as st
from sentence_transformers import evaluation, losses
words = "the to a in is on will at and for it up".split()
pairs = [(f"{a} {b}", f"{b} {words[n % 5]}", n % 4 / 3) for n, (a, b) in enumerate(zip(words * 3, words[1:] * 3))]
model = st.SentenceTransformer("tiny", device="cpu")
evaluator = evaluation.EmbeddingSimilarityEvaluator(*map(list, zip(*pairs[24:])), name="dev")
examples = [st.InputExample(texts=[one, other], label=label) for one, other, label in pairs[:24]]
loader = torch.utils.data.DataLoader(examples, batch_size=4)
RATE = 1e-3
model.fit([(loader, losses.CosineSimilarityLoss(model))], evaluator, warmup_steps=0, optimizer_params={"lr": RATE})
print("QUALITY", evaluator(model)[evaluator.primary_metric])
"""


def test_an_evaluator_is_the_validation_data_under_model_fit(ranks):
    lab.need_modules("sentence_transformers")
    save_tiny(toys.classifier(), ranks.folder / "tiny")
    output = sweeps.sweep_script(ranks, EMBEDDING, text=sweeps.grid({"RATE": [0.001, 0.05]}), deadline=400)
    assert "maximizes eval_evaluator" in output
    assert "held out" not in output
    assert sweeps.trials(ranks)[0].value == pytest.approx(float(sweeps.log_of(ranks, 0).split("QUALITY")[1].split()[0]))
