"""Callbacks that export their state, such as early stopping: their counters and their stops outlive a resume."""

import copy
import hashlib
import json
import weakref
from collections.abc import Iterable
from contextlib import ExitStack

from transformers import Trainer
from transformers.trainer_callback import ExportableState

from hf_ddp_ext.patching import Patcher

Counters = list[tuple[str, dict[str, object]]]


def _exportable(trainer: Trainer) -> list[ExportableState]:
    return [each for each in trainer.callback_handler.callbacks if isinstance(each, ExportableState)]


def counters(trainer: Trainer) -> Counters:
    return [(type(each).__name__, dict(each.state().get("attributes", {}))) for each in _exportable(trainer)]


def restore(trainer: Trainer, saved: Counters) -> None:
    """Put the counters into the user's own objects. Callbacks of one class are matched in their order."""
    _restore(_exportable(trainer), saved)


def restore_at_exit(trainer: Trainer, stack: ExitStack) -> None:
    """Put the present counters back when `stack` closes, without keeping the trainer alive until then."""
    saved = copy.deepcopy(counters(trainer))
    owner = weakref.ref(trainer)
    originals = [weakref.ref(each) for each in _exportable(trainer)]

    def put_back() -> None:
        _restore(filter(None, [each() for each in originals]), saved)
        if (alive := owner()) is not None:  # restore_callback_states_from_checkpoint replaces the objects
            restore(alive, saved)

    stack.callback(put_back)


def _restore(callbacks: Iterable[ExportableState], saved: Counters) -> None:
    left = list(saved)
    for callback in callbacks:
        if match := next((each for each in left if each[0] == type(callback).__name__), None):
            left.remove(match)
            for name, value in match[1].items():
                setattr(callback, name, value)


def hide(trainer: Trainer, patcher: Patcher) -> None:
    """Keep all events from these callbacks until `patcher` closes."""
    handler = trainer.callback_handler
    patcher.set(handler, "callbacks", [each for each in handler.callbacks if not isinstance(each, ExportableState)])


def limits(trainer: Trainer) -> str:
    """Return a digest of all that a user would change to make a stopped run train on."""
    arguments = [(type(each).__name__, each.state().get("args", {})) for each in _exportable(trainer)]
    text = json.dumps([trainer.args.max_steps, float(trainer.args.num_train_epochs), arguments], default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:16]
