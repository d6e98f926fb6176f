"""How a sweep's values reach a script's parsers, and which changes a study takes. No process is started."""

import argparse
import json
import multiprocessing
import sys
from pathlib import Path

import optuna
import pytest
from optuna.trial import TrialState

from hf_ddp_ext.errors import SetupError
from hf_ddp_ext.scripts.run.script import Script
from hf_ddp_ext.scripts.sweep import changes, probe, result
from hf_ddp_ext.scripts.sweep.record import Record
from hf_ddp_ext.scripts.sweep_file import sampling
from hf_ddp_ext.scripts.sweep_file.file import read
from hf_ddp_ext.search import compat

SCRIPT = Script("train.py")
PARSERS = """
import argparse, json
first = argparse.ArgumentParser()
first.add_argument("--shuffle", action=argparse.BooleanOptionalAction, default=True)
first.add_argument("--bias", action="store_true", default=True)
first.add_argument("--without_bias", dest="bias", action="store_false")
first.add_argument("--always", action="store_true", default=True)
first.add_argument("--twice", action="store_true")
first.add_argument("--typed", type=bool)
first.add_argument("--length", type=int, default=1024)
first.add_argument("--limit", type=int)
first.add_argument("--sizes", type=json.loads)
first.add_argument("--tag", action="append")
first.add_argument("--names", nargs="+")
options, rest = first.parse_known_args()
second = argparse.ArgumentParser()
second.add_argument("--late", action="store_true")
second.add_argument("--output_dir", default="later")
options = second.parse_args(rest, options)
"""


@pytest.fixture(autouse=True)
def in_a_folder_and_leaving_no_trace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    monkeypatch.setattr(sys, "path", list(sys.path))
    method = multiprocessing.get_start_method(allow_none=True)
    Path("train.py").write_text(PARSERS)
    yield
    multiprocessing.set_start_method(method, force=True)


def file_of(parameters, fixed="", **more):
    entries = {name: {"values": values} for name, values in parameters.items()}
    Path("sweep.json").write_text(json.dumps({"method": "grid", "parameters": entries, **more}))
    file = read(Path("sweep.json"))
    file.command.arguments += fixed.split()
    return file


def parsed(words):
    sys.argv[1:], names = words, {}
    exec(PARSERS, names)
    return vars(names["options"])


@pytest.mark.parametrize(
    ("parameters", "fixed"),
    [
        ({"shuffle": [False, True], "bias": [False, True]}, ""),
        ({"shuffle": [False, True], "bias": [False, True]}, "--shuffle --bias"),
        ({"limit": [3, None]}, ""),
        ({"sizes": [[1, 2], [3]], "tag": [["a", "b"], ["c"]], "names": [["d", "e"], ["f"]]}, ""),
        ({"twice": [True, False], "late": [False, True]}, ""),
    ],
    ids=["on by default", "also fixed", "null", "lists", "two parsers"],
)
def test_the_script_gets_the_value_that_was_drawn(parameters, fixed):
    file = file_of(parameters, fixed)
    assert probe.probe(SCRIPT, file, []).default_output_dir == "later"
    for row in zip(*parameters.values(), strict=True):
        values = dict(zip(parameters, row, strict=True))
        assert values.items() <= parsed([*fixed.split(), *file.command.flags(values)]).items()


@pytest.mark.parametrize(
    ("parameters", "fixed", "message"),
    [
        ({"always": [True, False]}, "", "false cannot be passed to --always"),
        ({"typed": [True, False]}, "", "false cannot be passed to --typed"),
        ({"twice": [True, False]}, "--twice", "false cannot be passed to --twice: the script would take True"),
        ({"limit": [3, None]}, "--limit 5", "null cannot be passed to --limit: the script would take 5"),
        ({"length": [3, None]}, "", "null cannot be passed to --length: the script would take 1024"),
        ({"shuffle": [True, None], "late": [True, False]}, "", "null cannot be passed to --shuffle"),
        ({"limit": [3, "many"], "late": [True, False]}, "", "--limit: invalid int value: 'many'"),
    ],
)
def test_a_value_that_cannot_reach_the_script_is_refused(parameters, fixed, message):
    with pytest.raises(SetupError, match=message):
        probe.probe(SCRIPT, file_of(parameters, fixed), [])


def test_without_argparse_null_is_refused_beside_the_same_fixed_flag():
    Path("train.py").write_text("from hf_ddp_ext.runner import hooks\nhooks.before_arguments[-1]()")
    with pytest.raises(SetupError, match="null cannot be passed to --limit"):
        probe.probe(SCRIPT, file_of({"limit": [3, None]}, "--limit=5"), [])


def test_a_lone_file_of_settings_is_named_when_a_flag_is_missed():
    Path("train.py").write_text(PARSERS.replace("default=1024", "required=True"))
    with pytest.raises(SetupError, match=r"required: --length.* cfg\.json only if it is the sole argument"):
        probe.probe(SCRIPT, file_of({"limit": [1, 2]}, "cfg.json"), [])


GRID = {"limit": [1, 2], "names": [["a", "b"], ["c"]]}
FIXED = "--length 8 --twice"


def study_with(kind):
    """A study begun with GRID and FIXED, and one trial."""
    file = file_of(GRID, FIXED)
    study = optuna.create_study(sampler=sampling.sampler_for(file))
    changes.check(study, SCRIPT, file, False)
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
            changes.check(study, SCRIPT, file, False)
    changes.check(study, SCRIPT, file, bool(refused))
    assert "secret" not in repr(Record.of(study))


def test_a_record_of_version_1_keeps_its_false_starts(caplog):
    study = study_with("complete")
    compat.set_study_attr(study, "hf_ddp_ext:sweep", {"version": 1, "false_starts": [4], "setup": "0123456789abcdef"})
    changes.check(study, SCRIPT, file_of(GRID, FIXED), False)
    assert Record.of(study).false_starts == [4] and "no record of its fixed flags" in caplog.text


@pytest.mark.parametrize("parameters", [{"limit": [1, 2]}, {"limit": [2], "names": [["c"]]}], ids=["removed", "fixed"])
def test_the_printed_command_has_the_values_that_the_best_trial_had(capsys, parameters):
    best, file = study_with("complete").best_trial, file_of(parameters, FIXED)
    probe.probe(SCRIPT, file, [])
    result.show(best, SCRIPT, file, [], 1)
    options = argparse.Namespace(**parsed(capsys.readouterr().out.splitlines()[-1].split()[3:]))
    assert (options.limit, options.names, options.length) == (1, ["a", "b"], 8)
