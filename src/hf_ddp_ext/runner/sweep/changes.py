"""Whether a command may go on with a study that an earlier one began."""

import hashlib
import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import optuna
from optuna.distributions import check_distribution_compatibility
from optuna.trial import FrozenTrial, TrialState

from hf_ddp_ext.errors import SetupError
from hf_ddp_ext.log import logger
from hf_ddp_ext.runner.script.flags import Value, as_text
from hf_ddp_ext.runner.script.program import Script
from hf_ddp_ext.runner.sweep import edits
from hf_ddp_ext.runner.sweep.record import SweepRecord
from hf_ddp_ext.runner.sweep_file import sampling
from hf_ddp_ext.runner.sweep_file.command import Command
from hf_ddp_ext.runner.sweep_file.file import SweepFile, is_constant
from hf_ddp_ext.search.study.records import TrialRecord

_HARMLESS = re.compile(
    r"(--)?(ddp_\w*timeout|report_to|run_name|logging_dir|log_level\w*|disable_tqdm|save_total_limit|cache_dir|token"
    r"|push_to_hub|hub_\w+)"
)
"""The flags that change no score."""
_METRIC = "the metric"


def with_other_values(study: optuna.Study, file: SweepFile) -> str | None:
    """Return a parameter whose list or kind of values has changed, which Optuna cannot mix in one study."""
    trials = study.get_trials(deepcopy=False)
    for name, earlier in {name: each for trial in trials for name, each in trial.distributions.items()}.items():
        try:
            if name in file.searched:
                check_distribution_compatibility(earlier, sampling.distribution_of(file.searched[name]))
        except ValueError:
            return name
    return None


def has_only_false_starts(study: optuna.Study) -> bool:
    return {trial.number for trial in study.get_trials(deepcopy=False)} <= set(SweepRecord.of(study).false_starts)


def check(
    study: optuna.Study, script: Script, file: SweepFile, allows_changes: bool, switches: Collection[str] = ()
) -> None:
    """Raise SetupError if the study's scores or checkpoints were made with another command. Otherwise record this.

    `switches` are the script's flags that take no value.
    """
    begin_again = "Pass --study-name to begin a new study"
    if name := with_other_values(study, file):
        raise SetupError(
            f"The study {study.study_name!r} has trials with another list or kind of values for {name!r}, which "
            f"Optuna cannot mix with these. {begin_again}."
        )
    record = SweepRecord.of(study)
    setup = _setup(script, file, switches)
    trials = study.get_trials(deepcopy=False)
    edited = edits.changed(record.files) if _has_work(trials) else []
    if changed := [*_changes(trials, record.setup or setup, setup, file), *edited]:
        news = f"The study {study.study_name!r} has scores or checkpoints from before a change to {', '.join(changed)}."
        if not allows_changes:
            raise SetupError(f"{news} {begin_again}, or --allow-changes to go on with them all the same.")
        logger.warning(f"{news} They are used as they are, and may not be comparable with this job's.")
    elif not record.setup and trials:
        logger.warning(f"The study {study.study_name!r} has no record of its fixed flags, so a change goes unnoticed.")
    files = {path: digest for path, digest in record.files.items() if path not in edited} if _has_work(trials) else {}
    replace(record, setup=setup, files=files).save(study)


def _has_work(trials: Sequence[FrozenTrial]) -> bool:
    return any(trial.state in (TrialState.COMPLETE, TrialState.PRUNED) or _will_resume(trial) for trial in trials)


def _changes(trials: Sequence[FrozenTrial], before: dict[str, str], now: dict[str, str], file: SweepFile) -> list[str]:
    """Name what has changed for the trials that this job would compare its own with, or would resume."""
    retried = {TrialRecord.of(trial).retry_of for trial in trials}
    pending = [trial for trial in trials if trial.number not in retried and _will_resume(trial)]
    scored = [trial for trial in trials if trial.state in (TrialState.COMPLETE, TrialState.PRUNED)]
    scored += [trial for trial in pending if _has_scores(trial)]
    changed = {name for name in before | now if before.get(name) != now.get(name)}
    if not scored:
        changed = changed - {_METRIC} if pending else set()
    # A searched flag may become a fixed one, since each finished trial holds its own value of it.
    for name in scored[0].params if scored else ():
        if (key := _key(file.command.dashes + name)) not in before and all(name in each.params for each in scored):
            changed.discard(key)
    for trial in pending if file.method != "tune" else ():  # `tune` chooses its trials' names as it goes
        names = {*trial.params, *trial.system_attrs.get("fixed_params", ())}
        changed |= {_key(file.command.dashes + name) for name in names ^ set(file.searched)}
    return sorted(changed)


def _will_resume(trial: FrozenTrial) -> bool:
    """Tell whether a trial was cut short, and has a score or a checkpoint to go on from."""
    record = TrialRecord.of(trial)
    if trial.state.is_finished() and not record.replaced:
        return False
    folders = [Path(root, name) for root in record.roots for name in record.folders]
    return _has_scores(trial) or any(any(folder.rglob("checkpoint-*")) for folder in folders)


def _has_scores(trial: FrozenTrial) -> bool:
    record = TrialRecord.of(trial)
    return bool(trial.intermediate_values or record.reported or record.paused)


def _setup(script: Script, file: SweepFile, switches: Collection[str]) -> dict[str, str]:
    """Return a digest of each thing that the scores depend on. The values are not stored, as they may be secret."""
    command = file.command
    constants = {name: each.restore(each.at(0)) for name, each in file.parameters.items() if is_constant(each)}  # type: ignore[arg-type]
    parts = {"the script's name": [os.path.basename(script.name)], _METRIC: [file.metric.canonical_name]}
    key = "the arguments before the first flag"
    for word in [*command.arguments, *_as_recorded(constants, command, switches)]:
        flag, equals, value = word.partition("=")
        if re.fullmatch(r"--?[A-Za-z][\w./-]*", flag) or (equals and not command.dashes):
            parts.setdefault(key := _key(flag), []).extend([value] if equals else [])
        else:
            parts.setdefault(key, []).append(word)
    return {
        name: hashlib.sha256(ascii(words).encode()).hexdigest()[:16]
        for name, words in parts.items()
        if not _HARMLESS.fullmatch(name)
    }


def _as_recorded(constants: Mapping[str, Value], command: Command, switches: Collection[str]) -> list[str]:
    """Return the file's constants as the flags of which a stored study has digests."""
    words = []
    for name, value in constants.items():
        flag = command.dashes + name
        if isinstance(value, bool) and (name in switches or command.macro == "${args_no_boolean_flags}"):
            words += [flag] if value else []
        elif isinstance(value, list) and command.dashes:
            words += [flag, *map(as_text, value)]
        elif value is not None:
            words.append(f"{flag}={as_text(value)}")
    return words


def _key(flag: str) -> str:
    """HfArgumentParser takes both --max-steps and --max_steps."""
    return re.sub(r"(?<=\w)-", "_", flag)
