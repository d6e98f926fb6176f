"""The final run, which does what the printed command does, with the values that we advise."""

import hashlib
import os
import time
from collections.abc import Mapping
from dataclasses import asdict

import optuna

from hf_ddp_ext.errors import Preempted
from hf_ddp_ext.experiment import on_rank_0
from hf_ddp_ext.log import logger
from hf_ddp_ext.monitor.job import Job
from hf_ddp_ext.runner.agent.supervisor import Agent
from hf_ddp_ext.runner.child.files import is_weights
from hf_ddp_ext.runner.script.flags import Value
from hf_ddp_ext.runner.sweep import continuing, edits
from hf_ddp_ext.runner.sweep.script_setup import ScriptSetup
from hf_ddp_ext.runner.task import ChildResult, FileUse, FinalRun
from hf_ddp_ext.search.study.final_record import FinalRecord, stamp
from hf_ddp_ext.search.study.records import StudyRecord
from hf_ddp_ext.trials.scoring.score_messages import ScoreRequest
from hf_ddp_ext.tuner.budget import Budget
from hf_ddp_ext.tuner.referee import ScoringRecord

FOLDER = "final-run"


def digest_of(setup: ScriptSetup, values: Mapping[str, Value]) -> str:
    """Return a text that is the same for two final runs only if they do the same."""
    code = edits.digest(str(setup.script.path))
    parts = (setup.command_for(values, ""), code)
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]


def was_begun_before(study: optuna.Study, checkpoint: str) -> bool:
    """Tell whether a checkpoint may be that of this study's own final run."""
    record = FinalRecord.of(study)
    return record is not None and record.began <= os.path.getmtime(checkpoint)


class FinalRunner:
    """Starts the final run, and records how it went. Its `run` is collective, and only rank 0 has the study."""

    def __init__(self, job: Job, agent: Agent, setup: ScriptSetup, budget: Budget) -> None:
        self._job = job
        self._agent = agent
        self._setup = setup
        self._budget = budget
        self._folder = os.path.join(setup.study_dir, FOLDER)

    def run(
        self, study: optuna.Study | None, values: Mapping[str, Value], request: ScoreRequest, length: float
    ) -> bool:
        """Return whether the script's files are now those of these values."""
        if on_rank_0(self._job, self._is_done, study, values):
            return True
        if not on_rank_0(self._job, self._begin, study, values, length):
            return False
        ranks = self._setup.launch.ranks
        result = self._agent.run(self._setup.task(FinalRun(request), values, self._folder, ranks), range(ranks))
        if result.end == "preempted":
            raise Preempted
        on_rank_0(self._job, self._end, study, result)
        return result.report is None

    def _is_done(self, study: optuna.Study, values: Mapping[str, Value]) -> bool:
        record = FinalRecord.of(study)
        return bool(
            record and record.digest == digest_of(self._setup, values) and record.has_ended and record.is_intact()
        )

    def _begin(self, study: optuna.Study, values: Mapping[str, Value], length: float) -> bool:
        setup = self._setup
        earlier = FinalRecord.of(study)
        digest = digest_of(setup, values)
        if setup.findings.resumes_from and not (earlier and earlier.digest == digest and not earlier.has_ended):
            logger.error(
                f"There is no final run, because {setup.script.name} would resume from {setup.findings.resumes_from}. "
                "Move that checkpoint away, and run the same command again."
            )
            return False
        if self._budget.seconds_left < length * self._budget.seconds_each:
            logger.error("There is no time for the final run within --timeout. Run the same command again to get it.")
            return False
        began = earlier.began if earlier and setup.findings.resumes_from else time.time() - 2  # disks round their times
        StudyRecord.update(study, final_run=asdict(FinalRecord(digest, began)))
        logger.info(
            f"The final run begins: {setup.command_for(values, self._folder)}\nIts output is in {self._folder}."
        )
        return True

    def _end(self, study: optuna.Study, result: ChildResult) -> None:
        if result.report:
            tail = "\n".join(result.report.traceback.splitlines()[-20:])
            logger.error(f"{tail}\nThe final run has failed. {result.report.cause}".lstrip())
            return
        continuing.note_files(study, FileUse([], result.files.rewritten if result.files else []))
        record = FinalRecord.of(study)
        assert record is not None and result.score is not None
        record.has_ended = True
        record.score = None if result.score.value is None else str(result.score.value)
        record.has_other_rows = result.score.validation not in ("", *ScoringRecord.of(study).exact)
        record.files = {path: stamp(path) for path in result.written[:50]}
        if result.written and is_weights(result.written[0]):
            record.model = os.path.dirname(result.written[0])
        StudyRecord.update(study, final_run=asdict(record))
