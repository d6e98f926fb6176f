"""The patch table: the methods that are replaced on a Trainer or its parts, in the order in which a run meets them.

Entry points are wrapped once, on the class, and call straight through for a trainer without `DDPCallback`. All other
patches are put on one trainer for the length of their scope, outside any subclass's overrides, and then taken off.
A patch that lasts for a single call, such as those on the DDP wrapper in `compat/ddp.py`, is made where it is needed.
"""

import functools
from collections.abc import Callable
from enum import Enum
from operator import attrgetter
from typing import NamedTuple

from transformers import Trainer

from hf_ddp_ext.patching import Patcher
from hf_ddp_ext.trainer.strategies import Strategy


class Scope(Enum):
    """How long a patch stays, and the object whose methods are its handlers."""

    ENTRY = "for good: calls.py and search.py, wired in callback.py"
    PUSH = "for good, also on trainers without the callback: calls.py"
    VALUES = "while a trial's values are applied: trial_arguments.TrialValues"
    TRIAL = "one trial: search_trial.TrainerTrial"
    TRAIN = "one train(): training.Training"
    LOOP = "one training loop: training.TrainingLoop"
    DECISIONS = "one training loop: decisions.Decisions"
    SET_UP = "until on_train_begin: training.TrainingLoop"
    ALONE = "until on_train_begin, in a parallel trial on one rank: training.TrainingLoop"
    LOADER = "while a loader is built: compat/loaders.py"
    MERGING = "while a parallel trial's loader is built: merging.Merging"
    SCHEDULED = "one evaluation that Trainer has scheduled: decisions.Decisions"
    STEPS = "one training loop whose batches we manage: training.TrainingLoop"
    OWN_LOSS = "one batch whose loss is the user's, and gets a count: step._MicroStep"
    CHECKPOINT = "one checkpoint: checkpoints.CheckpointWriter"
    METRICS = "one evaluate() or predict(): evaluation.SharedMetrics"
    EVALUATION = "one evaluation loop: evaluation.Evaluation"


class Patch(NamedTuple):
    """One replaced method. Its handler is called with the original method first."""

    scope: Scope
    target: str
    """The method's path from the trainer."""
    handler: str
    strategies: frozenset[str]
    reason: str


_PLAIN = frozenset({"single", "ddp"})
_MANAGED = _PLAIN | {"fsdp2", "deepspeed"}
_ALL = _MANAGED | {"stock"}

