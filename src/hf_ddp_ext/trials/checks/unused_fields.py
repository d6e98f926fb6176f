"""Refusing a searched value that changes nothing. One that may be read out of our sight is let through."""

import dataclasses
import difflib
import inspect
from collections.abc import Mapping

from transformers import Seq2SeqTrainingArguments, Trainer, TrainingArguments

from hf_ddp_ext.errors import SearchRefused
from hf_ddp_ext.log import nearest, say_once
from hf_ddp_ext.patching import Patcher
from hf_ddp_ext.search.study.effects import OwnRates
from hf_ddp_ext.search.worker.active_trial import ActiveTrial
from hf_ddp_ext.trainer.compat import state as internals
from hf_ddp_ext.trials.checks import side_effects
from hf_ddp_ext.trials.checks.field_reads import FieldReads
from hf_ddp_ext.trials.trial_arguments import argument_names

_ADAM = ("adam_beta1", "adam_beta2", "adam_epsilon")
_WARMUP = ("warmup_steps", "warmup_ratio")
# Trainer reads these only to build an optimizer and a schedule, which the user may do in its place.
_FOR_THE_OPTIMIZER = ("learning_rate", "optim", "weight_decay", *_ADAM, "lr_scheduler_type", *_WARMUP)
_USE_AN_OBJECTIVE = "Build the trainer inside an objective, and search with hf_ddp_ext.optimize."
_MISSPELT = 0.9


def _overruled_by(name: str, args: TrainingArguments) -> str | None:
    """Return the argument because of which Trainer reads this one and then does without it."""
    if name == "num_train_epochs" and args.max_steps > 0:
        return "max_steps"
    if name in _WARMUP and args.lr_scheduler_type in ("constant", "reduce_lr_on_plateau"):
        return "lr_scheduler_type"
    if name == "warmup_ratio" and args.warmup_steps > 0:
        return "warmup_steps"
    if name in _ADAM and args.optim in ("sgd", "adagrad", "rmsprop", "adafactor"):
        return "optim"
    if name.startswith("generation_") and not getattr(args, "predict_with_generate", True):
        return "predict_with_generate"
    return None


def _switches(params: Mapping[str, object], args: TrainingArguments) -> set[str]:
    """Return the searched choices that could turn the use of another value on or off."""
    stock = {each.name for each in dataclasses.fields(Seq2SeqTrainingArguments)}
    counts = {name for name in params if name in stock and type(getattr(args, name, None)) in (int, float)}
    return {name for name, value in params.items() if not isinstance(value, float)} - counts


