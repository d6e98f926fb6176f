"""Windows builds of Python and torch, under Wine. `.ci/windows` sets them up."""

import json
import os
from pathlib import Path

import pytest
from filelock import FileLock

import lab
import toys
from commands import PROJECT, SCRIPT, TRAINING, UNEDITED, Command, result_in, results_in
from hf_ddp_ext.search.study.storage import load_study
from toys import save_tiny

PYTHON = Path(os.environ.get("WINDOWS_PYTHON", lab.LABS / "windows"))


def windows(path):
    return "Z:" + str(path).replace("/", "\\")


def launch(folder, script, *words, command="launch"):
    lab.need_programs("wine")
    lab.need((PYTHON / "ready").exists(), "Windows Python")
    env = lab.NO_PROXY | {
        "WINEPREFIX": str(PYTHON / "prefix"),
        "WINEDEBUG": "-all",
        "WINEPATH": windows(PYTHON / "Library" / "bin"),
        "WINEDLLOVERRIDES": "ucrtbase,vcruntime140,vcruntime140_1,msvcp140=n,b",
        "KMP_AFFINITY": "disabled",
        "PYTHONPATH": windows(PROJECT / "src"),
        "PYTHONDONTWRITEBYTECODE": None,
    }
    flags = ["-m", "hf_ddp_ext", command, "--nproc-per-node", "2", windows(script), *words]
    # Python cannot start there unless its output is a pipe.
    piped = ["bash", "-c", 'set -o pipefail; "$@" 2>&1 | cat', "bash", "wine", PYTHON / "python.exe", *flags]
    # A prefix has one Wine server, which cannot serve a second namespace and ends with the first.
    with FileLock(PYTHON / "in-use"):
        running = Command(lab.isolated(piped), folder, env)
        return running.wait(600), running.output


@pytest.mark.parametrize(
    ("job", "ends"),
    [
        ("search", "COMPLETE FAIL COMPLETE PRUNED"),
        pytest.param("parallel", "COMPLETE FAIL COMPLETE COMPLETE", marks=pytest.mark.long),
    ],
)
def test_a_search_with_a_journal(tmp_path, job, ends):
    code, output = launch(tmp_path, SCRIPT, job)
    assert code == 0 and "Windows has no NCCL" in output, output
    count, result = results_in(tmp_path)
    assert count == 2 and result.startswith(f"2 ranks {ends}")


@pytest.mark.long
def test_a_sweep_of_an_unedited_script(tmp_path):
    """Each run of the script imports anew there, which takes most of a minute, so one trial has to do."""
    text = 'method: grid\nparameters:\n  note: {value: "it\'s 5% & é"}\n'
    (tmp_path / "sweep.yaml").write_text(text, encoding="utf-16", newline="\r\n")
    words = [windows(UNEDITED), *TRAINING, "--output_dir=out"]
    code, output = launch(tmp_path, tmp_path / "sweep.yaml", *words, command="sweep")
    assert code == 0 and "'note=it''s 5% & " in output, output
    (trial,) = load_study(tmp_path / "hf-ddp-studies/sweep/study.log", "sweep").trials
    for folder in (tmp_path / "hf-ddp-studies/sweep/run-0/files/out", tmp_path / "out"):
        result = result_in(folder)
        assert (result["loss"], result["ranks"], result["note"]) == (trial.value, 2, "it's 5% & é")
    assert not (tmp_path / ".hf-ddp-undo").exists()


def test_a_hang_is_reported(tmp_path):
    code, output = launch(tmp_path, SCRIPT, "hang", "--ddp_hang_timeout", "5")
    assert code == 1 and "on_step_end" in output, output
    assert json.loads((tmp_path / "out" / "hf_ddp_ext_report.json").read_text())["rank"] == 1


@pytest.mark.long
@pytest.mark.parametrize(
    ("script", "build", "words", "product"),
    [
        ("hpo/run_hpo.py", toys.classifier, ["--n_trials=2"], "report.html"),
        (
            "run_summarization/run_summarization.py",
            toys.translator,
            ["--do_train", "--do_predict", "--max_target_length=6"],
            "generated_predictions.txt",
        ),
    ],
    ids=["hpo", "summarization"],
)
def test_the_examples(tmp_path, script, build, words, product):
    save_tiny(build(), tmp_path / "tiny")
    code, output = launch(
        tmp_path,
        PROJECT / "examples" / script,
        "--model_name_or_path=tiny",
        "--output_dir=out",
        "--max_steps=2",
        *words,
    )
    assert code == 0 and (tmp_path / "out" / product).exists(), output
