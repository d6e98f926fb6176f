"""One trial, as each rank of its group runs it."""

import gc
import os
import socket
import weakref
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import optuna
import torch
from accelerate.utils.memory import clear_device_cache
from transformers import TrainerControl
from transformers.trainer_utils import HPSearchBackend, default_compute_objective, default_hp_space_optuna

from hf_ddp_ext.bridge import contract
from hf_ddp_ext.bridge import trainer as inside
from hf_ddp_ext.bridge.hooks import Hooks
from hf_ddp_ext.lockstep import checkpoints, session
from hf_ddp_ext.log import logger, say_once
from hf_ddp_ext.search import values
from hf_ddp_ext.search.options import Options
from hf_ddp_ext.search.shared_trial import SharedTrial
from hf_ddp_ext.watch.job import Job
from hf_ddp_ext.watch.report import Report
from hf_ddp_ext.watch.signals import Preempted

# Stock's default objective would add these to the score.
_BOOKKEEPING = ("_model_preparation_time", "_jit_compilation_time", "num_input_tokens_seen", "_delta")
_HIGHER_IS_BETTER = (
    *("acc", "f1", "precision", "recall", "auc", "bleu", "rouge", "meteor", "exact_match", "matthews", "mcc"),
    *("pearson", "spearman", "ndcg", "mrr", "iou", "r2"),
)


class _PrunedTogether(optuna.TrialPruned):
    """Raised on all ranks at the same step, so that nobody has to be freed."""


