"""One call of Trainer.train(), with the hooks that keep its ranks in step."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers.trainer_utils import has_length

from hf_ddp_ext.bridge import contract, loaders
from hf_ddp_ext.bridge import trainer as inside
from hf_ddp_ext.bridge.hooks import Hooks
from hf_ddp_ext.bridge.loaders import Sharing
from hf_ddp_ext.lockstep import checkpoints, folding, settings, sources
from hf_ddp_ext.lockstep.bookmark import Bookmark
from hf_ddp_ext.lockstep.decisions import Decisions
from hf_ddp_ext.lockstep.feed import Feed
from hf_ddp_ext.lockstep.step import Step
from hf_ddp_ext.log import say_once
from hf_ddp_ext.watch.job import Job
from hf_ddp_ext.watch.signals import Preempted

_STEPS = ("on_train_begin", "on_step_begin", "on_step_end")
_PHASE_AFTER = {
    "on_step_begin": "forward and backward",
    "on_substep_end": "forward and backward",
    "on_pre_optimizer_step": "the optimizer step",
    "on_optimizer_step": "the optimizer step",
    "on_prediction_step": "evaluation",
    "on_epoch_begin": "data loading",
}


class Training:
    def __init__(self, trainer: Any, job: Job, trial: Any, ignore_keys: list[str] | None) -> None:
        self._trainer, self._job, self._trial, self._ignore_keys = trainer, job, trial, ignore_keys
        self._hooks, self._until_begin = Hooks(), Hooks()
        self._decisions = Decisions(trainer, job)
        self._feed: Feed | None = None
        self._checkpoint: str | None = None
        self._resumed_step: int | None = None
        self._restored = self._loaded_best = self._finished = False
        self._owed: list[str] = []
        self._epochs = 0
        self._merged_from: int | None = None
        self._skip_data = not trainer.args.ignore_data_skip
        self._unsupported = inside.why_not_plain(trainer) or (
            f"{type(trainer).__name__}.get_batch_samples" if inside.overrides(trainer, "get_batch_samples") else None
        )

    def run(self, train: Callable[[Any], Any], resume: Any) -> Any:
        trainer, hooks, group = self._trainer, self._hooks, self._job.group
        if resume is True:
            resume = checkpoints.choose(group, trainer.args.output_dir)
        if resume:
            self._checkpoint, self._resumed_step = str(resume), checkpoints.step_of(resume)
            inside.allow_resuming_on_cpu()
        self._job.position.step = None
        self._job.position.mark("building the model")
        with hooks:
            hooks.enter_context(self._until_begin)
            hooks.around(trainer.callback_handler, "call_event", self._event)
            hooks.around(trainer, contract.AFTER_STEP, self._decisions.after_step)
            hooks.around(trainer, contract.SAVE_CHECKPOINT, self._save)
            self._until_begin.around(trainer, "get_train_dataloader", self._loader)
            if not inside.why_not_plain(trainer):
                hooks.around(trainer, contract.LOAD_BEST, self._load_best)
                hooks.callback(inside.take_back_wrapper, trainer)
            if self._unsupported:
                self._refuse_what_needs_lockstep()
            else:
                # Both are done here instead: stock's versions restart training, and skip data by step number alone.
                self._until_begin.set(trainer.args, "auto_find_batch_size", False)
                self._until_begin.set(trainer.args, "ignore_data_skip", True)
                self._until_begin.around(trainer, "set_initial_training_values", self._plan)
                hooks.around(trainer, "get_batch_samples", self._batches)
            try:
                return train(resume)
            finally:
                trainer.is_in_train = False

    def _refuse_what_needs_lockstep(self) -> None:
        if getattr(self._trainer.args, "ddp_presharded_data", False) and self._job.group.size > 1:
            raise ValueError(
                f"ddp_presharded_data needs plain DDP, and this trainer uses {self._unsupported}, where every rank "
                "must run every batch. Give all ranks the whole data set instead."
            )
        if self._job.rank == 0:
            say_once(
                f"With {self._unsupported}, ranks agree on decisions and searches, and hangs are reported. Uneven "
                "data, the loss scale and recovery from out-of-memory errors are left as in stock Trainer."
            )

    def _loader(self, original: Callable[[], Any]) -> Any:
        """The first thing that Trainer asks for once the model exists, and before it wraps the model."""
        trainer, job, group = self._trainer, self._job, self._job.group
        job.position.mark("building the data loader")
        if group.size > 1 and not inside.why_not_plain(trainer):
            inside.unwrap(trainer)
        if self._unsupported:
            loader = original()
            if not inside.why_not_plain(trainer):  # a sharded model differs by rank
                settings.compare(trainer, group, False, self._resumed_step)
            return loader
        with Hooks() as while_building:
            fold, self._merged_from = folding.keep_global_batch(trainer, self._hooks, while_building)
            loaders.remember_datasets(trainer.accelerator, while_building)
            dataset = trainer.train_dataset
            empty = sources.is_presharded(trainer) and has_length(dataset) and len(dataset) == 0
            prepared = [] if empty and not inside.overrides(trainer, "get_train_dataloader") else original()
        split = loaders.sharing(prepared) is not Sharing.OWN and not sources.is_presharded(trainer)
        settings.compare(trainer, group, split, self._resumed_step)
        self._feed = self._decisions.feed = Feed(
            trainer, job, prepared, sources.for_training(trainer, prepared, group, fold)
        )
        if self._checkpoint and self._resumed_step is not None:
            self._resume(self._feed, self._checkpoint, self._resumed_step)
        return self._feed.handle

    def _resume(self, feed: Feed, checkpoint: str, step: int) -> None:
        own = Bookmark.load(Path(checkpoint), self._job.group.rank)
        first = self._job.group.share(
            "the place to resume from", own and [own.epoch, own.steps_done, own.length, own.owed]
        )
        mark = first and Bookmark(first[0], first[1], first[2], own.random if own else None, first[3])
        self._owed = mark.owed if mark else []
        feed.resume(mark, step, self._skip_data, self._restore)

    def _restore(self) -> None:
        """Put back the random state, and do what the preempted job had no time for."""
        if self._restored or not self._checkpoint:
            return
        self._restored = True
        inside.load_random_state(self._trainer, self._checkpoint)
        if self._owed:
            for flag in self._owed:
                setattr(self._trainer.control, flag, True)
            inside.log_save_evaluate(self._trainer, self._trial, self._ignore_keys)

    def _plan(self, original: Callable[..., tuple[Any, ...]], *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        assert self._feed
        plan = original(*args, **kwargs)
        self._epochs, accumulation = plan[0], self._trainer.args.gradient_accumulation_steps
        if not self._feed.exact:
            plan = inside.open_ended(plan, accumulation)
            self._feed.handle.length = inside.ENDLESS_STEPS * accumulation
        finished = (self._resumed_step or 0) >= self._feed.total_steps(plan[-1]) or "should_training_stop" in self._owed
        self._finished = bool(self._checkpoint) and finished
        return (0, *plan[1:]) if self._finished else plan

    def _batches(self, original: Any, epoch_iterator: Any, num_batches: int, device: Any) -> tuple[list[Any], None]:
        assert self._feed
        self._job.position.mark("data loading")
        slots = self._feed.take(num_batches)
        if self._owed and self._trainer.control.should_training_stop:
            slots = []
        self._owed = []
        if not slots:
            self._trainer.control.should_epoch_stop = True
        return slots, None

    def _event(self, original: Callable[..., Any], event: str, args: Any, state: Any, control: Any, **kw: Any) -> Any:
        position, phase = self._job.position, self._job.position.phase
        self._before(event, state)
        position.mark(
            f"callbacks ({event})", state.global_step + (event == "on_step_begin") if event in _STEPS else None
        )
        if event in ("on_step_end", "on_epoch_end"):
            with suppress(Preempted):  # from a callback's own evaluate(); the agreement that follows saves and exits
                control = original(event, args, state, control, **kw)
        else:
            control = original(event, args, state, control, **kw)
        if event == "on_train_begin" and self._finished:
            self._restore()  # no epoch will run, and so ask for it
            control = self._trainer.control
        elif event == "on_substep_end":
            self._decisions.hold_stops(control)
        position.mark(_PHASE_AFTER.get(event, phase if event in ("on_log", "on_evaluate", "on_save") else "training"))
        return control

    def _before(self, event: str, state: Any) -> None:
        feed = self._feed
        if event == "on_train_begin":
            self._begin(state)
        elif event == "on_epoch_begin":
            self._decisions.epoch_has_ended = False
            if feed:
                feed.begin_epoch()
        elif event == "on_step_end" and feed:
            feed.correct_length()
            state.epoch = feed.epochs_done()
        elif event == "on_epoch_end":
            self._decisions.epoch_has_ended = True
            if feed and feed.is_in_last_epoch:
                self._trainer.control.should_training_stop = True
        elif event == "on_train_end":
            self._end(state)

    def _begin(self, state: Any) -> None:
        trainer = self._trainer
        self._until_begin.close()
        if self._unsupported:
            return
        if self._feed is None or not self._epochs:
            raise contract.UnsupportedVersion(["uneven data: Trainer no longer builds its loader and plan as it did"])
        state.num_train_epochs = self._epochs
        if (total := self._feed.total_steps(state.max_steps)) != state.max_steps:
            inside.stretch_schedule(trainer, total)
        trainer.callback_handler.train_dataloader = self._feed.source.loader
        for ignored in inside.silence_ddp(trainer, self._hooks):
            say_once(f"DDPCallback sums gradients itself, so {ignored} has no effect.")
        self._hooks.around(
            trainer, "training_step", Step(trainer, self._job, self._feed, self._hooks, self._merged_from)
        )

    def _save(self, original: Callable[..., None], model: Any, trial: Any, *rest: Any, **options: Any) -> None:
        trainer = self._trainer
        self._job.position.mark("saving a checkpoint")
        if inside.why_not_plain(trainer):
            original(model, trial, *rest, **options)
        else:
            bookmark = self._feed.bookmark() if self._feed else None
            if self._decisions.owed:
                bookmark = bookmark or Bookmark()
                bookmark.owed = sorted(self._decisions.owed)
            checkpoints.save(
                trainer, self._job.group, lambda: original(model, trial, *rest, **options), trial, bookmark
            )
        self._decisions.saved_step = trainer.state.global_step

    def _load_best(self, original: Callable[[], None]) -> None:
        """Trainer calls this only on ranks that know of the checkpoint. Rank 0 loads it, and `_end` shares it."""
        self._job.position.mark("loading the best model")
        if self._job.group.rank == 0:
            original()
            self._loaded_best = True

    def _end(self, state: Any) -> None:
        trainer, group = self._trainer, self._job.group
        if trainer.args.load_best_model_at_end and not inside.why_not_plain(trainer):
            best = group.share("the best checkpoint", self._loaded_best and state.best_model_checkpoint)
            if best:
                state.best_model_checkpoint = state.best_model_checkpoint or best
                checkpoints.share_weights(group, trainer.model, 0)
