"""Reading sweep files, and drawing values from them. No process is started."""

import json
import math
import random
import statistics
from functools import partial

import optuna
import pytest
from optuna.distributions import IntDistribution

from commands import PROJECT
from hf_ddp_ext import cli
from hf_ddp_ext.errors import SweepFileError
from hf_ddp_ext.runner.script.program import Script
from hf_ddp_ext.runner.sweep_file import sampling
from hf_ddp_ext.runner.sweep_file.document import MOST_BYTES
from hf_ddp_ext.runner.sweep_file.file import read

CLEAN = """\
# Für später
method: grid
metric:
  name: eval/loss
parameters:
  rate:
    values: [1e-5, 2.5E-4, 10_000, 2024-01-31, no, "3", café, null]
"""
RATES = [1e-5, 2.5e-4, 10000, "2024-01-31", "no", "3", "café", None]


@pytest.fixture
def file_of(tmp_path):
    def write_and_read(content, name="sweep.yaml"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read(tmp_path / name)

    return write_and_read


def one(entry, method="random"):
    return f"method: {method}\nparameters:\n  x: {entry}\n"


def drawn(file, count):
    study = optuna.create_study(sampler=sampling.sampler_for(file))
    for _ in range(count):
        trial = study.ask()
        yield sampling.values_of(file, partial(sampling.suggest, trial))
        study.tell(trial, trial.number % 3)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.encode("cp1252"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("  ", "\t").replace("\n", "\t\n"),
        CLEAN.replace("  ", "\xa0\xa0").replace(": ", ":\xa0"),
        f"---\n{CLEAN}...\n",
    ],
    ids=["clean", "bom", "utf-16", "cp1252", "cr", "tabs", "no-break spaces", "markers"],
)
def test_a_file_reads_alike_however_it_was_saved(file_of, content):
    file = file_of(content)
    assert file.parameters["rate"].stored == RATES and "eval_loss" in file.metric.spellings


def test_json_and_anchors(file_of):
    text = json.dumps({"method": "grid", "parameters": {"rate": {"values": RATES}}}, indent="\t")
    assert file_of(text.encode("utf-16"), "sweep.json").parameters == file_of(text).parameters
    assert file_of(text).parameters == file_of(CLEAN).parameters
    merged = file_of("method: grid\nparameters: {a: &a {min: 1, max: 3}, b: {<<: *a, max: 5}}")
    assert [each.size for each in merged.parameters.values()] == [3, 5]


BOMB = "a0: &a0 [1, 1, 1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "It is empty"),
        (one("{values: [1, 1e999]}"), "has the value inf"),
        (CLEAN.replace("    values", "    min: 1\n\t\tvalues"), "The file has tabs"),
        (CLEAN.replace("method", "methd"), "'methd' is not supported. Did you mean 'method'"),
        (CLEAN.replace("grid", "Bayesian"), "Did you mean 'bayes'"),
        (CLEAN.replace("name:", "goal: maximise\n  name:"), "metric.goal must be .* Did you mean 'maximize'"),
        (CLEAN + "method: random", 'duplicate key "method"'),
        (CLEAN + "run_cap: 2.5", "run_cap must be a whole number"),
        (CLEAN + "early_terminate: {type: hyperband}", "needs min_iter"),
        (CLEAN + "command: [accelerate, launch, --use_fsdp, a.py]", "the flag --use_fsdp"),
        (CLEAN + "command: [torchrun, --nnodes=2, a.py]", "the flag --nnodes"),
        (CLEAN + "command: [bash, train.sh, '${args}']", "cannot see into"),
        (CLEAN + "command: [python, a.py, '${args_jsn}']", "is not supported. Did you mean"),
        (CLEAN + "  output_dir: {values: [a, b]}", "output_dir cannot be searched"),
        (CLEAN + "  hub_token: {values: [a, b]}", "hub_token cannot be searched"),
        (CLEAN + "  --seed: {value: 1}", "without its dashes"),
        (CLEAN + " seed: 1", "Line 8 is not valid YAML"),
        (one("[1, 2]"), "parameters.x must hold keys and values, such as values"),
        (one("{values: []}"), "a list with at least one entry"),
        (one("{vaules: [1]}"), "Did you mean 'values'"),
        (one("{values: [[a, --push_to_hub]]}"), "would be a flag"),
        (one("{values: [1, 2], probabilities: [0.5, 0.7]}"), "2 numbers that add up to 1"),
        (one("\n    min: 0,001\n    max: 1"), "x.min must be a number such as 3, 0.01 or 1e-5, not '0,001'"),
        (one("{min: 1, max: 1e999}"), "x.max must be a number"),
        (one("{min: 3, max: 1}"), "Swap them"),
        (one("{min: 0, max: 8, q: 2}"), "x.q does not go with the distribution int_uniform"),
        (one("{min: 0.0, max: 1}", "grid"), "A grid cannot walk the values of 'x'"),
        (one("{distribution: log_uniform, min: 1e-5, max: 1e-3}"), "Use log_uniform_values"),
        (one("{distribution: log_uniform_values, min: 0, max: 1}"), "x.min must be above 0"),
        (one("{distribution: q_uniform, min: 0.1, max: 0.5}"), "x.q must be small enough"),
        (one("!!python/object/apply:print [1]"), "Line 3 is not valid YAML: could not determine a constructor"),
        ("#" * (MOST_BYTES + 1), "larger than"),
        ("[" * MOST_BYTES, "nested more than"),
        ("a: &a [*a]", "nested more than"),
        (BOMB, "anchors expand"),
        (b"\x80\x02\0\x01\xff\0\0\x07", "not Unicode text"),
    ],
    ids=lambda value: "" if len(value) > 45 else None,
)
def test_a_mistake_is_named(file_of, content, message):
    with pytest.raises(SweepFileError, match=f"sweep.yaml: .*{message}"):
        file_of(content)


