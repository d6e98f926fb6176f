"""A script that knows nothing of this package, for `hf-ddp run` and `hf-ddp sweep`. It writes result.json."""

import json
import os
import signal
import sys
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import nn
from transformers import HfArgumentParser, Trainer, TrainerCallback, TrainingArguments, set_seed


@dataclass
class Config(TrainingArguments):
    noise: float = 0.0

    def __post_init__(self):
        self.had_group = torch.distributed.is_initialized()
        super().__post_init__()


@dataclass
class Options:
    width: int = 6
    note: str = ""
    tags: list[str] = field(default_factory=list)
    fault: str = ""


class Net(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, width), nn.Tanh(), nn.Linear(width, 1))

    def forward(self, x, labels):
        return {"loss": (self.layers(x)[:, 0] - labels).square().mean()}


class Steps(TrainerCallback):
    def __init__(self, fault):
        self.fault, self.seen = fault, []

    def on_step_end(self, args, state, control, **kwargs):
        self.seen.append(state.global_step)
        if state.global_step == 1 and os.path.isdir("cache"):
            Path(f"cache/began-with-{args.learning_rate}").touch()
        if state.global_step == 5 and args.process_index == args.world_size - 1:
            if self.fault == "raise":
                raise ArithmeticError("a planned fault")
            if self.fault in ("kill", "preempt") and not os.path.exists("cache/killed"):
                os.makedirs("cache", exist_ok=True)
                Path("cache/killed").touch()
                os.kill(os.getpid(), signal.SIGKILL if self.fault == "kill" else signal.SIGTERM)


def rows(count, start=0):
    values = [torch.tensor([n * 0.7, n * 1.3, n * 2.9]).sin() for n in range(start, start + count)]
    return [{"x": x, "labels": x[0] - x[1] * x[2]} for x in values]


def main():
    args, options = HfArgumentParser([Config, Options]).parse_args_into_dataclasses()
    folder = Path(args.output_dir)
    if folder.is_dir() and os.listdir(folder) and not any(folder.glob("checkpoint-*")):
        raise ValueError("The output directory already exists and is not empty.")  # as transformers 4's examples do
    if options.fault == "exit":
        sys.exit(7)
    set_seed(args.seed)
    steps = Steps(options.fault)
    data = {"train_dataset": rows(48), "eval_dataset": rows(9, 500)}
    trainer = Trainer(Net(options.width), args, callbacks=[steps], **data)
    trainer.train()
    loss = trainer.evaluate()["eval_loss"]
    trainer.save_model()
    if int(os.environ.get("RANK", 0)) == 0:
        result = {"loss": loss, "steps": steps.seen, "ranks": args.world_size, "had_group": args.had_group}
        (folder / "result.json").write_text(json.dumps(result | vars(options)))
    trainer.accelerator.end_training()


if __name__ == "__main__":
    main()
