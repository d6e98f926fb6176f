"""Running out of memory: recognising it, running a batch in smaller pieces, and saying what to do."""

import gc
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

import torch
from accelerate.utils.memory import clear_device_cache, should_reduce_batch_size

from hf_ddp_ext.distributed import compat
from hf_ddp_ext.errors import RankFailure
from hf_ddp_ext.log import logger, say_once
from hf_ddp_ext.monitor.job import Job
from hf_ddp_ext.trainer import models
from hf_ddp_ext.trainer.data import batches
from hf_ddp_ext.trainer.data.batches import BatchMeter, MicroBatch
from hf_ddp_ext.trainer.session import TrainerSession
from hf_ddp_ext.trainer.strategies import Strategy

T = TypeVar("T")
_FINAL = "hf_ddp_ext_is_final"
_RUNS_COLLECTIVES = "The batch cannot be split on one rank, because the model or the loss talks to other ranks."


def is_out_of_memory(error: BaseException) -> bool:
    """Tell whether this very rank has run out of memory."""
    own = not isinstance(error, RankFailure)
    return own and (isinstance(error, torch.OutOfMemoryError | MemoryError) or bool(should_reduce_batch_size(error)))


def may_restart(error: BaseException) -> bool:
    """Tell whether starting training again with a smaller batch size, as stock does, might help."""
    return is_out_of_memory(error) and not hasattr(error, _FINAL)


class Splitter:
    """Runs batches in pieces that fit into this rank's memory. `stage` is "train" or "eval"."""

    def __init__(self, strategy: Strategy, job: Job, meter: BatchMeter, stage: str, merged_from: int | None = None):
        self._strategy = strategy
        self._job = job
        self._meter = meter
        self._stage = stage
        self._trainer = strategy.trainer
        self._session = TrainerSession.of(strategy.trainer)
        self._merged_from = merged_from

    def run(self, batch: MicroBatch, attempt: Callable[[int | None, bool], T]) -> T:
        """Call `attempt(limit, is_repeat)` with ever smaller row limits until it fits, and remember the limit."""
        limit = self._session.most_rows.get(self._stage)
        is_repeat = False
        while True:
            size = min(batch.rows, limit or batch.rows)
            before = self._job.group.collectives_started()
            try:
                result = attempt(limit, is_repeat)
            except compat.CollectiveRefused:
                self._session.runs_collectives = True
                error = torch.OutOfMemoryError("The whole batch did not fit.")
                raise self._explained(error, batch, _RUNS_COLLECTIVES) from None
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if reason := self._refusal(batch, size, before):
                    raise self._explained(error, batch, reason) from error
            else:
                self._session.most_rows[self._stage] = limit
                return result
            # This is outside the handler, whose traceback holds on to the activations.
            gc.collect()
            clear_device_cache()
            limit = (size + 1) // 2
            is_repeat = True
            self._announce(limit)

    def guard(self, is_piece: bool) -> AbstractContextManager[None]:
        """A piece's collective would meet the other ranks' whole batches, so it must not leave this rank."""
        unknown = is_piece and self._session.runs_collectives is None and self._job.group.size > 1
        return compat.refusing_collectives() if unknown else nullcontext()

    def _refusal(self, batch: MicroBatch, size: int, collectives_before: int) -> str | None:
        if size <= 1:
            return "Not even one example fits."
        # Undoing our own merge needs no permission.
        if not self._trainer.args.auto_find_batch_size and size <= (self._merged_from or size):
            return "With auto_find_batch_size=True the batch would be split and repeated."
        if self._strategy.has_sent_gradients:
            return "It happened while the gradients were being summed."
        started = self._job.group.collectives_started() != collectives_before
        if self._strategy.is_sharded or self._session.runs_collectives or started:
            return _RUNS_COLLECTIVES
        if not self._meter.can_split(batch):
            return "The batch cannot be split, because it does not have one row for each example."
        return None

    def _announce(self, limit: int) -> None:
        position = self._job.position
        logger.warning(
            f"Rank {self._job.rank} ran out of memory in {position.phase} at step {position.step or 0}; it goes on "
            f"in pieces of {limit} rows, with the same global batch."
        )
        if self._stage == "train" and (caveat := models.why_rows_may_interact(self._trainer)):
            say_once(f"A batch is being split to fit in memory. {caveat}")

    def _explained(self, error: BaseException, batch: MicroBatch, reason: str) -> BaseException:
        setting = f"per_device_{self._stage}_batch_size"
        job = self._job
        also = "raise gradient_accumulation_steps to match, use gradient checkpointing or bf16"
        also = also if self._stage == "train" else "set eval_accumulation_steps"
        message = (
            f"Rank {job.rank} ran out of memory at step {job.position.step or 0}, on a batch of shape "
            f"{batches.describe(batch.data)}. {reason} Try: lower {setting} (now "
            f"{getattr(self._trainer.args, setting)}), {also}, or shorten the inputs. The allocator said: "
            f"{str(error).strip()[:300]}"
        )
        try:
            explained = type(error)(message)
        except TypeError:
            explained = torch.OutOfMemoryError(message)
        if self._stage == "eval" or reason.startswith("Not even"):
            setattr(explained, _FINAL, True)
        return explained