@pytest.mark.parametrize(("content", "message"), [("[" * 9999, "nested more than"), ('{\n"a": [1}', "Line 2 is")])
def test_a_mistake_in_json_is_named(file_of, content, message):
    with pytest.raises(SweepFileError, match=message):
        file_of(content, "sweep.json")


@pytest.mark.parametrize(
    ("entry", "low", "median", "high"),
    [
        ("{min: 1, max: 5}", 1, 3, 5),
        ("{min: 1, max: 5.0}", 1, 3.0, 5),
        ("{distribution: q_uniform, min: 0.1, max: 0.5, q: 0.1}", 0.1, 0.3, 0.5),
        ("{distribution: log_uniform_values, min: 1e-3, max: '1e-1'}", 1e-3, 1e-2, 1e-1),
        ("{distribution: log_uniform, min: -3, max: -1}", math.exp(-3), math.exp(-2), math.exp(-1)),
        ("{distribution: inv_log_uniform, min: 1, max: 3}", math.exp(-3), math.exp(-2), math.exp(-1)),
        ("{distribution: inv_log_uniform_values, min: 0.1, max: 10}", 0.1, 1.0, 10),
        ("{distribution: q_log_uniform_values, min: 8, max: 128, q: 8}", 8, 32, 128),
        ("{distribution: normal, mu: 10, sigma: 2}", 0, 10.0, 20),
        ("{distribution: q_normal, mu: 10}", 5, 10, 15),
        ("{distribution: log_normal}", math.exp(-5), 1.0, math.exp(5)),
        ("{distribution: q_log_normal, mu: 2, sigma: 0.5}", 1, 7, 90),
        ("{distribution: beta, a: 2, b: 1}", 0, math.sqrt(0.5), 1),
        ("{values: [1, 2, 3], probabilities: [0.1, 0.2, 0.7]}", 1, 3, 3),
    ],
)
def test_each_distribution(file_of, entry, low, median, high):
    generator, parameter = random.Random(0), file_of(one(entry)).parameters["x"]
    values = [parameter.draw(generator) for _ in range(2001)]
    assert statistics.median(values) == pytest.approx(median, rel=0.1)
    values += [each["x"] for method in ("random", "bayes") for each in drawn(file_of(one(entry, method)), 12)]
    assert all(low <= value <= high and type(value) is type(median) for value in values)
    assert "q_" not in entry or max(len(str(value)) for value in values) <= 3


def test_a_huge_grid_is_walked_without_being_built(file_of):
    file = file_of(one("{min: 0, max: 999999999999}", "grid") + "  y: {values: [[a, b], {c: 1}, '[]']}")
    assert sampling.sampler_for(file).trials_left(optuna.create_study()) == 3 * 10**12
    points = [tuple(values.values()) for values in drawn(file, 4)]
    assert points == [(0, ["a", "b"]), (0, {"c": 1}), (0, "[]"), (1, ["a", "b"])]


