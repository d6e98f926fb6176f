"""On the coordinator: who has written which of the project's files, and whether any that was read has been edited."""

import os
from contextlib import suppress

import optuna
from optuna.trial import TrialState

from hf_ddp_ext.errors import StudyRefused
from hf_ddp_ext.runner.sweep import edits
from hf_ddp_ext.runner.sweep.record import SweepRecord
from hf_ddp_ext.runner.task import Inputs, Reading, Writing
from hf_ddp_ext.search.study.records import TrialRecord

_MOST_PATHS = 500


class Ledger:
    """Answers the trials' requests about files. `study` is where it keeps what it learns."""

    def __init__(self, study: optuna.Study) -> None:
        self._study = study
        self._writers: dict[str, tuple[str, int]] = {}
        self._holder: tuple[str, int] | None = None
        """The trial that is writing its results. Others wait, so that it reads back what it wrote itself."""

    def serve(self, study: optuna.Study, request: object) -> bool:
        """`study` is the one that the asking trial belongs to, which may be that of the verdict."""
        if isinstance(request, Writing):
            return self._may_write(study, request)
        if isinstance(request, Reading):
            path = relative(request.path)
            return path in SweepRecord.of(self._study).outputs and self._writers.get(path) != (
                study.study_name,
                request.number,
            )
        assert isinstance(request, Inputs)
        self.note_inputs(request)
        return True

    def _may_write(self, study: optuna.Study, request: Writing) -> bool:
        asker = (study.study_name, request.number)
        if not request.in_training:
            if self._holder not in (None, asker) and self._holder_is_running(study):
                return False
            self._holder = asker
        if not request.is_folder:
            path = relative(request.path)
            self._writers[path] = asker
            record = SweepRecord.of(self._study)
            outputs = list(dict.fromkeys([*record.outputs, path]))[:_MOST_PATHS]
            SweepRecord.update(
                self._study, outputs=outputs, writes_in_training=record.writes_in_training or request.in_training
            )
        return True

    def _holder_is_running(self, study: optuna.Study) -> bool:
        running = study.get_trials(deepcopy=False, states=[TrialState.RUNNING])
        return any(
            (study.study_name, each.number) == self._holder and not TrialRecord.of(each).paused for each in running
        )

    def note_inputs(self, inputs: Inputs) -> None:
        record = SweepRecord.of(self._study)
        caches = list(dict.fromkeys([*record.caches, *map(relative, inputs.made)]))[:_MOST_PATHS]
        written = {*caches, *record.outputs}
        files = {path: digest for path, digest in record.files.items() if path not in written}
        read = [path for path in map(relative, inputs.read) if path not in written]
        if edited := edits.changed({path: files[path] for path in read if path in files}):
            raise StudyRefused(
                f"{', '.join(edited)} has been edited during the sweep, so new scores cannot be compared with the "
                "earlier ones. Undo that, or run the command again with --study-name or --allow-changes."
            )
        new = {path: digest for path in read[: _MOST_PATHS - len(files)] if (digest := edits.digest(path))}
        facts = {
            "held_out": inputs.held_out or record.held_out,
            "drew_unseeded": inputs.drew_unseeded or record.drew_unseeded,
        }
        SweepRecord.update(self._study, files=new | files, caches=caches, **facts)


def relative(path: str) -> str:
    """A project may be moved or copied with its study."""
    with suppress(ValueError):  # it is on another drive
        return os.path.relpath(path)
    return path
