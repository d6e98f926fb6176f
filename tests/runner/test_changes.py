"""Which changes to its command a sweep's study takes. No process is started."""

import json
from pathlib import Path

import optuna
import pytest
from optuna.trial import TrialState

from hf_ddp_ext.errors import SetupError
from hf_ddp_ext.runner.script.program import Script
from hf_ddp_ext.runner.sweep import continuing, edits
from hf_ddp_ext.runner.sweep.record import SweepRecord
from hf_ddp_ext.runner.sweep.script_setup import ScriptSetup
from hf_ddp_ext.runner.sweep_file import sampling
from hf_ddp_ext.runner.sweep_file.file import read
from hf_ddp_ext.search import compat
from hf_ddp_ext.search.study.digests import DigestRecord

SCRIPT = Script("train.py")


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def file_of(parameters, fixed="", **more):
    entries = {name: {"values": values} for name, values in parameters.items()}
    Path("sweep.json").write_text(json.dumps({"method": "grid", "parameters": entries, **more}))
    file = read(Path("sweep.json"))
    file.command.arguments += fixed.split()
    return file


def check(study, file, allows_changes):
    file.metric.name = file.metric.name or "eval_loss"
    file.metric.goal = "minimize"
    continuing.check(study, [ScriptSetup(SCRIPT, file)], allows_changes)


GRID = {"limit": [1, 2], "names": [["a", "b"], ["c"]]}
FIXED = "--length 8 --twice"


def study_with(kind):
    """A study begun with GRID and FIXED, and one trial."""
    file = file_of(GRID, FIXED)
    study = optuna.create_study(sampler=sampling.sampler_for(file))
    check(study, file, False)
    trial = study.ask()
    for name, parameter in file.searched.items():
        sampling.suggest(trial, name, parameter)
    compat.set_attrs(study, trial, {}, {"hf_ddp_ext": {"roots": ["out"], "folders": ["run-0"]}})
    if kind in ("saved", "failed"):
        Path("out/run-0/trainer-0/checkpoint-2").mkdir(parents=True)
    if kind in ("reported", "pruned"):
        trial.report(1.0, 2)
    if state := {"complete": TrialState.COMPLETE, "pruned": TrialState.PRUNED, "failed": TrialState.FAIL}.get(kind):
        study.tell(trial, 1.0 if kind == "complete" else None, state)
    return study


@pytest.mark.parametrize(
    ("kind", "parameters", "fixed", "metric", "refused"),
    [
        *((kind, GRID, "--length 9", "eval_loss", "--length, --twice") for kind in ("complete", "pruned", "saved")),
        ("reported", GRID, FIXED, "eval_f1", "the metric"),
        ("saved", {"limit": [1, 2]}, FIXED, "eval_loss", "--names"),
        ("complete", GRID | {"length": [8, 9]}, "--twice", "eval_loss", "--length"),
        ("complete", GRID | {"length": [8]}, "--report-to none --twice --hub_token=secret", "eval/loss", None),
        ("complete", GRID | {"limit": [2]}, FIXED, "eval_loss", None),
        ("saved", GRID, FIXED, "eval_f1", None),
        ("failed", GRID, "--length 9", "eval_loss", None),
        ("just begun", GRID, "--length 9", "eval_loss", None),
    ],
)
def test_a_study_refuses_the_changes_that_would_spoil_it(kind, parameters, fixed, metric, refused):
    study, file = study_with(kind), file_of(parameters, fixed, metric={"name": metric})
    if refused:
        with pytest.raises(SetupError, match=f"a change to {refused}. Pass"):
            check(study, file, False)
    check(study, file, bool(refused))
    assert "secret" not in repr(compat.study_attrs(study))


def test_a_record_of_version_1_keeps_its_false_starts(caplog):
    study = study_with("complete")
    compat.set_study_attr(study, "hf_ddp_ext:sweep", {"version": 1, "false_starts": [4], "setup": "0123456789abcdef"})
    DigestRecord().save(study)
    check(study, file_of(GRID, FIXED), False)
    assert SweepRecord.of(study).false_starts == [4] and "no record of its fixed flags" in caplog.text


@pytest.mark.parametrize(
    ("name", "first", "commented", "edited"),
    [
        (
            "a.py",
            "def f():\n    return 1",
            'def f():  # why\n    """What."""\n\n    return (1)',
            "def f():\n    return 2",
        ),
        ("a.yaml", "rate: 1", "# why\nrate:   1\n", "rate: 2"),
        ("a.json", '{"rate": 1}', '{\n  "rate": 1\n}', '{"rate": 2}'),
        ("a.csv", "text,label\n# a,1", "text,label\n# a,1", "text,label\n# a,20"),
    ],
)
def test_a_comment_is_no_edit(name, first, commented, edited):
    Path(name).write_text(first)
    recorded = {name: edits.digest(name)}
    for text, changed in ((commented, []), (edited, [name])):
        Path(name).write_text(text)
        assert edits.changed(recorded) == changed
