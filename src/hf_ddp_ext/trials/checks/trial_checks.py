"""What a trial's trainers show about the search: their inputs and their metrics."""

from collections.abc import Mapping

from transformers import Trainer, TrainerState, TrainingArguments

from hf_ddp_ext.search.coordinator.changes import TrialDigests
from hf_ddp_ext.search.goals import Measurement
from hf_ddp_ext.search.study import digests
from hf_ddp_ext.search.worker.active_trial import ActiveTrial
from hf_ddp_ext.trainer.compat.loaders import Loader
from hf_ddp_ext.trainer.data.train_data import is_presharded
from hf_ddp_ext.trials import scores
from hf_ddp_ext.trials.checks import fingerprint


class TrialChecks:
    """Tells the search what one trial's trainers work on and what they measure. It keeps no trainer alive."""

    def __init__(self, active: ActiveTrial) -> None:
        self._active = active
        self._lacks_validation = False
        self._logs: dict[int, tuple[TrainerState, TrainingArguments, list[Mapping[str, object]]]] = {}
        active.evaluations = self._evaluations

    def meet(self, trainer: Trainer) -> None:
        """Collective: hand on the digests of the first trainer. What later ones get may follow from its training."""
        active = self._active
        group = active.job.group
        hear = active.hear_inputs
        active.hear_inputs = None
        is_shard = active.stands_in_for > 1 and is_presharded(trainer)
        if hear is None or not (active.order.is_stored or is_shard):
            return
        named = fingerprint.of_trainer(trainer, group)
        if active.is_leader:
            named |= fingerprint.of_arguments(trainer.args, active.job.size, active.trial.drawn().values())
            self._lacks_validation = trainer.eval_dataset is None
        hear(TrialDigests(active.trial.number, named, tuple(group.members), is_shard))

    def evaluates(self, trainer: Trainer, data: Loader) -> None:
        """Take the first data that is evaluated for the validation data, if the trainer has no `eval_dataset`."""
        if self._lacks_validation and data is not None:
            self._lacks_validation = False
            trial = self._active.trial
            named = {digests.VALIDATION: fingerprint.of_data(trainer, data)}
            trial.client.call(TrialDigests(trial.number, named, stage="trained"))

    def note_metrics(self, trainer: Trainer, unlogged: Mapping[str, object] | None = None) -> None:
        """Remember a trainer's log. Its state is kept, since a subclass's `evaluate` may add to the log later."""
        _, _, extra = self._logs.setdefault(id(trainer.state), (trainer.state, trainer.args, []))
        extra += [unlogged] if unlogged else []

    def _evaluations(self) -> list[list[Measurement]]:
        return [scores.measured([*state.log_history, *extra], args) for state, args, extra in self._logs.values()]