class Trial:
    def __init__(self, trainer: Any, job: Job, options: Options, shared: SharedTrial, order: dict[str, Any]) -> None:
        self._trainer, self._job, self._options, self._shared, self._order = trainer, job, options, shared, order
        self._leads = job.group.rank == 0
        self._name: str | None = None
        self._loggers_open = False
        self._last: dict[str, Any] | None = None
        self._best: dict[str, Any] | None = None
        self.error: BaseException | None = None
        """What this rank raised, if that ends the search."""

    def run(self) -> dict[str, Any]:
        """Collective within the group, and safe whatever fails where. Returns the outcome for the director."""
        job, trainer = self._job, self._trainer
        job.position.trial, job.position.step = self._shared.number, None
        session.reset(trainer, fold=job.size // job.group.size)
        with Hooks() as hooks:
            try:
                outcome = self._attempt(hooks)
                job.group.meet("the end of a trial")  # until all are here, any rank may still fail
            except (Exception, KeyboardInterrupt) as error:
                outcome = self._failed(error)
            if self._loggers_open:
                self._close_loggers_after_failure()
        free_model(trainer, always_collect=self._options.gc_after_trial)
        job.position.trial = job.position.step = None
        job.position.mark("the search, between trials")
        return outcome | {"metrics": outcome.get("metrics") or self._last}

    def _attempt(self, hooks: Hooks) -> dict[str, Any]:
        trainer, job, shared = self._trainer, self._job, self._shared
        job.position.mark("hp_space")
        drawn = (self._options.hp_space or default_hp_space_optuna)(shared)
        if not hasattr(drawn, "items"):
            raise TypeError(f"hp_space must return a dict of training arguments, not {type(drawn).__name__}.")
        hooks.enter_context(values.applied(trainer, drawn))
        self._hook(hooks, drawn)
        try:
            trainer.train(resume_from_checkpoint=self._checkpoint(), trial=shared)
            metrics = self._scored_metrics() or self._evaluate_once()
        except _PrunedTogether:
            if self._loggers_open:
                trainer.callback_handler.on_train_end(trainer.args, trainer.state, trainer.control)
            return {"end": "pruned"}
        except Preempted:
            return {"end": "preempted", "why": "preempted (SIGTERM)"}
        best = trainer.args.load_best_model_at_end and trainer.state.best_model_checkpoint
        place = best and [os.path.relpath(best, trainer.args.output_dir), socket.gethostname(), job.rank]
        return {
            "end": "complete",
            "objective": self._objective(metrics),
            "metrics": metrics,
            "checkpoint": place or None,
        }

    def _hook(self, hooks: Hooks, drawn: dict[str, Any]) -> None:
        trainer = self._trainer
        trainer.control = TrainerControl()
        inside.isolate_loggers(trainer, hooks)
        hooks.set(trainer, "hp_search_backend", HPSearchBackend.OPTUNA)
        hooks.set(trainer, "hp_space", lambda trial: {})  # already applied, and Trainer would truncate the values
        hooks.set(trainer, "hp_name", self._trial_name)
        hooks.around(trainer, "call_model_init", lambda build, trial=None: self._build_model(build, drawn))
        hooks.around(trainer, contract.REPORT_TRIAL, self._report)
        hooks.after(trainer, contract.PICK_BEST, self._keep_best)
        hooks.around(trainer.callback_handler, "call_event", self._event)
        if self._job.group.size < self._job.size:
            trainer.args.save_on_each_node = False  # a group need not have a local rank 0
        if not inside.why_not_plain(trainer):
            # Its accelerator is new, so there is nothing to free, and a full collection can outlast a trial.
            hooks.after(trainer, contract.SET_UP_TRIAL, lambda _: hooks.set(trainer.accelerator, "free_memory", tuple))

    def _build_model(self, build: Callable[[Any], Any], drawn: dict[str, Any]) -> Any:
        self._shared.names_read.clear()
        model = build(self._shared)
        known = values.argument_names(self._trainer.args)
        for name in drawn:
            if self._leads and name not in known and name not in self._shared.names_read:
                say_once(
                    f"hp_space returns {name!r}, which is not a training argument and is not used by model_init, so "
                    f"it changes nothing.{values.nearest(name, known)}"
                )
        return model

    def _trial_name(self, trial: Any) -> str:
        if self._name is None:
            self._name = self._options.hp_name(trial) if self._options.hp_name else f"run-{trial.number}"
            if self._leads:
                folders, strangers = self._order["folders"], self._order["strangers"]
                if self._name not in folders:  # an earlier study may have used the same folder
                    found = Path(self._trainer.args.output_dir, self._name).glob("checkpoint-*")
                    folders, strangers = [*folders, self._name], [*strangers, *map(checkpoints.stamp, found)]
                self._shared.note(folders=folders, strangers=strangers)
        return self._name

    def _checkpoint(self) -> str | None:
        """Where an interrupted attempt with these values had got to."""
        if not self._order["folders"]:
            return None
        folders = [os.path.join(self._trainer.args.output_dir, name) for name in self._order["folders"]]
        checkpoint, _ = checkpoints.latest(self._job.group, folders, self._can_resume_from)
        if checkpoint and self._leads:
            logger.info(f"Trial {self._shared.number} goes on from {checkpoint}.")
            for step, value in self._order["reported"].items():
                if int(step) <= (checkpoints.step_of(checkpoint) or 0):
                    self._shared.report(value, int(step))
        return checkpoint

    def _can_resume_from(self, checkpoint: Path) -> bool:
        """Without the optimizer, as after save_only_model, going on would not give the same weights."""
        has_optimizer = any(checkpoint.glob("optimizer*")) or any(checkpoint.glob("global_step*"))
        return has_optimizer and checkpoints.stamp(checkpoint) not in self._order["strangers"]

    def _event(self, original: Callable[..., Any], event: str, args: Any, *rest: Any, **kwargs: Any) -> Any:
        if event == "on_train_begin":
            self._loggers_open = True
            args.run_name = "-".join(filter(None, [args.run_name, self._name]))
        elif event == "on_train_end":
            if not self._scored_metrics():
                self._evaluate_once()  # after this event it would open a second run in each logger
            self._loggers_open = False
        return original(event, args, *rest, **kwargs)

    def _evaluate_once(self) -> dict[str, Any]:
        self._last = dict(self._trainer.evaluate())
        return self._last

    def _report(self, original: Any, trial: Any, step: int, metrics: dict[str, Any]) -> None:
        self._last = dict(metrics)
        self._trainer.objective = objective = self._objective(metrics)
        if not self._order["several_objectives"]:
            group = self._job.group
            prune = self._leads and self._shared.report_and_judge(objective, step)
            if group.share("the pruner's verdict", prune):
                raise _PrunedTogether

    def _keep_best(self, is_best: bool) -> None:
        if is_best and self._trainer.args.load_best_model_at_end:
            self._best, state = self._last, self._trainer.state
            state.best_global_step = state.global_step  # transformers 4 leaves it unset for save_strategy="best"
            self._trainer.control.should_save = True  # the score must belong to weights that exist

    def _scored_metrics(self) -> dict[str, Any] | None:
        """The best evaluation if the best model is kept, else the last. They may date from before a resume."""
        args, state = self._trainer.args, self._trainer.state
        best = args.load_best_model_at_end and state.best_global_step is not None
        if known := self._best if best else self._last:
            return known
        logged = [entry for entry in state.log_history if any(name.startswith("eval_") for name in entry)]
        step = state.best_global_step if best else max((entry["step"] for entry in logged), default=None)
        found = {name: value for entry in logged if entry["step"] == step for name, value in entry.items()}
        found.pop("step", None)
        return found or self._last

    def _objective(self, metrics: dict[str, Any]) -> Any:
        if self._options.compute_objective:
            value = self._options.compute_objective(dict(metrics))
        else:
            metrics = {name: value for name, value in metrics.items() if not name.endswith(_BOOKKEEPING)}
            self._check_direction(metrics)
            value = default_compute_objective(metrics)
        try:
            return [float(each) for each in value] if self._order["several_objectives"] else float(_only(value))
        except (TypeError, ValueError):
            raise TypeError(
                f"The objective must be one number for each direction, not {value!r}. Check compute_objective; the "
                f"metrics are {', '.join(metrics)}."
            ) from None

    def _check_direction(self, metrics: dict[str, Any]) -> None:
        rising = [name for name in metrics if any(word in name.lower() for word in _HIGHER_IS_BETTER)]
        scored = [name for name in metrics if name != "epoch" and not name.endswith(("_runtime", "_per_second"))]
        if self._leads and rising and not self._order["maximizes"]:
            say_once(
                f"The default objective is the sum of the metrics, and this search will minimize it, although higher "
                f"is better for {rising[0]}. Pass direction='maximize', or compute_objective."
            )
        elif self._leads and scored == ["eval_loss"] and self._order["maximizes"]:
            say_once("This search will maximize eval_loss. Pass direction='minimize', or compute_objective.")

    def _failed(self, error: BaseException) -> dict[str, Any]:
        job = self._job
        pruned, caught = isinstance(error, optuna.TrialPruned), isinstance(error, self._options.catch)
        report = job.fail(error, "pruned" if pruned else "caught" if caught and _device_works() else "raise")
        job.group.recover()
        if report.verdict == "raise":
            self.error = error
        return {"end": "pruned"} if report.verdict == "pruned" else failure_outcome(report)

    def _close_loggers_after_failure(self) -> None:
        trainer = self._trainer
        with Hooks() as hooks:
            for callback in list(trainer.callback_handler.callbacks):
                hooks.set(trainer.callback_handler, "callbacks", [callback])
                try:
                    type(trainer.callback_handler).call_event(
                        trainer.callback_handler, "on_train_end", trainer.args, trainer.state, trainer.control
                    )
                except Exception as error:
                    logger.warning(f"{type(callback).__name__}.on_train_end failed after a failed trial: {error!r}")


def failure_outcome(report: Report) -> dict[str, Any]:
    return {"end": "failed", "report": asdict(report)}


def free_model(trainer: Any, always_collect: bool = False) -> None:
    """Collect garbage only if a cycle keeps something alive: with transformers loaded it takes 0.2 s."""
    optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)
    parameter = None if trainer.model is None else next(trainer.model.parameters(), None)
    watched = [weakref.ref(each) for each in (trainer.model, optimizer, parameter) if each is not None]
    del optimizer, parameter
    inside.release_model(trainer)
    if always_collect or any(reference() is not None for reference in watched):
        gc.collect()
    clear_device_cache()


def _only(value: Any) -> Any:
    return value[0] if isinstance(value, list | tuple) and len(value) == 1 else value


def _device_works() -> bool:
    """After a device-side assert every CUDA call fails, and only a new process can go on."""
    try:
        if torch.cuda.is_initialized():
            torch.ones(1, device="cuda").add_(1)
    except torch.OutOfMemoryError:
        return True
    except RuntimeError:
        return False
    return True
