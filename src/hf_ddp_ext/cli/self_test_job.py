"""One rank of `hf-ddp doctor --self-test`: a tiny real job, with faults. Each step returns what it found, or raises."""

import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

import optuna
import torch
import torch.distributed as dist
from torch import nn
from transformers import Trainer

from hf_ddp_ext import DDPCallback, DDPTrainingArguments, PruningCallback, optimize

Row = dict[str, torch.Tensor]
_RATE = 0.1
_BATCH = 4
_STEPS = 5


class WrongResult(Exception):
    """A step ran to its end, but not with the result that it must have."""


class _Model(nn.Module):
    """A small regressor, which calls `before_forward` with the number of rows."""

    def __init__(self, before_forward: Callable[[int], None] | None = None) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))
        self._before_forward = before_forward

    def forward(self, x: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        if self._before_forward:
            self._before_forward(len(x))
        return {"loss": nn.functional.mse_loss(self.layers(x)[:, 0], labels)}


def _rows(count: int, seed: int = 0) -> list[Row]:
    inputs = torch.randn(count, 8, generator=torch.Generator().manual_seed(seed))
    return [{"x": x, "labels": x[:3].sum().tanh()} for x in inputs]


def _trainer(model: nn.Module, rows: list[Row], trial: optuna.Trial | None = None, **changes: object) -> Trainer:
    settings = {"max_steps": _STEPS, "per_device_train_batch_size": _BATCH, "learning_rate": _RATE, "optim": "sgd"}
    settings |= {"lr_scheduler_type": "constant", "max_grad_norm": 0, "ddp_find_unused_parameters": False}
    settings |= {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "ddp_hang_timeout": 45}
    args = DDPTrainingArguments(os.path.join(sys.argv[1], "out"), **settings | changes)
    callbacks = [PruningCallback(trial, "eval_loss") if trial else DDPCallback()]
    return Trainer(model, args, train_dataset=rows, eval_dataset=_rows(9, 1), callbacks=callbacks)


def _check_weights(trainer: Trainer, global_batch: list[Row]) -> str:
    """Every step trains on all the rows, so one process must reach the same weights."""
    reference = _Model()
    optimizer = torch.optim.SGD(reference.parameters(), _RATE)
    for _ in range(_STEPS):
        reference(**torch.utils.data.default_collate(global_batch))["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()
    pairs = zip(trainer.model.parameters(), reference.parameters(), strict=True)
    error = max((got.cpu() - expected).abs().max().item() for got, expected in pairs)
    if not error < 1e-4:
        raise WrongResult(f"the weights differ from one process's by {error:.2g}")
    return f"weights within {error:.0e}"


def start_up() -> str:
    args = _trainer(_Model(), _rows(1)).args
    return f"{args.world_size} ranks on {args.device.type}, over {dist.get_backend()}"


def training() -> str:
    rows = _rows(_BATCH * dist.get_world_size())
    trainer = _trainer(_Model(), rows)
    trainer.train()
    return _check_weights(trainer, rows)


def uneven_data() -> str:
    shards = [_rows(max(0, 2 * _BATCH - 1 - 4 * rank), rank) for rank in range(dist.get_world_size())]
    trainer = _trainer(_Model(), shards[dist.get_rank()], ddp_presharded_data=True, gradient_accumulation_steps=2)
    trainer.train()
    return _check_weights(trainer, [row for shard in shards for row in shard])


def _search(rates: list[float], expected: list[str], fails: int | None = None) -> str:
    def objective(trial: optuna.Trial) -> float:
        def fail(rows: int) -> None:
            if (
                trial.number == fails
                and dist.get_rank() == dist.get_world_size() - 1
                and trainer.state.global_step == 2
            ):
                raise KeyError("failed on purpose")

        options = {"learning_rate": rates[trial.number], "eval_strategy": "steps", "eval_steps": 1}
        trainer = _trainer(_Model(fail), _rows(_BATCH * dist.get_world_size()), trial, **options)
        trainer.train()
        return float(trainer.evaluate()["eval_loss"])

    pruner = optuna.pruners.MedianPruner(n_startup_trials=1) if fails is None else optuna.pruners.NopPruner()
    states = [
        trial.state.name.lower() for trial in optimize(objective, len(rates), pruner=pruner, catch=KeyError).trials
    ]
    if states != expected:
        raise WrongResult(f"the trials were {', '.join(states)}, and should be {', '.join(expected)}")
    return ", ".join(states)


def out_of_memory() -> str:
    failures: list[int] = []

    def allocate(rows: int) -> None:
        if rows > 1 and dist.get_rank() == dist.get_world_size() - 1 and trainer.state.global_step:
            failures.append(rows)
            torch.empty(1 << 50, dtype=torch.uint8, device=trainer.args.device)  # the allocator's own error

    rows = _rows(_BATCH * dist.get_world_size())
    trainer = _trainer(_Model(allocate), rows, auto_find_batch_size=True)
    trainer.train()
    if dist.get_rank() == dist.get_world_size() - 1 and not failures:
        raise WrongResult("the allocation did not fail")
    return f"the batch was split; {_check_weights(trainer, rows)}"


def stuck_rank() -> str:
    def stuck_on_purpose(rows: int) -> None:
        if dist.get_rank() == dist.get_world_size() - 1 and trainer.state.global_step == 2:
            time.sleep(3600)

    trainer = _trainer(_Model(stuck_on_purpose), _rows(64), ddp_hang_timeout=5)
    trainer.train()
    raise WrongResult("training ended although a rank was stuck")


def main() -> None:
    steps: list[Callable[[], str]] = [start_up, training, uneven_data]
    steps += [lambda: _search([_RATE, 1e-9, 1e-9], ["complete", "pruned", "pruned"])]
    steps += [lambda: _search([_RATE] * 3, ["complete", "fail", "complete"], fails=1), out_of_memory, stuck_rank]
    for index, step in enumerate(steps):
        try:
            result = (True, step())
        except Exception as error:
            if not dist.is_initialized():
                raise
            result = (False, f"{type(error).__name__}: {error}".splitlines()[0][:400])
        results: list[tuple[bool, str]] = [result] * dist.get_world_size()
        dist.all_gather_object(results, result)
        if os.environ["LOCAL_RANK"] == "0":
            partial = Path(sys.argv[1], "partial")
            partial.write_text(json.dumps(min(results, key=lambda each: each[0])))
            partial.replace(partial.with_name(f"{index}.json"))


if __name__ == "__main__":
    main()