def test_a_trial_that_is_queued_from_outside_takes_a_point_only_if_it_is_one(file_of):
    file = file_of(one("{distribution: q_uniform, min: 0.1, max: 0.4, q: 0.1}", "grid"))
    study, seen = optuna.create_study(sampler=sampling.sampler_for(file)), []
    study.enqueue_trial({"x": 0.3})
    study.add_trial(optuna.create_trial(params={"x": 9}, distributions={"x": IntDistribution(9, 9)}, value=1))
    while left := study.sampler.trials_left(study):
        seen.append((left, sampling.values_of(file, partial(sampling.suggest, study.ask()))["x"]))
    assert seen == [(4, 0.3), (3, 0.1), (2, 0.2), (1, 0.4)]


def test_the_command_and_the_bands(file_of, monkeypatch):
    monkeypatch.setenv("DATA", "a b")
    words = ["${env}", "${interpreter}", "-m", "${program}", "--data=${envvar:DATA}", 3, "${args_no_boolean_flags}"]
    more = {"program": "my.module", "command": words, "early_terminate": {"type": "hyperband", "max_iter": 50, "s": 3}}
    file = file_of(CLEAN + "".join(f"{key}: {json.dumps(value)}\n" for key, value in more.items()))
    assert (file.command.script, file.command.arguments) == (Script("my.module", True), ["--data=a b", "3"])
    assert file.hyperband.bands == [1, 5, 16]


@pytest.mark.parametrize(
    ("macro", "words"),
    [
        ("args_no_boolean_flags", ["--a", "--c=None", "--d=[1, 2]"]),
        ("args_no_hyphens", ["a=True", "b=False", "c=None", "d=[1, 2]"]),
        ("args_no_equals", ["--a", "True", "--b", "False", "--c", "None", "--d", "[1, 2]"]),
        ("args_append_hydra", ["+a=True", "+b=False", "+c=None", "+d=[1, 2]"]),
        ("args_override_hydra", ["++a=True", "++b=False", "++c=None", "++d=[1, 2]"]),
        ("args_json", ['{"a": true, "b": false, "c": null, "d": [1, 2]}']),
        ("args_json_file", ["values.json"]),
    ],
)
def test_each_macro(file_of, macro, words):
    command = file_of(CLEAN + f"command: [python, a.py, '${{{macro}}}']").command
    assert command.words({"a": True, "b": False, "c": None, "d": [1, 2], "LoraConfig.r": 4}, "values.json") == words


@pytest.mark.parametrize(
    ("start", "ranks", "variables"),
    [
        ("accelerate launch --num_processes 2 --mixed_precision=bf16", "2", {"ACCELERATE_MIXED_PRECISION": "bf16"}),
        ("uv run torchrun --standalone --nproc-per-node=4", "4", {}),
        ("python -m torch.distributed.run --master_port 1234", None, {}),
        ("env A=b deepspeed --num_gpus=8", "8", {"A": "b"}),
    ],
)
def test_a_launchers_flags_are_applied(file_of, start, ranks, variables):
    command = file_of(CLEAN + f"command: {json.dumps([*start.split(), 'a.py', '--b'])}").command
    assert (command.script, command.arguments) == (Script("a.py"), ["--b"])
    assert (command.launch.ranks, command.launch.variables) == (ranks, variables)


def test_letter_case_tags_and_keys_that_wandb_only_warns_of(file_of, caplog):
    text = one("{min: !!float 1, max: 2}", "Bayes") + "metric: {name: a, goal: MAXIMIZE, impute: worst}\ncontroller: {}"
    file = file_of(text)
    assert (file.method, file.metric.goal, file.parameters["x"].step) == ("bayes", "maximize", None)
    assert "'metric.impute' is not used" in caplog.text and "'controller' is not used" in caplog.text


@pytest.mark.parametrize("name", ["loss", "train/loss"])
def test_the_training_loss_has_no_stand_in(file_of, name):
    assert file_of(CLEAN.replace("eval/loss", name)).metric.spellings == ["loss"]


EXAMPLE = str(PROJECT / "examples" / "run_summarization" / "sweep.yaml")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["missing.yaml"], "missing.yaml: It cannot be read"),
        ([__file__, EXAMPLE], "The sweep file comes first"),
        ([EXAMPLE, "missing.py"], "There is no script"),
        (["--scheduler=halving", EXAMPLE], "both stop trials early"),
        (["--cuont", "3", EXAMPLE], "Did you mean '--count'"),
    ],
)
def test_wrong_usage(caplog, words, message):
    assert cli.main(["sweep", *words]) == 2 and message in caplog.text
