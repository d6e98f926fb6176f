"""Giving all ranks the same metrics, before any callback or log sees them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from transformers import Trainer
from transformers.trainer_pt_utils import find_batch_size
from transformers.trainer_utils import EvalLoopOutput

from hf_ddp_ext.distributed.group import Group
from hf_ddp_ext.patching import Patcher
from hf_ddp_ext.trainer.evaluation import eval_tallies
from hf_ddp_ext.trainer.session import TrainerSession

Metrics = dict[str, float]


def share_metrics(group: Group, metrics: Metrics | None) -> None:
    """Collective: put rank 0's metrics in place of each rank's own, which may hold its timings or random numbers."""
    shared = group.broadcast_object("the metrics", metrics)
    if shared is not metrics and isinstance(metrics, dict):
        metrics.clear()
        metrics.update(shared or {})


@contextmanager
def noting_batch_losses(trainer: Trainer, group: Group, prefix: str) -> Iterator[None]:
    """Collective: surround an evaluation that is left to Trainer, and note its batches' losses in the session."""
    losses: list[tuple[int, torch.Tensor]] = []
    with Patcher() as patcher:
        patcher.apply(trainer, "prediction_step", partial(_note_loss, losses))
        yield
    own = [(rows, rows, float(loss)) for rows, loss in losses]
    by_rank = group.all_gather_object("the losses of the batches", own)
    TrainerSession.of(trainer).batch_losses[prefix] = [each for batches in by_rank for each in batches]


def _note_loss(
    losses: list[tuple[int, torch.Tensor]],
    original: Callable[..., Any],
    model: object,
    inputs: object,
    *args: object,
    **kw: object,
) -> object:
    output = original(model, inputs, *args, **kw)
    if output[0] is not None:
        losses.append((find_batch_size(inputs) or 1, output[0].detach().mean()))
    return output


class SharedMetrics:
    """Trainer adds its timings to the loop's metrics, and then hands them to `log` or `on_predict`."""

    def __init__(self, trainer: Trainer, group: Group) -> None:
        self._trainer = trainer
        self._group = group
        self._unshared: Metrics | None = None

    def evaluation_loop(self, original: Callable[..., EvalLoopOutput], *args: object, **kw: object) -> EvalLoopOutput:
        output = original(*args, **kw)
        self._unshared = output.metrics
        return output

    def publish(self, original: Callable[..., object], *args: object, **kwargs: object) -> object:
        metrics = self._unshared
        if metrics is None or not any(value is metrics for value in (*args, *kwargs.values())):
            return original(*args, **kwargs)
        self._unshared = None
        share_metrics(self._group, metrics)
        self._given = set(metrics)
        with Patcher() as patcher:
            patcher.apply(self._trainer, "callback_handler.on_log", self.on_log)
            result = original(*args, **kwargs)
        metrics.update(self._corrections(metrics))  # the subclass may have passed on a copy
        return result

    def on_log(
        self,
        original: Callable[..., object],
        args: object,
        state: Any,
        control: object,
        logs: Metrics,
        *rest: object,
        **kw: object,
    ) -> object:
        """By now a subclass's `log` has added its own metrics, and Trainer's has put them in the history."""
        if corrected := self._corrections(logs):
            logs.update(corrected)
            state.log_history[-1].update(corrected)
        return original(args, state, control, logs, *rest, **kw)

    def _corrections(self, logs: Metrics) -> Metrics:
        added = {key: logs[key] for key in logs.keys() - self._given}
        return eval_tallies.corrections(added, TrainerSession.of(self._trainer).batch_means)
