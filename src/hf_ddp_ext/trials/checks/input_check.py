"""Proving that an objective's data, model or arguments have changed since another trial, by calling it again.

A trial's digests may differ from another's only because its values do. So the objective is left at its first call of
a trainer, and is called with the other trial's values up to the same place. If it then builds something else than it
did for that trial, and builds the same twice, it has changed. Otherwise it is called again for its own trial.
"""

import gc
import random
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np
import optuna
import torch

from hf_ddp_ext.errors import RankFailure, SearchRefused
from hf_ddp_ext.patching import Patcher
from hf_ddp_ext.search import compat
from hf_ddp_ext.search.coordinator.changes import TrialDigests
from hf_ddp_ext.search.study import digests
from hf_ddp_ext.search.study.digests import Named
from hf_ddp_ext.search.worker.active_trial import ActiveTrial
from hf_ddp_ext.search.worker.replay_trial import ReplayTrial
from hf_ddp_ext.trainer.data.random_state import RandomState

_OP = "the comparison of the trials' data"


class _LeaveObjective(BaseException):
    """Raised on all ranks at a trainer's first call. It is no `Exception`, so that the objective cannot catch it."""


class InputCheck:
    """Calls the objective of one trial. `TrialChecks` hands it the digests of the first trainer of each call."""

    def __init__(self, objective: Callable[[optuna.Trial], object], active: ActiveTrial) -> None:
        self._objective = objective
        self._active = active
        self._other: TrialDigests | None = None
        self._replayed: Named = {}

    def run(self) -> object:
        """Collective: return the objective's result, or raise if it no longer builds what it did."""
        active = self._active
        if not active.order.wants_inputs:
            return self._objective(active.trial)
        random_state = RandomState.capture()
        active.hear_inputs = self._ask
        with suppress(_LeaveObjective):
            return self._objective(active.trial)
        assert self._other is not None
        self._refuse_on_proof(self._other)
        gc.collect()
        random_state.restore()
        active.hear_inputs = self._tell_as_explained
        return self._objective(active.trial)

    def _ask(self, own: TrialDigests) -> None:
        self._other = self._active.ask_once(_OP, lambda: self._active.trial.client.call(own))
        if self._other:
            raise _LeaveObjective

    def _tell_as_explained(self, own: TrialDigests) -> None:
        if self._active.is_leader:
            self._active.trial.client.call(replace(own, stage="explained"))

    def _refuse_on_proof(self, other: TrialDigests) -> None:
        first = self._replay(other.number, seed=1)
        changed = digests.differing(other.named, first)
        if changed:
            second = self._replay(other.number, seed=2)
            changed = [name for name in changed if name in second and not digests.differ(first[name], second[name])]
        if changed and other.is_shard:
            raise SearchRefused(
                "Trials that run side by side have different presharded data, so each sees only a part of it. Shard "
                "it inside the objective, by torch.distributed's rank and world size, or leave ranks_per_trial out."
            )
        if changed:
            raise digests.refusal(self._active.trial.study.study_name, changed, other.named, first)

    def _replay(self, number: int, seed: int) -> Named:
        """Collective: return what the objective builds from a trial's values, or nothing if that cannot be seen."""
        active = self._active
        gc.collect()
        trial = ReplayTrial.of(active.trial.study, number)
        # Trainer has seeded the generators, so an unseeded split would otherwise come out the same each time.
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        self._replayed = {}
        active.hear_inputs = self._note_and_leave
        try:
            with Patcher() as patcher:
                compat.allow_late_stop(patcher)
                self._objective(trial)
        except RankFailure:
            raise
        except (_LeaveObjective, Exception):
            pass  # That the objective no longer accepts those values proves nothing about its data.
        return active.job.group.broadcast_object(_OP, {} if trial.missing else self._replayed)

    def _note_and_leave(self, own: TrialDigests) -> None:
        self._replayed = own.named
        raise _LeaveObjective
