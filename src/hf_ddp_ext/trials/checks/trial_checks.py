"""What a trial's trainers show about the search: their inputs and their metrics."""

from collections.abc import Mapping

from transformers import Trainer, TrainerState, TrainingArguments

from hf_ddp_ext.search.coordinator.changes import Inputs
from hf_ddp_ext.search.goals import Measurement
from hf_ddp_ext.search.worker.active_trial import ActiveTrial
from hf_ddp_ext.trainer.compat.loaders import Loader
from hf_ddp_ext.trainer.data.train_data import is_presharded
from hf_ddp_ext.trials import scores
from hf_ddp_ext.trials.checks import fingerprint

# A value that goes into one of these arguments is taken not to choose the data or the model as well.
_ONLY_FOR_TRAINING = (
    *("learning_rate", "weight_decay", "warmup_steps", "warmup_ratio", "lr_scheduler_type", "optim", "max_grad_norm"),
    *("adam_beta1", "adam_beta2", "adam_epsilon", "label_smoothing_factor", "num_train_epochs", "max_steps"),
    *("per_device_train_batch_size", "gradient_accumulation_steps"),
)


class TrialChecks:
    """Follows one trial. It keeps no trainer alive."""

    def __init__(self, active: ActiveTrial) -> None:
        self._active = active
        self._has_met_one = False
        self._inputs: Inputs | None = None
        self._logs: dict[int, tuple[TrainerState, TrainingArguments, list[Mapping[str, object]]]] = {}
        active.evaluations = self._evaluations

    def meet(self, trainer: Trainer) -> None:
        """Collective. Only the first trainer counts, since what later ones get may follow from its training."""
        if self._has_met_one:
            return
        self._has_met_one = True
        active = self._active
        group = self._active.job.group
        is_shard = active.stands_in_for > 1 and is_presharded(trainer)
        if not (active.order.wants_inputs and (active.order.is_stored or is_shard)):
            return
        parts = fingerprint.of_trainer(trainer, group)
        if active.is_leader:
            arguments = {
                name: [each for each in _ONLY_FOR_TRAINING if getattr(trainer.args, each, None) == value]
                for name, value in active.trial.drawn().items()
            }
            self._inputs = Inputs(parts, active.trial.number, arguments, group.members if is_shard else None)
            active.trial.tell(self._inputs)

    def evaluates(self, trainer: Trainer, data: Loader) -> None:
        """Without an `eval_dataset`, the first data that is evaluated is the validation data."""
        if self._inputs and data is not None and not self._inputs.parts[fingerprint.VALIDATION]:
            self._inputs.parts[fingerprint.VALIDATION] = fingerprint.of_data(trainer, data)
            self._active.trial.tell(self._inputs)

    def note_metrics(self, trainer: Trainer, unlogged: Mapping[str, object] | None = None) -> None:
        """The state is kept, since a subclass's `evaluate` may log after Trainer's own has returned."""
        _, _, extra = self._logs.setdefault(id(trainer.state), (trainer.state, trainer.args, []))
        extra += [unlogged] if unlogged else []

    def _evaluations(self) -> list[list[Measurement]]:
        return [scores.measured([*state.log_history, *extra], args) for state, args, extra in self._logs.values()]
