"""One trial of a sweep, as its agents see it: draw the values, run the script as a job, and pass on how it ended."""

import math
import os
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from hf_ddp_ext.errors import Preempted
from hf_ddp_ext.runner.agent.supervisor import Agent
from hf_ddp_ext.runner.script.flags import Value
from hf_ddp_ext.runner.sweep.setting import Setting
from hf_ddp_ext.runner.task import Inputs, Result, Trial
from hf_ddp_ext.search.goals import Goal
from hf_ddp_ext.search.worker.active_trial import ActiveTrial, Paused, PrunedTogether
from hf_ddp_ext.search.worker.shared_trial import SharedTrial


@dataclass
class Draw:
    """What one trial is to run with."""

    values: Mapping[str, Value]
    shown: Mapping[str, Value] | None = None
    """The values for its printed command, where those are more than it is given."""
    changes: Mapping[str, Any] = field(default_factory=dict)
    """Fields of `Trial` that differ from the usual."""
    folder: str | None = None


class ScriptObjective:
    """The function that the search calls for each trial."""

    def __init__(self, setting: Setting, agent: Agent, outputs: list[str], stops_early: bool) -> None:
        self._setting = setting
        self._agent = agent
        self._outputs = [os.path.abspath(path) for path in outputs]
        self._stops_early = stops_early
        self._began = time.time() - 2  # some file systems round their times
        self._evaluates_itself = False

    def drawing_by(self, draw: Callable[[SharedTrial], Draw]) -> Callable[[ActiveTrial], float]:
        return lambda active: self._run(active, draw(active.trial))

    def _run(self, active: ActiveTrial, draw: Draw) -> float:
        setting = self._setting
        group = active.job.group
        active.tell_goal(Goal(setting.file.metric.name))
        name = active.folder(setting.root, draw.folder or f"run-{active.trial.number}", records_root=True)
        folder = os.path.join(setting.root, name)
        if active.is_leader:
            active.trial.note(command=setting.command_for(draw.shown or draw.values, folder))
        active.stale.make_room()
        kind = Trial(
            active.order, setting.root, name, setting.file.metric, self._outputs, self._began, self._stops_early
        )
        kind = replace(kind, evaluates_itself=self._evaluates_itself, **draw.changes)
        task = setting.task(kind, draw.values, folder, os.path.join(folder, "trainer-0"), group.size)
        # Under the scheduler, groups that have seen different trials may join.
        kind.evaluates_itself = group.any("the start of the script", [kind.evaluates_itself])[0]
        return self._conclude(active, self._agent.run(task, group.members, active.trial.client))

    def _conclude(self, active: ActiveTrial, result: Result) -> float:
        active.progress = result.progress
        active.metrics = result.metrics or None
        if result.report:
            raise result.report.as_exception()
        if result.end == "preempted":
            raise Preempted
        if active.is_leader:
            active.trial.client.call(Inputs(result.read, result.made, result.held_out, result.drew_unseeded))
        if result.end != "complete":
            active.has_paused = result.end == "paused"
            raise Paused if active.has_paused else PrunedTogether
        self._evaluates_itself = result.evaluates_itself
        return math.nan if result.score is None else result.score
