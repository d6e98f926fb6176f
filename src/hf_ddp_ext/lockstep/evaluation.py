"""Evaluation in which each rank works through its own rows, and the results are put together once.

Trainer's loop still runs the batches, but is given nothing to gather: each prediction step is recorded here instead.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch
from transformers import EvalPrediction
from transformers.trainer_utils import EvalLoopOutput, denumpify_detensorize

from hf_ddp_ext.bridge import contract
from hf_ddp_ext.bridge import trainer as inside
from hf_ddp_ext.bridge.hooks import Hooks
from hf_ddp_ext.lockstep import batches, memory, rows, session
from hf_ddp_ext.log import say_once
from hf_ddp_ext.sync.group import Group
from hf_ddp_ext.watch.concat import concatenate, map_leaves
from hf_ddp_ext.watch.job import Job
from hf_ddp_ext.watch.signals import Preempted

Record = dict[str, Any]

_OUTPUTS = ("predictions", "label_ids", "inputs")
_ROUND_BATCHES = 32
_METRIC_ROUND_BATCHES = 4
_GATHER_BYTES = 32 << 20


def share_metrics(group: Group, metrics: Any) -> None:
    """Collective: rank 0's metrics in place of each rank's own, which may hold its own timings or random numbers."""
    shared = group.share("the metrics", metrics)
    if shared is not metrics and isinstance(metrics, dict):
        metrics.clear()
        metrics.update(shared)


class Evaluation:
    """It is also the loader that Trainer's loop reads."""

    def __init__(self, trainer: Any, job: Job, loader: Any, keeps_outputs: bool) -> None:
        self._trainer, self._job, self._group, args = trainer, job, job.group, trainer.args
        self._source, self._indices = rows.for_evaluation(trainer, loader, job.group)
        self._session, self._labels = session.of(trainer), inside.label_kind(trainer)
        self._included = list(args.include_for_metrics)
        self._by_batch = args.batch_eval_metrics and trainer.compute_metrics is not None
        self._keeps_outputs = keeps_outputs or not args.batch_eval_metrics
        self._talks = job.group.size > 1 and (self._session.talks or session.may_talk(trainer))
        self._seen_talking = self._standing_in = False
        self._turn = 0
        self._own: deque[Record] = deque()
        self._all: list[Record] = []
        self._unscored: Record | None = None
        self._metrics: Any = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._source.loader, name)

    def __len__(self) -> int:
        if (length := self._source.length()) is None:
            raise TypeError("the evaluation data has no length")
        return length

    def run(self, loop: Callable[["Evaluation"], Any], prefix: str) -> EvalLoopOutput:
        trainer = self._trainer
        with Hooks() as hooks:
            hooks.around(trainer, "prediction_step", self._predict)
            hooks.around(trainer, contract.COUNT_ITEMS, self._count)
            hooks.set(trainer.args, "include_for_metrics", [])
            hooks.set(trainer.args, "average_tokens_across_devices", False)
            extras = loop(self).metrics
        self._job.position.mark("compute_metrics")
        outputs = self._join() if self._keeps_outputs else {}
        scored = outputs.get("predictions") is not None and outputs.get("label_ids") is not None
        if self._by_batch:
            self._score(last=True)
        elif trainer.compute_metrics is not None and scored:
            self._metrics = trainer.compute_metrics(self._prediction(outputs))
        metrics = dict(denumpify_detensorize(self._metrics or {}))
        if (loss := self._mean_loss()) is not None:
            metrics[f"{prefix}_loss"] = loss
        named = {key: value for key, value in metrics.items() if key.startswith(f"{prefix}_")} | extras
        named |= {f"{prefix}_{key}": value for key, value in metrics.items() if key not in named}
        count = sum(record["rows"] for record in self._all)
        return EvalLoopOutput(outputs.get("predictions"), outputs.get("label_ids"), named, count)

    # Reading. Ranks meet between rounds; a round is the whole evaluation unless something needs them sooner.

    def __iter__(self) -> Iterator[Any]:
        source, group, job = self._source, self._group, self._job
        job.position.mark("evaluation")
        stream, probed = source.open(), False
        while True:
            size = self._round_size()
            if size is None:
                own: Any = stream
            else:
                own = source.deal(group, list(islice(stream, size * (group.size if source.dispatched else 1))))
                counts = self._agree(len(own))
                if not any(counts):
                    return
                if self._talks and not all(counts):
                    stand_in = group.share("a stand-in batch", own[0] if own else None, counts.index(max(counts)))
                    self._standing_in, own = not own, own or [stand_in]
            for batch in own:
                job.check()
                if job.preempted and not self._talks:
                    break
                yield batch
            self._standing_in = False
            if size is None:
                group.meet("the end of evaluation")  # has no timeout, so a longer shard may take its time
                self._agree(0)
                return
            if self._talks and not probed:
                self._talks, probed = any(group.exchange("the first evaluation batch", self._seen_talking)), True
            if self._by_batch:
                self._gather()

    def _round_size(self) -> int | None:
        if self._talks:
            return 1
        if self._by_batch:
            return int(self._trainer.args.eval_accumulation_steps or _METRIC_ROUND_BATCHES)
        return _ROUND_BATCHES if self._source.dispatched else None

    def _agree(self, count: int) -> list[int]:
        answers = self._group.exchange("evaluation", [count, self._job.preempted])
        if any(preempted for _, preempted in answers):
            raise Preempted
        counts = [count for count, _ in answers]
        if not any(counts):
            self._gather()
        return counts

    # One batch.

    def _count(self, original: Callable[..., Any], samples: list[Any], device: Any) -> Any:
        """Some versions of Trainer count a causal model's first label too, which would make its mean too small."""
        count, exact = original(samples, device), batches.targets(samples[0], self._labels)
        return count if count is None or exact is None else torch.tensor(max(exact, 1), device=device)

    def _predict(self, original: Callable[..., Any], model: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
        def attempt(limit: int | None) -> list[Record]:
            records = []
            for piece in batches.split(batch, limit):
                before = self._group.collectives_started()
                records.append(self._record(piece, *original(model, piece, *args, **kwargs)))
                self._seen_talking |= self._group.collectives_started() != before
                if self._seen_talking and piece is not batch:
                    raise torch.OutOfMemoryError("the whole batch did not fit")
            return records

        records, self._session.eval_rows = memory.run_in_pieces(
            *(self._trainer, self._job, "eval", batch, self._session.eval_rows, attempt),
            refusal=lambda size: memory.refusal(self._trainer, self._seen_talking),
        )
        if not self._standing_in:
            self._own.extend(records)
            self._turn += 1
            every = self._trainer.args.eval_accumulation_steps
            if every and self._turn % every == 0:
                for record in reversed(self._own):
                    if record.get("on_cpu"):
                        break
                    record.update(map_leaves(_to_cpu, record), on_cpu=True)
        return None, None, None

    def _record(self, batch: Any, loss: Any, logits: Any, labels: Any) -> Record:
        trainer = self._trainer
        if logits is not None and trainer.preprocess_logits_for_metrics is not None:
            logits = trainer.preprocess_logits_for_metrics(logits, labels)
        inputs = None
        if "inputs" in self._included:
            inputs = dict(batch) if self._by_batch else batch[getattr(trainer.model, "main_input_name", "input_ids")]
        count, weight = batches.rows(batch), batches.targets(batch, self._labels)
        return {
            "place": self._turn * self._group.size + self._group.rank,
            "rows": count,
            "weight": max(count, 1) if weight is None else weight,
            "loss": None if loss is None else loss.detach().mean(),
            "predictions": logits,
            "label_ids": labels,
            "inputs": inputs,
        }

    # Putting the results together.

    def _gather(self) -> None:
        """Collective: move all ranks' new records to all ranks, a bounded amount at a time."""
        arrived: list[Record] = []
        more = True
        while more:
            part, size = [], 0
            while self._own and size < _GATHER_BYTES:
                part.append(self._own.popleft())
                part[-1]["loss"] = None if part[-1]["loss"] is None else float(part[-1]["loss"])
                size += _bytes_in(part[-1])
            answers = self._group.exchange("the results of evaluation", [part, bool(self._own)])
            answers[self._group.rank][0] = map_leaves(_to_cpu, part)  # keeps the model's own container types
            arrived += [record for records, _ in answers for record in records]
            more = any(left for _, left in answers)
        for record in sorted(arrived, key=lambda record: record["place"]):
            if self._by_batch and record["predictions"] is not None and record["label_ids"] is not None:
                self._score(last=False)
                self._unscored = dict(record)
            self._all.append(record if self._keeps_outputs else record | dict.fromkeys(_OUTPUTS))

    def _score(self, last: bool) -> None:
        """One batch is held back, since compute_metrics must be told which is the last."""
        if record := self._unscored:
            outputs = {name: record[name] for name in _OUTPUTS} | {"losses": _losses(record)}
            device = self._trainer.args.device
            outputs = map_leaves(lambda leaf: leaf.to(device) if torch.is_tensor(leaf) else leaf, outputs)
            self._metrics = self._trainer.compute_metrics(self._prediction(outputs), compute_result=last)

    def _prediction(self, outputs: dict[str, Any]) -> EvalPrediction:
        losses = outputs["losses"] if "loss" in self._included else None
        return EvalPrediction(outputs["predictions"], outputs["label_ids"], outputs["inputs"], losses)

    def _join(self) -> dict[str, Any]:
        """Each output over all rows, in the data set's order, as arrays."""
        indices, total = self._indices, sum(record["rows"] for record in self._all)
        shuffled = indices is not None and len(indices) == total and indices != sorted(indices)
        order = np.argsort(indices, kind="stable") if shuffled and indices else None

        def finish(leaf: Any) -> Any:
            array = _to_array(leaf)
            return (
                array[order] if order is not None and isinstance(array, np.ndarray) and len(array) == total else array
            )

        outputs: dict[str, Any] = {}
        for name in (*_OUTPUTS, "losses"):
            parts = [_losses(record) if name == "losses" else record.pop(name) for record in self._all]
            parts = [part for part in parts if part is not None]
            if not parts:
                outputs[name] = None
            elif self._trainer.args.eval_do_concat_batches:
                outputs[name] = map_leaves(finish, concatenate(parts, batches.IGNORED_LABEL))
            else:
                outputs[name] = map_leaves(_to_array, parts)
        return outputs

    def _mean_loss(self) -> float | None:
        pairs = [(record["loss"], record["weight"]) for record in self._all if record["loss"] is not None]
        if not pairs:
            return None
        pairs = [pair for pair in pairs if pair[1]]
        finite = [pair for pair in pairs if math.isfinite(pair[0])]
        if finite and len(finite) < len(pairs) and self._trainer.args.logging_nan_inf_filter:
            say_once(
                "Batches with a NaN or infinite loss are left out of the evaluation loss (logging_nan_inf_filter)."
            )
            pairs = finite
        return float(sum(loss * weight for loss, weight in pairs) / sum(w for _, w in pairs)) if pairs else math.nan


def _losses(record: Record) -> torch.Tensor | None:
    return None if record["loss"] is None else torch.full([record["rows"]], record["loss"])


def _to_cpu(leaf: Any) -> Any:
    return leaf.detach().cpu() if torch.is_tensor(leaf) else leaf


def _to_array(leaf: Any) -> Any:
    if not torch.is_tensor(leaf):
        return leaf
    return (leaf.float() if leaf.dtype == torch.bfloat16 else leaf).numpy()


def _bytes_in(record: Record) -> int:
    sizes: list[int] = []
    map_leaves(lambda leaf: sizes.append(getattr(leaf, "nbytes", 0)), record)
    return sum(sizes)
