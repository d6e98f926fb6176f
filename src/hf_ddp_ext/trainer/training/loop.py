"""One call of Trainer.train(). The methods that take `original` are the handlers named in `patches.py`."""

import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch
from torch import nn
from transformers import Trainer, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_utils import TrainOutput, has_length

from hf_ddp_ext.errors import Preempted, SearchRefused
from hf_ddp_ext.log import logger, say_once
from hf_ddp_ext.monitor.job import Job
from hf_ddp_ext.monitor.patience import SAVING
from hf_ddp_ext.patching import Patcher
from hf_ddp_ext.search.worker import active_trial
from hf_ddp_ext.trainer import models, notes, patches
from hf_ddp_ext.trainer.checkpoint import best_model, callback_state, checkpoints, weights
from hf_ddp_ext.trainer.checkpoint.resume_state import ResumeState
from hf_ddp_ext.trainer.compat import contract, loaders
from hf_ddp_ext.trainer.compat import state as internals
from hf_ddp_ext.trainer.data.batch_iterator import BatchIterator
from hf_ddp_ext.trainer.data.train_data import TrainData, is_presharded
from hf_ddp_ext.trainer.patches import Scope
from hf_ddp_ext.trainer.strategies import Strategy
from hf_ddp_ext.trainer.training import out_of_memory, settings
from hf_ddp_ext.trainer.training.decisions import Decisions
from hf_ddp_ext.trainer.training.merging import Merging
from hf_ddp_ext.trainer.training.step import Step, StepFunction
from hf_ddp_ext.tuning import trial_trainers

_RESTART_PATIENCE_S = 10.0
_STEP_EVENTS = ("on_train_begin", "on_step_begin", "on_step_end")
_PHASE_AFTER = {
    "on_step_begin": "forward and backward",
    "on_substep_end": "forward and backward",
    "on_pre_optimizer_step": "the optimizer step",
    "on_optimizer_step": "the optimizer step",
    "on_prediction_step": "evaluation",
    "on_epoch_begin": "data loading",
}


class _NoRestart(Exception):
    """Carries an error past stock's search for a batch size, which would start again on some ranks only."""


class Training:
    """Runs Trainer's training loop: once, or with auto_find_batch_size again and again on all ranks together."""

    def __init__(self, strategy: Strategy, job: Job, trial: object, ignore_keys: list[str] | None) -> None:
        self.strategy, self.job, self.trial, self.ignore_keys = strategy, job, trial, ignore_keys
        self.checkpoint: str | None = None

    def run(self, train: Callable[[str | None], TrainOutput], resume: str | Path | bool | None) -> TrainOutput:
        trainer, position = self.strategy.trainer, self.job.position
        if resume:
            self.checkpoint = self._choose_checkpoint() if resume is True else str(resume)
            internals.allow_resuming_on_cpu()
        if active := active_trial.current():  # or a trial would depend on which ones its ranks have run before
            callback_state.restore_at_exit(trainer, active.cleanup)
        position.step = None
        position.mark("building the model")
        with Patcher() as patcher:
            patches.apply(Scope.TRAIN, self, self.strategy, patcher)
            patcher.callback(setattr, trainer, "is_in_train", False)
            try:
                return train(self.checkpoint)
            except _NoRestart as carrier:
                error = carrier.args[0]
        raise error

    def _choose_checkpoint(self) -> str | None:
        args = self.strategy.trainer.args
        return checkpoints.choose(self.job.group, args.output_dir, args.load_best_model_at_end, self.job.in_trial)

    def load_weights(self, original: Callable[..., None], checkpoint: str, *args: object, **kwargs: object) -> None:
        weights.load(self.strategy.trainer, checkpoint, lambda: original(checkpoint, *args, **kwargs))

    def loop(self, original: Callable[..., TrainOutput], *args: object, **kwargs: object) -> TrainOutput:
        trainer, job = self.strategy.trainer, self.job
        may_restart = trainer.args.auto_find_batch_size and self.strategy.manages_batches
        try:
            with Patcher() as patcher:
                TrainingLoop(self, patcher)
                return original(*args, **kwargs)
        except Exception as error:
            self.strategy.after_failure()
            if not may_restart:
                raise
            if self.strategy.is_sharded:  # it cannot outlive its group, so stock's restart needs all ranks to be here
                if out_of_memory.may_restart(error) and job.group.all_arrive("a restart", _RESTART_PATIENCE_S):
                    raise
                raise _NoRestart(error) from None
            report = job.fail(error, "restart") if out_of_memory.may_restart(error) else job.cause_of(error)
            if report is None or report.verdict != "restart":
                raise _NoRestart(report.as_exception() if report and report.rank != job.rank else error) from None
        job.group.recover()
        job.group.connect("the restart with a smaller batch")
        if job.group.size > 1 and trainer.optimizer is not None:
            trainer.optimizer.state.clear()  # some ranks may have stepped; DDP makes only the weights equal again
        if job.group.rank == 0:
            logger.warning(f"{report.cause}\nAs in stock Trainer, training starts again with a smaller batch size.")
        raise torch.OutOfMemoryError("CUDA out of memory.")  # the words by which stock knows it


