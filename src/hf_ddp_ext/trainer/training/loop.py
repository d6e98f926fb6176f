"""Our part in Trainer's training loop. The functions that take `original` have their rows in `patches.py`."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial

import torch
from torch import nn
from transformers import Trainer, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_utils import has_length

from hf_ddp_ext.errors import Preempted, SearchRefused
from hf_ddp_ext.log import say_once
from hf_ddp_ext.monitor.job import Job
from hf_ddp_ext.patching import Patcher
from hf_ddp_ext.trainer import models
from hf_ddp_ext.trainer.checkpoint import best_model, callback_state
from hf_ddp_ext.trainer.compat import contract, loaders
from hf_ddp_ext.trainer.compat import state as internals
from hf_ddp_ext.trainer.compat.contract import Feature
from hf_ddp_ext.trainer.data.batch_iterator import BatchIterator
from hf_ddp_ext.trainer.data.train_data import TrainData, is_presharded
from hf_ddp_ext.trainer.strategies import Strategy
from hf_ddp_ext.trainer.training import settings
from hf_ddp_ext.trainer.training.decisions import Decisions
from hf_ddp_ext.trainer.training.merging import Merging
from hf_ddp_ext.trainer.training.resuming import Resumption
from hf_ddp_ext.trainer.training.step import Step

_PHASE_AFTER = {
    "on_step_begin": "forward and backward",
    "on_substep_end": "forward and backward",
    "on_pre_optimizer_step": "the optimizer step",
    "on_optimizer_step": "the optimizer step",
    "on_prediction_step": "evaluation",
    "on_epoch_begin": "data loading",
}


class TrainingLoop:
    """The patches of one run of Trainer's loop, from building the loader to on_train_end."""

    def __init__(
        self,
        strategy: Strategy,
        job: Job,
        patcher: Patcher,
        checkpoint: str | None,
        trial: object,
        ignore_keys: list[str] | None,
    ) -> None:
        self._strategy = strategy
        self._job = job
        self._session = strategy.session
        trainer = strategy.trainer
        self._trainer = trainer
        self._patcher = patcher
        self._until_begin = patcher.enter_context(Patcher())
        returns_on_sigterm = internals.silence_jit_checkpoints(trainer, patcher) and not self._session.trial
        decisions = Decisions(strategy, job, returns_on_sigterm, trial, ignore_keys)
        self._decisions = decisions
        self._resumption = Resumption(strategy, job, decisions, checkpoint)
        self._batches: BatchIterator | None = None
        self._step: Step | None = None
        self._epochs: int | None = None
        self._is_finished = False
        self._loaded_best = False
        self._is_in_user_code = False
        self._is_stock = contract.is_stock(trainer, "_inner_training_loop", "_run_epoch")
        patcher.expect(trainer, "callback_handler.call_event", self.on_event)
        patcher.apply(trainer, "_save_checkpoint", self._resumption.save_checkpoint)
        patcher.apply(trainer, "_determine_best_metric", partial(_save_each_best, trainer))
        patcher.expect(trainer, "_maybe_log_save_evaluate", decisions.after_step)
        patcher.apply(trainer, "log", decisions.log)
        patcher.apply(trainer, "_evaluate", decisions.evaluate)
        if not strategy.is_sharded:
            patcher.apply(trainer, "_load_best_model", self.load_best_model)
        self._until_begin.expect(trainer, "get_train_dataloader", self.build_loader)

    def check_hooks(self) -> None:
        """Between steps: raise if Trainer has taken a step without calling all of our functions that belong to one."""
        if self._is_stock and self._trainer.state.global_step > (self._resumption.step or 0):
            contract.require_called(Feature.TRAINING, self._patcher.awaited | self._until_begin.awaited)

    # Setting up.

    def build_loader(self, original: Callable[..., loaders.Loader], *args: object, **kwargs: object) -> loaders.Loader:
        """This is the first thing that Trainer asks for once the model exists, and before it wraps the model."""
        if self._batches is not None:  # a subclass wants a loader of its own
            return original(*args, **kwargs)
        self._job.position.mark("building the data loader")
        loader = self._build_loader(partial(original, *args, **kwargs))
        self._job.position.mark("setting up the model and the optimizer")
        return loader

    def _build_loader(self, original: Callable[[], loaders.Loader]) -> loaders.Loader:
        trainer = self._trainer
        job = self._job
        strategy = self._strategy
        resumption = self._resumption
        strategy.before_wrapping(self._patcher)
        if job.group.size == 1 < job.size and not strategy.is_sharded:
            self._until_begin.apply(trainer, "accelerator.prepare_model", _prepare_without_ddp)
        resumption.read()
        if not strategy.manages_batches or models.own_batch_method(trainer):
            self._note_stock_batches()
            settings.compare(strategy, job, False, resumption.step)
            return original()
        merging = Merging(strategy, self._stands_in_for, self._patcher)
        with Patcher() as patcher:
            patcher.apply(trainer, "accelerator.prepare_data_loader", loaders.prepare)
            if merging.shards:
                strategy.follow_batch_settings(self._patcher)
                patcher.apply(trainer, "_get_train_sampler", merging.sampler)
            dataset = trainer.train_dataset
            is_empty = is_presharded(trainer) and has_length(dataset) and len(dataset) == 0
            prepared = [] if is_empty and not models.overrides(trainer, "get_train_dataloader") else original()
        is_split = loaders.sharing(prepared) is not loaders.Sharing.OWN and not is_presharded(trainer)
        settings.compare(strategy, job, is_split, resumption.step)
        data = TrainData(trainer, job, prepared, merging.shards, self._patcher)
        batches = BatchIterator(trainer, job, data)
        self._batches = batches
        self._step = Step(strategy, job, batches, merging.merged_from)
        self._may_begin_anew = trainer.args.ignore_data_skip
        resumption.follow(batches)
        self._until_begin.set(trainer.args, "ignore_data_skip", True)  # the iterator skips it, where stock would
        self._patcher.apply(trainer, "set_initial_training_values", self.plan)
        self._patcher.apply(trainer, "_load_rng_state", resumption.load_rng_state)
        self._patcher.expect(trainer, "get_batch_samples", self.next_batches)
        self._patcher.expect(trainer, "training_step", self.training_step)
        self._patcher.apply(trainer, "floating_point_ops", self.count_flops)
        return batches.view

    @property
    def _stands_in_for(self) -> int:
        return self._session.trial.stands_in_for if self._session.trial else 1

    def _why_stock_batches(self) -> str:
        own = f"{type(self._trainer).__name__}.{models.own_batch_method(self._trainer)}"
        return own if self._strategy.manages_batches else self._strategy.name

    def _note_stock_batches(self) -> None:
        trainer = self._trainer
        job = self._job
        cause = self._why_stock_batches()
        is_sharded_by_user = getattr(trainer.args, "ddp_presharded_data", False) and job.group.size > 1
        if is_sharded_by_user or self._stands_in_for > 1:
            name = "ddp_presharded_data" if is_sharded_by_user else "ranks_per_trial"
            raise ValueError(f"{name} cannot be used with {cause}, where batches are left to Trainer. Leave it out.")
        if job.rank == 0:
            say_once(
                f"With {cause}, ranks agree on decisions and searches, and hangs are reported. Uneven data, the loss "
                "scale and recovery from out-of-memory errors are left as in stock Trainer."
            )

    def plan(self, original: Callable[..., tuple[int, ...]], *args: object, **kwargs: object) -> tuple[object, ...]:
        """Give Trainer epochs that end only when they are told to."""
        batches = self._batches
        step = self._resumption.step
        accumulation = self._trainer.args.gradient_accumulation_steps
        assert batches is not None
        values = original(*args, **kwargs)
        if len(values) != len(internals.TrainingPlan._fields):
            raise contract.unsupported(["training: Trainer.set_initial_training_values returns something new"])
        plan = internals.TrainingPlan(*values)
        self._epochs = plan.epochs
        self._session.steps_per_epoch = plan.steps_per_epoch if self._trainer.args.max_steps <= 0 else None
        total = batches.total_steps(step) if step is not None and self._resumption.skips_data else plan.max_steps
        if batches.is_exact and self._may_begin_anew:  # an epoch that began anew has added no steps
            total = min(total, plan.max_steps)
        saved = self._resumption.saved
        has_stopped = saved is not None and "should_training_stop" in saved.pending
        self._is_finished = step is not None and (step >= total or has_stopped)
        is_counted = self._trainer.args.max_steps <= 0 or (batches.is_exact and step is None)
        batches.view.length = internals.ENDLESS_STEPS * accumulation
        return plan._replace(
            epochs=0 if self._is_finished else plan.epochs if is_counted else sys.maxsize,
            steps_per_epoch=internals.ENDLESS_STEPS,
            batches_per_epoch=batches.view.length,
            max_steps=total,
        )

    def _begin(self, state: TrainerState) -> None:
        trainer = self._trainer
        self._until_begin.close()
        if self._resumption.saved:
            self._resumption.load_state_dict(vars(self._resumption.saved))
        if self._batches is not None:
            if self._epochs is None:
                raise contract.unsupported(["training: Trainer no longer plans its steps as it did"])
            state.num_train_epochs = self._epochs
            trainer.callback_handler.train_dataloader = self._batches.data.prepared
            self._strategy.after_wrapping(self._patcher)

    def _follow_rungs(self) -> None:
        trial = self._session.trial
        rungs = trial.on_train_begin() if trial else None
        self._decisions.rungs = rungs
        if rungs is None:
            return
        if self._batches is None or self._step is None:
            raise SearchRefused(
                f"scheduler='halving' cannot be used with {self._why_stock_batches()}, where batches are left to "
                "Trainer, because a paused trial would not go on exactly where it was. Use a pruner."
            )
        rungs.begin(self._trainer, self._batches, self._decisions.trial, self._decisions.ignore_keys)
        self._step.cuts_by_length = rungs.may_cut_batches

    # Steps.

    def next_batches(self, original: object, iterator: object, num_batches: int, device: object) -> tuple[object, None]:
        assert self._batches is not None and self._step is not None
        self._job.position.mark("data loading")
        plan = self._batches.next_step()
        if plan is None and not self._trainer.state.global_step and not has_length(self._batches.data.prepared):
            raise ValueError(
                "The training data is a stream that has no batch on any rank, so nothing was trained. Check that it "
                "is not empty, and that an earlier training has not used it up."
            )
        if plan is None or self._resumption.stops_at_once:
            self._trainer.control.should_epoch_stop = True
            return [], None
        self._decisions.buffer_source = plan.first_busy
        return self._step.begin(plan, num_batches), None

    def training_step(
        self, original: Callable[..., torch.Tensor], model: nn.Module, *args: object, **kwargs: object
    ) -> torch.Tensor:
        step = self._step
        rungs = self._decisions.rungs
        assert step is not None
        if self._is_in_user_code or not step.slots_left:  # the call is not the loop's
            return original(model, *args, **kwargs)
        others = {name: value for name, value in kwargs.items() if name not in ("inputs", "num_items_in_batch")}
        with self._in_user_code():
            loss = step.run(lambda *ours: original(*ours, *args[2:], **others), model)
        if rungs:
            rungs.see(loss, bool(step.plan.labels))
        return loss

    def count_flops(self, original: Callable[..., float], inputs: object, *args: object, **kwargs: object) -> float:
        return 0 if self._step and inputs is self._step.empty else original(inputs, *args, **kwargs)

    @contextmanager
    def _in_user_code(self) -> Iterator[None]:
        before, self._is_in_user_code = self._is_in_user_code, True
        try:
            yield
        finally:
            self._is_in_user_code = before

    def on_event(
        self,
        original: Callable[..., TrainerControl],
        event: str,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        *rest: object,
        **kwargs: object,
    ) -> TrainerControl:
        if event == "on_substep_end" and self._step and self._step.is_empty_slot:
            return control
        position = self._job.position
        phase = self._job.position.phase
        self._before_event(event, state)
        if self._resumption.has_ended_last_epoch and event in ("on_epoch_begin", "on_epoch_end"):
            return control  # Trainer has opened an epoch that an unbroken run would not have
        position.mark(f"callbacks ({event})", _step_at(event, state))
        counters = None if control.should_training_stop else callback_state.counters(self._trainer)
        # Preempted comes from a callback's own evaluate(). The agreement that follows these events saves and exits.
        saves_next = event in ("on_step_end", "on_epoch_end")
        with self._in_user_code(), suppress(Preempted) if saves_next else nullcontext():
            control = original(event, args, state, control, *rest, **kwargs)
        if control.should_training_stop and counters and counters != callback_state.counters(self._trainer):
            self._decisions.stop_holds = True
        if event == "on_train_begin":
            control = self._after_begin(control)
        elif event == "on_step_end" and self._session.trial:
            self._session.trial.on_step_end()
        elif event == "on_substep_end":
            self._decisions.hold_stops(control)
        position.mark(_PHASE_AFTER.get(event, phase if event in ("on_log", "on_evaluate", "on_save") else "training"))
        return control

    def _after_begin(self, control: TrainerControl) -> TrainerControl:
        self._follow_rungs()
        if not self._is_finished:
            return control
        self._resumption.restore(epoch_is_over=True)  # no epoch will run, and so ask for it
        self._decisions.count_unlogged_losses()
        return self._trainer.control

    def _before_event(self, event: str, state: TrainerState) -> None:
        batches = self._batches
        args = self._trainer.args
        if event == "on_train_begin":
            self._begin(state)
        elif event == "on_epoch_begin":
            self._decisions.epoch_has_ended = False
            if batches:
                batches.begin_epoch()
        elif event == "on_step_begin":
            self.check_hooks()
        elif event == "on_save":
            self._check_save()
        elif event == "on_pre_optimizer_step":
            self._job.check()
        elif event == "on_step_end" and batches:
            state.epoch = batches.epochs_done()
        elif event == "on_epoch_end":
            self._decisions.epoch_has_ended = True
            if batches and args.max_steps <= 0 and batches.epoch + 1 >= args.num_train_epochs:
                self._trainer.control.should_training_stop = True
        elif event == "on_train_end":
            self._end()

    def _check_save(self) -> None:
        """Raise if Trainer announces a checkpoint that has not gone through our writer."""
        is_trainers = self._is_stock and not self._is_in_user_code
        if is_trainers and not self._decisions.saves and contract.is_stock(self._trainer, "_maybe_log_save_evaluate"):
            contract.require_called(Feature.CHECKPOINTS, ["_save_checkpoint"])

    def _end(self) -> None:
        self._decisions.compare_weights()
        if self._trainer.args.load_best_model_at_end:
            best_model.share(self._strategy, self._loaded_best)
        if self._session.trial:
            self._session.trial.on_train_end()

    def load_best_model(self, original: Callable[..., None], *args: object, **kwargs: object) -> None:
        self._job.position.mark("loading the best model")
        self._loaded_best = best_model.load(self._strategy, partial(original, *args, **kwargs))


def _step_at(event: str, state: TrainerState) -> int | None:
    """Return the step that a report should name from this event on, or None if that stays as it is."""
    if event == "on_step_begin":
        return int(state.global_step) + 1
    return state.global_step if event in ("on_train_begin", "on_step_end") else None


def _prepare_without_ddp(original: Callable[..., nn.Module], model: nn.Module, *args: object, **kw: object) -> object:
    return original(model, *args, **kw | {"evaluation_mode": True})  # which only leaves out DDP's wrapper


def _save_each_best(trainer: Trainer, original: Callable[..., bool], *args: object, **kwargs: object) -> bool:
    is_best = original(*args, **kwargs)
    if is_best and trainer.args.load_best_model_at_end and trainer.state.global_step:
        trainer.state.best_global_step = trainer.state.global_step  # transformers 4 may leave it unset
        trainer.control.should_save = True
    return is_best