# fmt: off
PATCHES = (
    Patch(Scope.ENTRY, "hyperparameter_search", "search", _ALL, "Stock's search hangs when a trial is pruned."),
    Patch(Scope.ENTRY, "train", "train", _ALL, "A callback can neither see its trainer nor catch an exception."),
    Patch(Scope.ENTRY, "training_step", "training_step", _ALL, "Tells Trainer's backward pass from a subclass's."),
    Patch(Scope.ENTRY, "evaluate", "evaluate", _ALL, "A call on some ranks only must be named."),
    Patch(Scope.ENTRY, "predict", "predict", _ALL, "A call on some ranks only must be named."),
    Patch(Scope.ENTRY, "evaluation_loop", "evaluation_loop", _ALL, "Stock repeats rows, and averages them in."),
    Patch(Scope.ENTRY, "save_model", "save_model", _ALL, "A sharded model saved on some ranks only must be named."),
    Patch(Scope.PUSH, "push_to_hub", "push", _ALL, "Stock would upload reports, studies and paused states."),
    Patch(Scope.PUSH, "_push_from_checkpoint", "push", _ALL, "The same, during training."),

    Patch(Scope.VALUES, "call_model_init", "build_model", _ALL, "The model must get the trial's values."),
    Patch(Scope.TRIAL, "_hp_search_setup", "set_up", _ALL, "The values are applied already, without truncation."),
    Patch(Scope.TRIAL, "_report_to_hp_search", "report", _ALL, "All ranks must prune together."),
    Patch(Scope.TRIAL, "_determine_best_metric", "keep_best", _ALL, "The best evaluation may be the score."),
    Patch(Scope.TRIAL, "callback_handler.call_event", "on_event", _ALL, "Names the run, and scores it before its end."),

    Patch(Scope.TRAIN, "_load_from_checkpoint", "load_weights", _PLAIN, "Stock loses some trained weights."),
    Patch(Scope.TRAIN, "_inner_training_loop", "loop", _ALL, "All ranks must start again together when out of memory."),
    Patch(Scope.LOOP, "callback_handler.call_event", "on_event", _ALL, "Tracks the position, epochs and stops."),
    Patch(Scope.DECISIONS, "_maybe_log_save_evaluate", "after_step", _ALL, "Ranks must agree on what to do next."),
    Patch(Scope.DECISIONS, "log", "log", _ALL, "A callback may ask for more in on_log."),
    Patch(Scope.DECISIONS, "_evaluate", "evaluate", _ALL, "SIGTERM may cut it short; callbacks may ask for more."),
    Patch(Scope.LOOP, "_determine_best_metric", "save_best", _ALL, "Stock may load other weights than the best."),
    Patch(Scope.LOOP, "_save_checkpoint", "save_checkpoint", _ALL, "A checkpoint must be whole or absent."),
    Patch(Scope.LOOP, "_load_best_model", "load_best_model", _PLAIN, "Ranks may not share a disk."),
    Patch(Scope.SCHEDULED, "evaluate", "share_metrics", _ALL, "A subclass may add metrics that differ by rank."),
    Patch(Scope.SET_UP, "get_train_dataloader", "build_loader", _ALL, "Ranks may have different amounts of data."),
    Patch(Scope.ALONE, "accelerator.prepare_model", "prepare_model", _PLAIN, "One rank needs no DDP wrapper."),
    Patch(Scope.LOADER, "accelerator.prepare_data_loader", "prepare", _MANAGED, "accelerate hides the whole stream."),
    Patch(Scope.MERGING, "_get_train_sampler", "sampler", _MANAGED, "Length groups must not depend on the group size."),
    Patch(Scope.STEPS, "set_initial_training_values", "plan", _MANAGED, "An epoch ends when no rank has a batch."),
    Patch(Scope.STEPS, "_load_rng_state", "load_rng_state", _MANAGED, "It must wait until the loader is in place."),
    Patch(Scope.STEPS, "get_batch_samples", "next_batches", _MANAGED, "Ranks must know each other's batch sizes."),
    Patch(Scope.STEPS, "training_step", "training_step", _MANAGED, "Weights each batch by its share of the step."),
    Patch(Scope.OWN_LOSS, "compute_loss", "compute_loss", _MANAGED, "It may divide by the accumulation steps itself."),
    Patch(Scope.STEPS, "floating_point_ops", "count_flops", _MANAGED, "A subclass must not see a slot with no batch."),

    Patch(Scope.CHECKPOINT, "save_model", "write_and_wait", _MANAGED, "Writes into the hidden folder."),
    Patch(Scope.CHECKPOINT, "_save", "write_weights", _PLAIN, "Stock cannot save a plain module's tied weights."),
    Patch(Scope.CHECKPOINT, "_save_optimizer_and_scheduler", "write", _MANAGED, "Writes into the hidden folder."),
    Patch(Scope.CHECKPOINT, "_save_scaler", "write", _MANAGED, "Writes into the hidden folder."),
    Patch(Scope.CHECKPOINT, "_save_rng_state", "write_and_wait", _MANAGED, "Writes into the hidden folder."),
    Patch(Scope.CHECKPOINT, "state.save_to_json", "commit", _MANAGED, "Gives the hidden folder its real name."),

    Patch(Scope.METRICS, "evaluation_loop", "evaluation_loop", _ALL, "Finds the metrics, a subclass's included."),
    Patch(Scope.METRICS, "log", "publish", _ALL, "Callbacks must see rank 0's metrics and timings."),
    Patch(Scope.METRICS, "callback_handler.on_predict", "publish", _ALL, "The same, for predict()."),
    Patch(Scope.EVALUATION, "prediction_step", "predict", _MANAGED, "Keeps the outputs, and counts each row once."),
    Patch(Scope.EVALUATION, "_get_num_items_in_batch", "count", _MANAGED, "The loss must be the batch's own mean."),
)
# fmt: on


def apply(scope: Scope, handlers: object, strategy: Strategy, patcher: Patcher) -> None:
    """Put a scope's patches on the strategy's trainer until `patcher` closes."""
    for patch in PATCHES:
        if patch.scope is scope and strategy.kind in patch.strategies:
            path, _, method = patch.target.rpartition(".")
            owner = attrgetter(path)(strategy.trainer) if path else strategy.trainer
            patcher.wrap(owner, method, getattr(handlers, patch.handler))


def wrap_entry_points(handlers: object, applies: Callable[[Trainer], bool]) -> None:
    """Wrap Trainer's entry points. Each handler gets the trainer, then the stock method, then the call's arguments."""

    def wrap(patch: Patch) -> Callable[..., object]:
        method, handler = getattr(Trainer, patch.target), getattr(handlers, patch.handler)

        @functools.wraps(method)
        def entry(self: Trainer, *args: object, **kwargs: object) -> object:
            if patch.scope is Scope.ENTRY and not applies(self):
                return method(self, *args, **kwargs)
            return handler(self, functools.partial(method, self), *args, **kwargs)

        return entry

    for patch in PATCHES:
        if patch.scope in (Scope.ENTRY, Scope.PUSH):
            setattr(Trainer, patch.target, wrap(patch))