class TrainingLoop:
    """The patches of one run of Trainer's loop, from building the loader to on_train_end."""

    def __init__(self, training: Training, patcher: Patcher) -> None:
        self._training, self._strategy, self._job = training, training.strategy, training.job
        self._trainer: Trainer = training.strategy.trainer
        self._patcher, self._until_begin = patcher, patcher.enter_context(Patcher())
        returns_on_sigterm = internals.silence_jit_checkpoints(self._trainer, patcher) and not self._job.in_trial
        self._decisions = Decisions(self._strategy, self._job, returns_on_sigterm)
        self._load_random_state = internals.random_state_loader(self._trainer)
        self._batches: BatchIterator | None = None
        self._step: Step | None = None
        self._resumed_step = checkpoints.step_of(training.checkpoint) if training.checkpoint else None
        self._saved: ResumeState | None = None
        self._epochs: int | None = None
        self._is_restored = self._is_finished = self._stop_holds = self._loaded_best = False
        self._stops_at_once = self._has_ended_last_epoch = self._is_in_user_code = False
        patches.apply(Scope.LOOP, self, self._strategy, patcher)
        patches.apply(Scope.DECISIONS, self._decisions, self._strategy, patcher)
        patches.apply(Scope.SET_UP, self, self._strategy, self._until_begin)

    # Setting up.

    def build_loader(self, original: Callable[[], loaders.Loader]) -> loaders.Loader:
        """This is the first thing that Trainer asks for once the model exists, and before it wraps the model."""
        if self._batches is not None:  # a subclass wants a loader of its own
            return original()
        self._job.position.mark("building the data loader")
        loader = self._build_loader(original)
        self._job.position.mark("setting up the model and the optimizer")
        return loader

    def _build_loader(self, original: Callable[[], loaders.Loader]) -> loaders.Loader:
        trainer, job, strategy = self._trainer, self._job, self._strategy
        strategy.before_wrapping(self._patcher)
        if job.group.size == 1 < job.size and not strategy.is_sharded:
            patches.apply(Scope.ALONE, self, strategy, self._until_begin)
        self._saved = self._read_resume_state()
        if not strategy.manages_batches or models.own_batch_method(trainer):
            self._note_stock_batches()
            settings.compare(strategy, job, False, self._resumed_step)
            return original()
        merging = Merging(strategy, job.size // job.group.size, self._patcher)
        if merging.turns:
            strategy.follow_batch_settings(self._patcher)
        with Patcher() as patcher:
            patches.apply(Scope.LOADER, loaders, strategy, patcher)
            if merging.turns:
                patches.apply(Scope.MERGING, merging, strategy, patcher)
            dataset = trainer.train_dataset
            is_empty = is_presharded(trainer) and has_length(dataset) and len(dataset) == 0
            prepared = [] if is_empty and not models.overrides(trainer, "get_train_dataloader") else original()
        is_split = loaders.sharing(prepared) is not loaders.Sharing.OWN and not is_presharded(trainer)
        settings.compare(strategy, job, is_split, self._resumed_step)
        data = TrainData(trainer, job, prepared, merging.turns, self._patcher)
        self._batches = batches = BatchIterator(trainer, job, data)
        self._step = Step(strategy, job, batches, merging.merged_from)
        self._may_begin_anew = trainer.args.ignore_data_skip
        self._skips_data = not self._may_begin_anew
        if self._may_begin_anew and self._continues_a_trial():  # the option is about a resume that the user asks for
            self._skips_data = batches.can_go_on_from(self._saved)
        if self._resumed_step is not None:
            batches.resume(self._saved, self._resumed_step, self._skips_data, self._restore)
        self._until_begin.set(trainer.args, "ignore_data_skip", True)  # the iterator skips it, where stock would
        patches.apply(Scope.STEPS, self, strategy, self._patcher)
        return batches.view

    def _continues_a_trial(self) -> bool:
        active = active_trial.current()
        return active is not None and self._training.checkpoint in trial_trainers.of(active).resumed

    def prepare_model(
        self, original: Callable[..., nn.Module], model: nn.Module, *args: object, **kw: object
    ) -> object:
        return original(model, *args, **kw | {"evaluation_mode": True})  # which only leaves out DDP's wrapper

    def _why_stock_batches(self) -> str:
        own = f"{type(self._trainer).__name__}.{models.own_batch_method(self._trainer)}"
        return own if self._strategy.manages_batches else self._strategy.name

    def _note_stock_batches(self) -> None:
        trainer, job, cause = self._trainer, self._job, self._why_stock_batches()
        wanted = {"ddp_presharded_data": getattr(trainer.args, "ddp_presharded_data", False) and job.group.size > 1}
        for name, is_wanted in (wanted | {"ranks_per_trial": job.group.size < job.size}).items():
            if is_wanted:
                raise ValueError(
                    f"{name} cannot be used with {cause}, where batches are left to Trainer. Leave it out."
                )
        if job.rank == 0:
            say_once(
                f"With {cause}, ranks agree on decisions and searches, and hangs are reported. Uneven data, the loss "
                "scale and recovery from out-of-memory errors are left as in stock Trainer."
            )

    def plan(self, original: Callable[..., tuple[int, ...]], *args: object, **kwargs: object) -> tuple[object, ...]:
        """Give Trainer epochs that end only when they are told to."""
        batches, step, accumulation = self._batches, self._resumed_step, self._trainer.args.gradient_accumulation_steps
        assert batches is not None
        plan = contract.as_plan(original(*args, **kwargs))
        self._epochs = plan.epochs
        notes.of(self._trainer).steps_per_epoch = plan.steps_per_epoch if self._trainer.args.max_steps <= 0 else None
        total = batches.total_steps(step) if step is not None and self._skips_data else plan.max_steps
        if batches.is_exact and self._may_begin_anew:  # an epoch that began anew has added no steps
            total = min(total, plan.max_steps)
        has_stopped = self._saved is not None and "should_training_stop" in self._saved.pending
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
        if self._saved:
            self._decisions.is_resumed = True
            notes.of(trainer).eval_loaders |= self._saved.eval_loaders
            notes.of(trainer).eval_loaders_to_resume = set(self._saved.eval_loaders)
        if self._saved and self._saved.losses and self._job.in_trial:  # the training loss may be the trial's score
            self._decisions.restore_losses(*self._saved.losses)
        if self._saved and not trainer.args.restore_callback_states_from_checkpoint:
            callback_state.restore(trainer, self._saved.callbacks)
        if self._batches is not None:
            if self._epochs is None:
                raise contract.unsupported(["uneven data: Trainer no longer plans its steps as it did"])
            state.num_train_epochs = self._epochs
            trainer.callback_handler.train_dataloader = self._batches.data.prepared
            self._strategy.after_wrapping(self._patcher)

    def _follow_rungs(self) -> None:
        rungs = self._decisions.rungs = trial_trainers.take_rungs()
        if rungs is None:
            return
        if self._batches is None or self._step is None:
            raise SearchRefused(
                f"scheduler='halving' cannot be used with {self._why_stock_batches()}, where batches are left to "
                "Trainer, because a paused trial would not go on exactly where it was. Use a pruner."
            )
        rungs.begin(self._strategy, self._batches, self._training.trial, self._training.ignore_keys)
        self._step.cuts_by_length = rungs.may_cut_batches

    # Steps.

    def next_batches(self, original: object, iterator: object, num_batches: int, device: object) -> tuple[object, None]:
        assert self._batches is not None and self._step is not None
        self._job.position.mark("data loading")
        plan = self._batches.next_step()
        if plan is None or self._stops_at_once:
            self._trainer.control.should_epoch_stop = True
            return [], None
        self._decisions.buffer_source = plan.first_busy
        return self._step.begin(plan, num_batches), None

    def training_step(self, original: StepFunction, model: nn.Module, *args: object, **kwargs: object) -> torch.Tensor:
        step, rungs = self._step, self._decisions.rungs
        assert step is not None
        if self._is_in_user_code or not step.slots_left:  # the call is not the loop's
            return original(model, *args, **kwargs)  # type: ignore[arg-type]
        with self._in_user_code():
            loss = step.run(original, model)
        if rungs:
            rungs.see(loss, bool(step.plan.labels))
        return loss

    def count_flops(self, original: Callable[[object], float], inputs: object) -> float:
        return 0 if self._step and inputs is self._step.empty else original(inputs)

    def _in_user_code(self) -> Patcher:
        patcher = Patcher()
        patcher.set(self, "_is_in_user_code", True)
        return patcher

    def on_event(
        self,
        original: Callable[..., TrainerControl],
        event: str,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        **kwargs: object,
    ) -> TrainerControl:
        if event == "on_substep_end" and self._step and self._step.is_filler:
            return control
        position, phase = self._job.position, self._job.position.phase
        self._before_event(event, state)
        if self._has_ended_last_epoch and event in ("on_epoch_begin", "on_epoch_end"):
            return control  # Trainer has opened an epoch that an unbroken run would not have
        step = state.global_step + (event == "on_step_begin") if event in _STEP_EVENTS else None
        position.mark(f"callbacks ({event})", step)
        counters = None if control.should_training_stop else callback_state.counters(self._trainer)
        # Preempted comes from a callback's own evaluate(). The agreement that follows these events saves and exits.
        with self._in_user_code(), suppress(*[Preempted] * (event in ("on_step_end", "on_epoch_end"))):
            control = original(event, args, state, control, **kwargs)
        if control.should_training_stop and counters and counters != callback_state.counters(self._trainer):
            self._stop_holds = True  # unlike a stop for a time limit, one by such counters would come again
        if event == "on_train_begin":
            trial_trainers.training_begins()
            self._follow_rungs()
        if event == "on_train_begin" and self._is_finished:
            self._restore(True)  # no epoch will run, and so ask for it
            self._decisions.count_unlogged_losses()
            control = self._trainer.control
        elif event == "on_substep_end":
            self._decisions.hold_stops(control)
        position.mark(_PHASE_AFTER.get(event, phase if event in ("on_log", "on_evaluate", "on_save") else "training"))
        return control

    def _before_event(self, event: str, state: TrainerState) -> None:
        batches, args = self._batches, self._trainer.args
        if event == "on_train_begin":
            self._begin(state)
        elif event == "on_epoch_begin":
            self._decisions.epoch_has_ended = False
            if batches:
                batches.begin_epoch()
        elif event == "on_pre_optimizer_step":
            self._job.check()
        elif event == "on_step_end" and batches:
            state.epoch = batches.epochs_done()
        elif event == "on_epoch_end":
            self._decisions.epoch_has_ended = True
            if batches and args.max_steps <= 0 and batches.epoch + 1 >= args.num_train_epochs:
                self._trainer.control.should_training_stop = True
        elif event == "on_train_end":
            self._decisions.compare_weights()
            if args.load_best_model_at_end:
                best_model.share(self._strategy, self._loaded_best)

    # Checkpoints.

    def save_checkpoint(self, original: Callable[..., None], model: nn.Module, trial: object, **kwargs: object) -> None:
        trainer = self._trainer
        self._job.position.mark(SAVING)
        if self._strategy.manages_batches:
            saved = ResumeState()
            if self._batches:
                self._batches.describe(saved)
            stops = ["should_training_stop"] if self._job.group.any("a checkpoint", [self._stop_holds])[0] else []
            saved.pending, saved.epoch_has_ended = (
                sorted(self._decisions.pending) + stops,
                self._decisions.epoch_has_ended,
            )
            saved.callbacks, saved.limits = callback_state.counters(trainer), callback_state.limits(trainer)
            saved.eval_loaders = notes.of(trainer).eval_loaders
            saved.losses = self._decisions.losses() if self._job.in_trial else None
            checkpoints.CheckpointWriter(self._strategy, trial).save(lambda: original(model, trial, **kwargs), saved)
        else:
            original(model, trial, **kwargs)
        self._decisions.saved_step = trainer.state.global_step
        self._decisions.saves += 1

    def save_best(self, original: Callable[..., bool], *args: object, **kwargs: object) -> bool:
        is_best, trainer = original(*args, **kwargs), self._trainer
        if is_best and trainer.args.load_best_model_at_end and trainer.state.global_step:
            trainer.state.best_global_step = trainer.state.global_step  # transformers 4 may leave it unset
            trainer.control.should_save = True
        return is_best

    def load_best_model(self, original: Callable[[], None]) -> None:
        self._job.position.mark("loading the best model")
        self._loaded_best = best_model.load(self._strategy, original)

    def load_rng_state(self, original: object, checkpoint: str) -> None:
        """Do nothing: `_restore` loads it when the loader is back where it was."""

    def _read_resume_state(self) -> ResumeState | None:
        """Collective: return rank 0's state, with this rank's own random states if the checkpoint has them."""
        group, checkpoint = self._job.group, self._training.checkpoint
        if checkpoint is None:
            return None
        own = ResumeState.load(Path(checkpoint), group.rank)
        if own and own.limits not in (None, callback_state.limits(self._trainer)):
            own.pending = [flag for flag in own.pending if flag != "should_training_stop"]
        saved = group.broadcast_object("the place to resume from", own)
        if saved and own:
            saved.random, saved.before_last_read = own.random, own.before_last_read
            saved.earlier_epochs, saved.callbacks, saved.layout = own.earlier_epochs, own.callbacks, own.layout
            saved.eval_loaders = own.eval_loaders
        return saved

    def _restore(self, epoch_is_over: bool) -> None:
        """Put back the random state, and do what the interrupted job had not yet done."""
        trainer, saved, checkpoint = self._trainer, self._saved, self._training.checkpoint
        has_acted = False
        if not self._is_restored and checkpoint:
            self._is_restored = has_acted = True
            if saved and saved.layout and saved.layout.ranks != self._job.group.size:
                internals.load_first_ranks_random_state(checkpoint, saved.layout.ranks)  # it draws the later epochs
            self._load_random_state(checkpoint)
            self._act_on(saved.pending if saved else [])
        if epoch_is_over and saved and not saved.epoch_has_ended:
            saved.epoch_has_ended = True
            trainer.control = trainer.callback_handler.on_epoch_end(trainer.args, trainer.state, trainer.control)
            self._decisions.act(self._training.trial, self._training.ignore_keys)
            self._decisions.epoch_has_ended, has_acted = False, True
        self._stops_at_once |= has_acted and trainer.control.should_training_stop
        self._has_ended_last_epoch = self._stops_at_once and epoch_is_over

    def _act_on(self, flags: list[str]) -> None:
        for flag in flags:
            setattr(self._trainer.control, flag, True)
        self._stop_holds |= "should_training_stop" in flags
        if flags or (self._decisions.rungs and self._decisions.rungs.is_due):
            self._decisions.act(self._training.trial, self._training.ignore_keys)
