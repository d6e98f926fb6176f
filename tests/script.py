"""A user's script, for the tests that go through a real launcher. Each rank writes its result to a file."""

import hashlib
import os
import signal
import time
from pathlib import Path

import optuna
import torch
from transformers import HfArgumentParser, Trainer, TrainerCallback

from hf_ddp_ext import DDPCallback, DDPTrainingArguments

parser = HfArgumentParser(DDPTrainingArguments)
parser.add_argument("job", choices=["train", "search", "parallel", "heal", "hang", "forever"])
parser.set_defaults(
    output_dir="out", max_steps=4, eval_strategy="steps", eval_steps=2, report_to="none", disable_tqdm=True
)
args, extra = parser.parse_args_into_dataclasses()
rank, trials = args.process_index, []


class Line(torch.nn.Linear):
    def forward(self, x, labels):
        return {"loss": (super().forward(x)[:, 0] - labels).square().mean()}


class Trouble(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        number = trials[-1] and trials[-1].number
        if extra.job == "forever":
            Path(f"training-{rank}").touch()
            time.sleep(0.02)
        elif extra.job == "hang" and rank == 1:
            time.sleep(600)
        elif extra.job == "heal" and number == 1 and rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        elif extra.job in ("search", "parallel") and number == 1 and args.process_index == args.world_size - 1:
            raise KeyError("a failed trial")


def model_init(trial):
    trials.append(trial)
    return Line(2, 1)


def space(trial):
    return {"learning_rate": trial.suggest_float("learning_rate", 0.3, 0.3) if trial.number != 3 else 1e-9}


if extra.job == "forever":
    args.max_steps, args.eval_steps = 10**6, 10**6
rows = [{"x": torch.tensor([n / 9, 1.0]), "labels": torch.tensor(n / 3)} for n in range(30)]
callback = DDPCallback()
trainer = Trainer(
    model_init=model_init, args=args, train_dataset=rows, eval_dataset=rows, callbacks=[callback, Trouble()]
)
summary = f"{args.world_size} ranks"
if extra.job in ("search", "parallel", "heal"):
    options = {"ranks_per_trial": 1} if extra.job == "parallel" else {"pruner": optuna.pruners.MedianPruner(1)}
    trainer.hyperparameter_search(
        space, max_trials=4, catch=KeyError, storage="study.log", load_if_exists=True, **options
    )
    summary += " " + " ".join(trial.state.name for trial in callback.study.trials)
trainer.train()
weights = hashlib.sha256(trainer.model.weight.detach().cpu().numpy().tobytes()).hexdigest()
Path(f"result-{rank}").write_text(f"{summary} {weights}")