class FieldWatch:
    """Watches one trial of `hyperparameter_search`. `before` holds the arguments without the drawn values."""

    def __init__(
        self,
        trainer: Trainer,
        active: ActiveTrial,
        drawn: Mapping[str, object],
        before: Mapping[str, object],
        is_passed_on: bool,
        patcher: Patcher,
    ) -> None:
        """Begin to watch. `is_passed_on` says that `hp_space` may put its values where we cannot follow them."""
        self._trainer = trainer
        self._active = active
        self._drawn = drawn
        self._before = before
        self._is_passed_on = is_passed_on
        self._known = argument_names(trainer.args)
        # What `hp_space` has drawn but not returned under the same name may have gone into any of the other values.
        params = active.trial.drawn()
        self._renamed = {name: value for name, value in params.items() if name not in drawn}
        self._searched = [name for name, value in drawn.items() if name in params or self._was_drawn(value)]
        # __post_init__ may have passed a value on to another field.
        self._has_derived = any(
            name not in drawn and isinstance(value, int | float | str) and value != before.get(name)
            for name, value in vars(trainer.args).items()
        )
        self._reads = FieldReads(trainer.args, [name for name in drawn if name in self._known], patcher)

    def _was_drawn(self, value: object) -> bool:
        return any(type(each) is type(value) and each == value for each in self._renamed.values())

    def refuse_misspelt(self) -> None:
        """Raise for an unread name that is close to an argument's. Call it when `model_init` has run."""
        for name in self._searched:
            is_unused = name not in self._known and name not in self._active.trial.names_read
            close = difflib.get_close_matches(name, self._known, 1, _MISSPELT)
            if is_unused and close and close[0] not in name:  # "learning_rate2" is a name of the user's own
                raise self._no_such_argument(name)

    def conclude(self) -> None:
        """Collective, when the trial has ended or paused: raise for a searched value that no rank has used."""
        own = [name for name in self._drawn if self._is_used(name)]
        own += [name for name in self._renamed if name in self._active.trial.names_read]
        answers = self._active.job.group.all_gather_object("the end of a trial", (own, self._reads.in_bulk))
        used = {name for names, _ in answers for name in names}
        in_bulk = any(in_bulk for _, in_bulk in answers)
        if not self._active.is_leader:
            return
        # The other values are constants, unless a drawn value has gone nowhere else.
        others = [name for name in self._drawn if name not in self._searched]
        returned = [self._drawn[name] for name in self._searched]
        is_astray = any(name not in used and value not in returned for name, value in self._renamed.items())
        are_derived = is_astray and not self._is_passed_on and used.isdisjoint(others)
        unused = [name for name in self._drawn if name not in used]
        for name in unused:
            if name in self._searched or are_derived:
                self._judge(name, in_bulk)
            elif name not in self._known:
                say_once(str(self._no_such_argument(name)))

    def _is_used(self, name: str) -> bool:
        read = self._active.trial.names_read
        if name in read or name in self._reads.by_users or self._was_applied(name):
            return True
        if name not in self._known:  # it may stand for a value that was drawn under another name
            return self._is_passed_on or bool(read - set(self._drawn))
        return name in self._reads.by_anyone and _overruled_by(name, self._trainer.args) is None

    def _judge(self, name: str, in_bulk: bool) -> None:
        trainer = self._trainer
        args = self._trainer.args
        if name not in self._known:
            raise self._no_such_argument(name)
        params = self._active.trial.drawn()
        may_be_read = in_bulk or self._has_derived or bool(_switches(params, args) - {name})
        if name not in {each.name for each in dataclasses.fields(Seq2SeqTrainingArguments)}:
            self._judge_added_field(name, may_be_read, in_bulk)
        elif may_be_read or self._is_passed_on or trainer.is_deepspeed_enabled:
            return
        elif (other := _overruled_by(name, args)) and other not in self._drawn:
            value = getattr(args, other)
            raise SearchRefused(
                f"hp_space draws {name!r}, which changes nothing with {other}={getattr(value, 'value', value)!r}. "
                f"Change {other}, or leave {name!r} out of the search."
            )
        elif name in _FOR_THE_OPTIMIZER and name not in self._reads.by_anyone:
            raise SearchRefused(
                f"hp_space draws {name!r}, but the optimizer and its schedule were built without reading that, so it "
                "changes nothing. Leave out optimizer_cls_and_kwargs, or use the arguments in your create_optimizer "
                "and create_scheduler."
            )

    def _judge_added_field(self, name: str, may_be_read: bool, in_bulk: bool) -> None:
        trainer = self._trainer
        # A loader's workers read where we cannot see, and a paused trial may read the field later.
        may_be_read |= self._is_passed_on or bool(trainer.args.dataloader_num_workers) or self._active.has_paused
        if not may_be_read or (not in_bulk and self._is_read_when_built(name)):
            raise SearchRefused(
                f"hp_space draws {name!r}, but nothing reads that from the arguments during a trial, so every trial "
                f"would train the same thing. {type(trainer).__name__} has probably used it when it was built. "
                f"{_USE_AN_OBJECTIVE}"
            )
        if not self._active.has_paused:
            say_once(
                f"hp_space draws {name!r}, which nothing was seen to read from the arguments. If it is used only when "
                f"the trainer is built, it changes nothing. In that case: {_USE_AN_OBJECTIVE}"
            )

    def _no_such_argument(self, name: str) -> SearchRefused:
        return SearchRefused(
            f"hp_space returns {name!r}, which is not a training argument and is not read from the trial, so it "
            f"changes nothing.{nearest(name, self._known)} A value that only your own code uses need not be returned."
        )

    def _was_applied(self, name: str) -> bool:
        """Tell whether the user's own code has put the value where the constructor had put the original one."""
        trainer = self._trainer
        value = self._drawn[name]
        holders = (trainer, trainer.model, getattr(trainer.model, "config", None), trainer.data_collator)
        is_new = name not in self._before or value != self._before[name]
        return is_new and any(getattr(holder, name, self) is value for holder in holders)

    def _is_read_when_built(self, name: str) -> bool:
        """Tell whether one of the trainer's constructors names the field."""
        classes = [cls for cls in type(self._trainer).__mro__[:-1] if "__init__" in vars(cls)]
        codes = [getattr(inspect.unwrap(vars(cls)["__init__"]), "__code__", None) for cls in classes]
        return any(name in inner.co_names for code in codes if code for inner in side_effects.codes_in(code))


class RateWatch:
    """Follows one training whose `learning_rate` was drawn, where the user's code also has the value itself.

    Its optimizer may then have rates that were derived from it. The proof that they were not is a second trial with
    the same rates, which is refused before its first step.
    """

    def __init__(self, trainer: Trainer, active: ActiveTrial, patcher: Patcher) -> None:
        self._trainer = trainer
        self._active = active
        self._patcher = patcher
        self._found: OwnRates | None = None

    def begin(self) -> None:
        """Tell the coordinator of other rates than the drawn one. Call it when the optimizer and schedule exist."""
        trainer = self._trainer
        drawn = self._trainer.args.learning_rate
        rates = internals.rates_under_stock_schedule(trainer) if self._active.is_leader else []
        if not rates or drawn in rates:
            return
        params = self._active.trial.drawn()
        names = [name for name, value in params.items() if value == drawn]
        if names and not _switches(params, trainer.args) - set(names):
            self._reads = FieldReads(trainer.args, ["learning_rate"], self._patcher)
            self._found = OwnRates(names[0], drawn, rates, is_unread=False)
            self._active.trial.tell(self._found)

    def conclude(self) -> None:
        if self._found and not (self._reads.by_users or self._reads.in_bulk):
            groups = self._trainer.optimizer.param_groups
            if [group["lr"] for group in groups] == self._trainer.lr_scheduler.get_last_lr():  # nobody else sets them
                self._active.trial.tell(dataclasses.replace(self._found, is_unread=True))
