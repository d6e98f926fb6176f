"""Evaluation in which each row counts once, and the results are put together at the end.

Trainer's loop runs the batches, but is given nothing to gather: each prediction step is recorded here instead.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from itertools import groupby
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import nn
from transformers import EvalPrediction
from transformers.trainer_utils import EvalLoopOutput, denumpify_detensorize

from hf_ddp_ext.errors import Preempted, RankFailure
from hf_ddp_ext.log import say_once
from hf_ddp_ext.monitor.job import Job
from hf_ddp_ext.patching import Patcher
from hf_ddp_ext.trainer import models
from hf_ddp_ext.trainer.compat import loaders
from hf_ddp_ext.trainer.compat import state as internals
from hf_ddp_ext.trainer.data.batches import BatchMeter, MicroBatch
from hf_ddp_ext.trainer.data.random_state import RandomState
from hf_ddp_ext.trainer.evaluation import eval_outputs
from hf_ddp_ext.trainer.evaluation.eval_batches import EvalBatches, RankRound
from hf_ddp_ext.trainer.evaluation.eval_outputs import OUTPUTS, BatchResult
from hf_ddp_ext.trainer.evaluation.eval_tallies import RoundSize, Tallies
from hf_ddp_ext.trainer.evaluation.metrics import Metrics
from hf_ddp_ext.trainer.session import TrainerSession
from hf_ddp_ext.trainer.strategies import Strategy
from hf_ddp_ext.trainer.training import by_length
from hf_ddp_ext.trainer.training.loss_probe import LossProbe
from hf_ddp_ext.trainer.training.out_of_memory import Splitter, is_out_of_memory

PredictionStep = Callable[..., tuple[torch.Tensor | None, object, object]]

_GATHER_BYTES = 32 << 20


class Evaluation:
    """One run of Trainer's evaluation loop. It is also the loader that the loop reads."""

    def __init__(self, strategy: Strategy, job: Job, loader: loaders.Loader, keeps_outputs: bool) -> None:
        self._strategy = strategy
        self._job = job
        self._group = job.group
        self._loader = loader
        self._trainer = strategy.trainer
        self._session = TrainerSession.of(strategy.trainer)
        args = strategy.trainer.args
        self._meter = BatchMeter(self._trainer, training=False)
        self._batches = EvalBatches(strategy, job, loader, self._meter)
        self._splitter = Splitter(strategy, job, self._meter, "eval")
        self._included = list(args.include_for_metrics)
        self._by_batch = args.batch_eval_metrics and self._trainer.compute_metrics is not None
        self._keeps_outputs = keeps_outputs or not args.batch_eval_metrics
        self._own: deque[BatchResult] = deque()
        self._on_device: list[BatchResult] = []
        self._all: list[BatchResult] = []
        self._unscored: list[BatchResult] = []
        self._metrics: Metrics | None = None
        self._saw_collectives = False
        self._tallies = Tallies(self._trainer, job.group) if models.may_keep_tallies(self._trainer) else None
        self._session.batch_means = []
        wants_only_loss = self._trainer.compute_metrics is None and self._tallies is None  # cutting reorders the rows
        self._cuts_by_length = self._session.cuts_evaluation and wants_only_loss

    def __getattr__(self, name: str) -> object:
        return getattr(vars(self).get("_loader"), name)

    def __len__(self) -> int:
        if (length := self._batches.length()) is None:
            raise TypeError("the evaluation data has no length")
        return length

    def run(self, loop: Callable[["Evaluation"], EvalLoopOutput], prefix: str) -> EvalLoopOutput:
        trainer = self._trainer
        with Patcher() as patcher:
            patcher.callback(self._batches.end_workers)
            patcher.apply(trainer, "prediction_step", self.predict)
            patcher.apply(trainer, "_get_num_items_in_batch", self.count)
            patcher.set(trainer.args, "include_for_metrics", [])
            patcher.set(trainer.args, "average_tokens_across_devices", False)
            patcher.callback(setattr, trainer.callback_handler, "eval_dataloader", self._loader)
            self._gather_state = loaders.GatherState()
            patcher.enter_context(self._gather_state.active())
            extras = loop(self).metrics
        self._job.position.mark("compute_metrics")
        if self._by_batch:
            self._score(is_over=True)
        outputs = self._joined() if self._keeps_outputs else dict.fromkeys(OUTPUTS)
        has_labels = outputs["predictions"] is not None and outputs["label_ids"] is not None
        if not self._by_batch and trainer.compute_metrics is not None and has_labels:
            self._metrics = trainer.compute_metrics(self._prediction(outputs))
        metrics = dict(denumpify_detensorize(self._metrics or {}))
        if (loss := self._mean_loss()) is not None:
            metrics[f"{prefix}_loss"] = loss
            in_order = sorted(self._all, key=lambda each: each.place)
            self._session.batch_losses[prefix] = [
                (each.rows, each.labels, float(each.loss)) for each in in_order if each.loss is not None and each.labels
            ]
        named = {key: value for key, value in metrics.items() if key.startswith(f"{prefix}_")} | extras
        named |= {f"{prefix}_{key}": value for key, value in metrics.items() if key not in named}
        count = sum(record.rows for record in self._all)
        return EvalLoopOutput(outputs["predictions"], outputs["label_ids"], named, count)

    def __iter__(self) -> Iterator[object]:
        job = self._job
        args = self._trainer.args
        job.position.mark("evaluation")
        was_uneven = ran_copies = False
        for number, current in enumerate(self._batches, 1):
            self._round = current
            job.check()
            was_uneven |= current.is_uneven
            ran_copies |= current.place is None
            if self._round.batch is not None:
                self._describe_round(self._round)
                yield self._round.batch.data
            if self._by_batch:  # as in stock, the outputs stay on the device, and are scored round by round
                self._gather()
                self._score(is_over=False)
                continue
            if args.eval_accumulation_steps and number % args.eval_accumulation_steps == 0:
                while self._on_device:
                    self._on_device.pop().move_to_host()
            if self._saw_collectives or not self._batches.ranks_run_freely:
                self._stop_if_preempted()
            elif job.preempted:
                break
        self._gather()
        if self._tallies is not None:
            self._settle_tallies(self._tallies, *self._group.any("the last rounds", [was_uneven, ran_copies]))

    def _settle_tallies(self, tallies: Tallies, was_uneven: bool, ran_copies: bool) -> None:
        """Collective: leave the trainer's tallies as stock would, and find the exact means for its log."""
        if not was_uneven:
            return
        tallies.note_lists()
        padded = self._batches.padded
        are_stocks = padded is None and not ran_copies
        if self._batches.stock_drops_uneven and not tallies.holds_rows():  # rows must match the predictions
            tallies.restore()
            are_stocks = True
        elif padded is not None and tallies.need_padded_round():
            tallies.restore()
            self._round = padded
            self._describe_round(padded)
            with RandomState.preserved(self._trainer.args.device):
                self._run_round()
            are_stocks = True
        self._session.batch_means = tallies.means(are_stocks)

    def _describe_round(self, current: RankRound) -> None:
        """Let `gather_for_metrics` in user code drop the copies, as it drops stock's padding."""
        self._gather_state.end_of_dataloader = current.real_rows is not None or current.is_last
        self._gather_state.remainder = current.real_rows or 0

    def _stop_if_preempted(self) -> None:
        if self._group.any("evaluation", [self._job.preempted])[0]:
            raise Preempted

    # One batch.

    def count(
        self,
        original: Callable[..., torch.Tensor | None],
        samples: object,
        device: torch.device,
        *rest: object,
        **kw: object,
    ) -> object:
        """Some versions of Trainer count a causal model's first label too, which would make its mean too small."""
        count = original(samples, device, *rest, **kw)
        if count is None or models.label_kind(self._trainer) == "unaligned":
            return count
        return torch.full((), max(self._piece.labels, 1), device=device)

    def predict(
        self, original: PredictionStep, model: nn.Module, inputs: object, *args: object, **kw: object
    ) -> object:
        current = self._round
        self._step: PredictionStep = lambda data: original(model, data, *args, **kw)
        with self._watching_tallies(current):
            records = self._run_round()
        if current.place is not None:
            self._own.extend(records)
            self._on_device += records
        return None, None, None

    def _watching_tallies(self, current: RankRound) -> AbstractContextManager[None]:
        if self._tallies is None or current.batch is None:
            return nullcontext()
        if current.is_uneven and (self._batches.padded or self._batches.stock_drops_uneven):
            self._tallies.save()
        size = RoundSize(current.batch.rows, current.batch.labels, is_copy=current.place is None)
        return self._tallies.watching(size, current.is_uneven)

    def _run_round(self) -> list[BatchResult]:
        batch = self._round.batch
        assert batch is not None

        def attempt(limit: int | None, is_repeat: bool) -> list[BatchResult]:
            parts = by_length.cut(self._trainer, batch, self._meter) if self._cuts_by_length else [batch]
            pieces = [piece for part in parts for piece in self._meter.split(part, limit, self._batches.reader.collate)]
            with self._splitter.guard(len(pieces) > 1):
                return [self._run(piece) for piece in pieces]

        before = self._group.collectives_started()
        try:
            records = self._splitter.run(batch, attempt)
        except (RuntimeError, ValueError, IndexError, AssertionError) as error:
            if isinstance(error, RankFailure) or is_out_of_memory(error) or not self._batches.may_drop(batch):
                raise
            say_once(f"The short last batch is left out of evaluation (dataloader_drop_last), as it raised {error!r}.")
            records = []
        self._saw_collectives |= self._group.collectives_started() != before
        self._session.runs_collectives = self._saw_collectives or bool(self._session.runs_collectives)
        return records

    def _run(self, piece: MicroBatch) -> BatchResult:
        trainer = self._trainer
        self._piece = piece
        data: Any = piece.data
        data = send_to_device(data, trainer.args.device) if loaders.is_prepared(self._loader) else data
        with LossProbe.if_needed(trainer, piece) or nullcontext() as probe:
            loss, logits, labels = self._step(data)
        if probe and loss is not None:
            probe.conclude(loss)
        if logits is not None and trainer.preprocess_logits_for_metrics is not None:
            logits = trainer.preprocess_logits_for_metrics(logits, labels)
        outputs = {"predictions": logits, "label_ids": labels}
        if "inputs" in self._included:
            outputs["inputs"] = data if self._by_batch else data[getattr(trainer.model, "main_input_name", "input_ids")]
        mean = None if loss is None else loss.detach().mean()
        return BatchResult(self._round.place or 0, piece.rows, piece.labels, mean, eval_outputs.without_views(outputs))  # type: ignore[arg-type]

    # Putting the results together.

    def _gather(self) -> None:
        """Collective: move all ranks' new records to all ranks, a bounded amount at a time."""
        self._group.barrier("the end of evaluation")  # it has no timeout, so a longer shard may take its time
        self._stop_if_preempted()
        arrived: list[BatchResult] = []
        self._on_device = []
        has_more = True
        while has_more:
            part = []
            size = 0
            while self._own and size < _GATHER_BYTES:
                part.append(self._own.popleft())
                if not self._by_batch:
                    part[-1].move_to_host()
                size += part[-1].size_in_bytes()
            answers = self._group.all_gather_object(
                "the results of evaluation", (list(map(vars, part)), bool(self._own)), on_device=self._by_batch
            )
            arrived += [BatchResult(**fields) for records, _ in answers for fields in records]
            has_more = any(more for _, more in answers)
        for record in arrived:
            if self._by_batch and all(record.outputs[name] is not None for name in ("predictions", "label_ids")):
                self._unscored.append(replace(record, outputs=dict(record.outputs)))
            record.outputs = record.outputs if self._keeps_outputs else {}
            record.move_to_host()
        self._all += arrived

    def _by_round(self, records: list[BatchResult]) -> list[list[BatchResult]]:
        """Group the records as stock would have gathered them: one batch of each rank."""
        records.sort(key=lambda record: record.place)
        return [list(group) for _, group in groupby(records, lambda record: record.place // self._group.size)]

    def _score(self, is_over: bool) -> None:
        """One round is held back, since compute_metrics must be told which is the last."""
        rounds = self._by_round(self._unscored)
        self._unscored = [] if is_over or not rounds else rounds.pop()
        for records in rounds:
            device = self._trainer.args.device
            outputs = send_to_device(eval_outputs.join(records, device=device), device)
            is_last = is_over and records is rounds[-1]
            self._metrics = self._trainer.compute_metrics(self._prediction(outputs), compute_result=is_last)

    def _prediction(self, outputs: dict[str, object]) -> EvalPrediction:
        losses = outputs["losses"] if "loss" in self._included else None
        return EvalPrediction(outputs["predictions"], outputs["label_ids"], outputs["inputs"], losses)

    def _joined(self) -> dict[str, object]:
        rounds = self._by_round(self._all)
        if self._trainer.args.eval_do_concat_batches:
            joined = eval_outputs.join(self._all, self._batches.order)
        else:
            parts = [eval_outputs.join(records) for records in rounds]
            joined = {name: [part[name] for part in parts if part[name] is not None] or None for name in OUTPUTS}
        return {name: eval_outputs.as_arrays(value) for name, value in joined.items()}

    def _mean_loss(self) -> float | None:
        by_row = self._group.any("the evaluation loss", [bool(self._session.loss_is_by_row)])[0]
        losses = [
            (float(each.loss), each.rows if by_row else each.labels) for each in self._all if each.loss is not None
        ]
        if not losses:
            return None
        pairs = [pair for pair in losses if pair[1]]
        finite = [pair for pair in pairs if math.isfinite(pair[0])]
        if finite and len(finite) < len(pairs) and internals.filters_evaluation_loss(self._trainer):
            if self._session.trial is None:
                say_once(
                    "Batches with a NaN or infinite loss are left out of the evaluation loss (logging_nan_inf_filter)."
                )
                pairs = finite
            else:
                say_once(
                    "An evaluation batch has a NaN or infinite loss. In a trial it is not left out, or a model that "
                    "diverges could win. If the batch only has nothing to score, let your loss return 0 for it."
                )
        return sum(loss * weight for loss, weight in pairs) / sum(w for _, w in pairs) if pairs else math.nan
