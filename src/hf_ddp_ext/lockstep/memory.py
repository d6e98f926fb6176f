"""Running out of memory: recognising it, choosing a smaller piece, and saying what to do."""

import gc
from collections.abc import Callable
from typing import Any

import torch
from accelerate.utils.memory import clear_device_cache, should_reduce_batch_size
from torch.nn.modules.batchnorm import _BatchNorm

from hf_ddp_ext.bridge import trainer as inside
from hf_ddp_ext.lockstep import batches
from hf_ddp_ext.log import logger, say_once
from hf_ddp_ext.watch.job import Job

_KNOWN_HEADS = (
    *("ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering", "ForImageClassification"),
    *("ForCausalLM", "ForMaskedLM", "LMHeadModel", "ForConditionalGeneration"),
)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or bool(should_reduce_batch_size(error))


def why_rows_may_interact(trainer: Any) -> str | None:
    """None if the loss is known to be a sum over rows, so that batches can be split or merged freely."""
    model = trainer.model.get_base_model() if hasattr(trainer.model, "get_base_model") else trainer.model
    if any(isinstance(module, _BatchNorm) for module in model.modules()):
        return "The model has BatchNorm, whose statistics depend on the batch, so this changes the loss."
    known = type(model).__module__.startswith("transformers.models.") and type(model).__name__.endswith(_KNOWN_HEADS)
    custom = trainer.compute_loss_func or inside.overrides(trainer, "compute_loss") or not inside.stock_step(trainer)
    if custom or not known or getattr(model.config, "output_router_logits", False):
        return "If rows affect each other in your loss (in-batch negatives, for one), this changes the loss."
    return None


def run_in_pieces(
    trainer: Any,
    job: Job,
    stage: str,
    batch: Any,
    limit: int | None,
    attempt: Callable[[int | None], Any],
    refusal: Callable[[int], str | None],
) -> tuple[Any, int | None]:
    """Call `attempt` with ever smaller row limits until it fits. Returns its result and that limit.

    `stage` is "train" or "eval". `refusal` gives the reason, if any, why pieces of that size may not be split.
    """
    while True:
        try:
            return attempt(limit), limit
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            size = min(batches.rows(batch), limit or batches.rows(batch))
            if reason := "Not even one example fits." if size <= 1 else refusal(size):
                raise _explained(error, trainer, job, stage, batch, reason) from error
        # Outside the handler, whose traceback holds on to the activations.
        gc.collect()
        clear_device_cache()
        limit = (size + 1) // 2
        logger.warning(
            f"Rank {job.rank} ran out of memory in {job.position.phase} at step {job.position.step or 0}; it goes on "
            f"in pieces of {limit} rows, with the same global batch."
        )
        if stage == "train" and (caveat := why_rows_may_interact(trainer)):
            say_once(f"A batch is being split to fit in memory. {caveat}")


def refusal(trainer: Any, talks: bool) -> str | None:
    if not trainer.args.auto_find_batch_size:
        return "With auto_find_batch_size=True the batch would be split and repeated."
    if talks:
        return "The batch cannot be split on one rank, because the model or the loss talks to other ranks."
    return None


def _explained(error: BaseException, trainer: Any, job: Job, stage: str, batch: Any, reason: str) -> BaseException:
    setting = f"per_device_{stage}_batch_size"
    also = "raise gradient_accumulation_steps to match, use gradient checkpointing or bf16"
    also = also if stage == "train" else "set eval_accumulation_steps"
    message = (
        f"Rank {job.rank} ran out of memory at step {job.position.step or 0}, on a batch of shape "
        f"{batches.shape(batch)}. {reason} Try: lower {setting} (now {getattr(trainer.args, setting)}), {also}, or "
        f"shorten the inputs. The allocator said: {str(error).strip()[:300]}"
    )
    try:
        return type(error)(message)
    except TypeError:
        return torch.OutOfMemoryError(message)
