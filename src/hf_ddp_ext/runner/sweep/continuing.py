"""Whether a command may go on with a study that an earlier one began."""

import hashlib
import os
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import optuna
from optuna.distributions import check_distribution_compatibility
from optuna.trial import FrozenTrial, TrialState

from hf_ddp_ext.errors import SetupError, StudyRefused
from hf_ddp_ext.log import logger
from hf_ddp_ext.runner import accelerate_config
from hf_ddp_ext.runner.script.flags import Value, as_text
from hf_ddp_ext.runner.sweep import edits
from hf_ddp_ext.runner.sweep.record import SweepRecord
from hf_ddp_ext.runner.sweep.script_setup import ScriptSetup
from hf_ddp_ext.runner.sweep_file import sampling
from hf_ddp_ext.runner.sweep_file.command import Command
from hf_ddp_ext.runner.sweep_file.file import SweepFile
from hf_ddp_ext.runner.task import FileUse
from hf_ddp_ext.search.options import directions_of
from hf_ddp_ext.search.study import digests
from hf_ddp_ext.search.study.digests import DigestRecord, Named
from hf_ddp_ext.search.study.records import TrialRecord
from hf_ddp_ext.tuner.referee import Referee

_HARMLESS = re.compile(
    r"(--)?(ddp_\w*timeout|report_to|run_name|logging_dir|log_level\w*|disable_tqdm|save_total_limit|cache_dir|token"
    r"|output_dir|push_to_hub|hub_\w+)"
)
"""The flags that change no score."""
_METRIC = "the metric"
FLAG, FILE = "flag", "file"
"""The views under which the study's record of digests has the command's own."""
_MOST_FILES = 500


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


def check(study: optuna.Study, setups: Sequence[ScriptSetup], allows_changes: bool) -> None:
    """Raise SetupError if the study's scores or checkpoints were made with another command. Otherwise record this."""
    file = setups[0].file
    begin_again = "Pass --study-name to begin a new study"
    if name := with_other_values(study, file):
        raise SetupError(
            f"The study {study.study_name!r} has trials with another list or kind of values for {name!r}, which "
            f"Optuna cannot mix with these. {begin_again}."
        )
    if directions_of(study) != [file.metric.goal]:
        raise SetupError(f"The study {study.study_name!r} has another --goal than {file.metric.goal}. {begin_again}.")
    record = DigestRecord.of(study)
    trials = study.get_trials(deepcopy=False)
    flags = _flags(setups)
    probed = _probed(setups)
    changed = _changes(trials, _view(record, FLAG) or flags, flags, file)
    edited = edits.changed(_view(record, FILE))
    if _has_work(trials):
        changed = [*changed, *edited] or digests.differing(record.named, probed)  # the cause is of more use
    if changed:
        news = f"The study {study.study_name!r} has scores or checkpoints from before a change to {', '.join(changed)}."
        if not allows_changes:
            raise SetupError(f"{news} {begin_again}, or --allow-changes to go on with them all the same.")
        logger.warning(f"{news} They are used as they are, and may not be comparable with this job's.")
    elif trials and not _view(record, FLAG):
        logger.warning(f"The study {study.study_name!r} has no record of its fixed flags, so a change goes unnoticed.")
    if changed or not _has_work(trials):
        Referee(study).forget_script()
    files = {path: {FILE: digest} for path, digest in _view(record, FILE).items() if path not in edited}
    record.named = (files if _has_work(trials) else {}) | probed | {name: {FLAG: each} for name, each in flags.items()}
    record.save(study)
    for setup in setups:
        note_files(study, setup.files or FileUse([], []))


def _view(record: DigestRecord, view: str) -> dict[str, str]:
    return {name: views[view] for name, views in record.named.items() if view in views}


def note_files(study: optuna.Study, use: FileUse) -> None:
    """Record the files that a run has read. Raise StudyRefused if one has been edited since an earlier run read it."""
    sweep = SweepRecord.of(study)
    if new := [path for path in map(_relative, use.rewritten) if path not in sweep.rewritten]:
        sweep.rewritten += new
        sweep.save(study)
    record = DigestRecord.of(study)
    before = _view(record, FILE)
    known = {path: digest for path, digest in before.items() if path not in sweep.rewritten}
    read = [path for path in map(_relative, use.read) if path not in sweep.rewritten]
    if edited := edits.changed({path: known[path] for path in read if path in known}):
        raise StudyRefused(
            f"{', '.join(edited)} has been edited during the sweep, so new scores cannot be compared with the "
            "earlier ones. Undo that, or run the command again with --study-name or --allow-changes."
        )
    known = {path: digest for path in read[: _MOST_FILES - len(known)] if (digest := edits.digest(path))} | known
    if known != before:
        others = {name: views for name, views in record.named.items() if name not in before}
        record.named = others | {path: {FILE: digest} for path, digest in known.items()}
        record.save(study)


def _relative(path: str) -> str:
    """Return a path from the current folder, since a project may be moved or copied with its study."""
    with suppress(ValueError):  # it is on another drive
        return os.path.relpath(path)
    return path


def _probed(setups: Sequence[ScriptSetup]) -> Named:
    """Return the digests of the data, the model and the batch, under views that name the values they were made with."""
    found: Named = {"accelerate's config": {"variables": _digest(accelerate_config.settings())}}
    for setup in setups:
        facts = setup.findings.trainer
        values = _digest([*setup.script.words, *map(str, sorted(setup.probed_with.items()))])
        for name, views in (facts.digests | {"the global batch": {"size": str(facts.global_batch)}}).items():
            found.setdefault(name, {}).update({f"{values} {view}": digest for view, digest in views.items()})
    return found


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
    for name in {name for trial in scored[:1] for name in trial.params}:
        if (key := _key(file.command.dashes + name)) not in before and all(name in each.params for each in scored):
            changed.discard(key)
    if file.searched:  # `tune` chooses its trials' names as it goes
        for trial in pending:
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


def _flags(setups: Sequence[ScriptSetup]) -> dict[str, str]:
    """Return a digest of each part of the command that the scores depend on. The values may be secret."""
    first, *others = setups
    command = first.file.command
    constants = first.file.constants
    switches = first.findings.switches
    parts = {"the script's name": [os.path.basename(first.script.name)], _METRIC: [first.file.metric.canonical_name]}
    for second in others:
        parts["the second side"] = [*second.script.words, *second.file.command.arguments, str(second.file.constants)]
    key = "the arguments before the first flag"
    for word in [*command.arguments, *_as_recorded(constants, command, switches)]:
        flag, equals, value = word.partition("=")
        if re.fullmatch(r"--?[A-Za-z][\w./-]*", flag) or (equals and not command.dashes):
            parts.setdefault(key := _key(flag), []).extend([value] if equals else [])
        else:
            parts.setdefault(key, []).append(word)
    return {name: _digest(words) for name, words in parts.items() if not _HARMLESS.fullmatch(name)}


def _digest(words: list[str]) -> str:
    return hashlib.sha256(ascii(words).encode()).hexdigest()[:16]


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
    """Return one spelling of a flag. HfArgumentParser takes both --max-steps and --max_steps."""
    return re.sub(r"(?<=\w)-", "_", flag)
