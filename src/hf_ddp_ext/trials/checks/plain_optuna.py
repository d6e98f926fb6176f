"""Noticing `study.optimize` on every rank, where each would draw its own values and all would train one model."""

import inspect

from hf_ddp_ext.distributed.group import Group
from hf_ddp_ext.log import ranks_by_value
from hf_ddp_ext.search.compat import values_of_plain_trial
from hf_ddp_ext.trainer.training.settings import show


def refuse_different_trials(group: Group) -> None:
    """Collective: raise if the ranks have drawn different values. Under TorchDistributedTrial only rank 0 draws."""
    own = {name: show(value) for name, value in values_of_plain_trial(inspect.currentframe()).items()}
    everyone = group.all_gather_object("the comparison of trials", own)
    for name in dict.fromkeys(name for each in everyone for name in each):
        held = ranks_by_value((group.members[rank], each[name]) for rank, each in enumerate(everyone) if name in each)
        if len(held) > 1:
            raise ValueError(
                f"The ranks run Optuna trials of their own, and have drawn different values for {name!r} "
                f"({'; '.join(f'{ranks}: {value}' for value, ranks in held.items())}), but they train one model "
                "together. Call hf_ddp_ext.optimize(objective, ...) on every rank in place of "
                "study.optimize(objective, ...), which gives all ranks the same values. If a library calls Optuna "
                "for you, as SetFit's hyperparameter_search does, build and train its trainer in such an objective."
            )
