"""How a value reaches a script that was not written to take it."""

import json

import pytest

import sweeps
from hf_ddp_ext.runner.script import flags
from sweeps import TRAIN, command, grid, sweep_script, trials

REPORT = "\nPath('seen.json').write_text(json.dumps(%s))\n"


def seen(ranks, code, expression, *settings, arguments=()):
    sweeps.write(ranks, code, REPORT % expression)
    command(ranks, ["run", *(f"--set={each}" for each in settings), "train.py", *arguments], 1)
    return json.loads((ranks.folder / "seen.json").read_text())


PARSERS = """
import argparse
first = argparse.ArgumentParser()
first.add_argument("--shuffle", action=argparse.BooleanOptionalAction, default=True)
first.add_argument("--always", action="store_true", default=True)
first.add_argument("--twice", action="store_true")
first.add_argument("--typed", type=bool)
first.add_argument("--max-length", type=int, default=1024)
first.add_argument("--sizes", type=json.loads)
first.add_argument("--tag", action="append")
first.add_argument("--names", nargs="+")
options, rest = first.parse_known_args()
second = argparse.ArgumentParser()
second.add_argument("--late", required=True)
options = second.parse_args(rest, options)
"""


def test_flags_get_values_that_no_word_could_express(ranks):
    values = {"shuffle": False, "always": False, "twice": False, "typed": False, "max_length": None, "late": "--a b"}
    values |= {"sizes": [1, 2], "tag": ["a", "b"], "names": ["c", "d"]}
    settings = [flags.for_set(*pair) for pair in values.items()]
    assert seen(ranks, PARSERS, "vars(options)", *settings, arguments=["--twice", "--max-length=5"]) == values


CLICK = """
import click
found = []
@click.command()
@click.option("--rate", default=0.1)
def main(rate):
    found.append(rate)
main(standalone_mode=False)
"""
DERIVED = """
from dataclasses import dataclass
@dataclass
class Mine(TrainingArguments):
    def __post_init__(self):
        self.doubled = 2 * self.learning_rate
        super().__post_init__()
"""
HYDRA = """
import hydra
found = []
@hydra.main(config_path=".", config_name="config", version_base=None)
def main(config):
    found.append(config.train.note)
Path("config.yaml").write_text("train: {note: own}")
main()
"""


@pytest.mark.parametrize(
    ("code", "expression", "setting", "value"),
    [
        ("WIDTH = 4\nDOUBLE = 2 * WIDTH\nWIDTH += 1", "[WIDTH, DOUBLE]", "WIDTH=8", [9, 16]),
        (
            "learning_rate = 1.0\nargs = toys.arguments(learning_rate=learning_rate / 2)",
            "args.learning_rate",
            "learning_rate=0.5",
            0.25,
        ),
        (DERIVED, "Mine('out', learning_rate=1).doubled", "learning_rate=0.25", 0.5),
        ("from peft import LoraConfig", "LoraConfig(r=8).r", "LoraConfig.r=2", 2),
        ("class Config:\n    depth = 2", "Config.depth", "Config.depth=3", 3),
        (CLICK, "found", "rate=0.5", [0.5]),
        (HYDRA, "found", "train.note=it's a, b", ["it's a, b"]),
    ],
    ids=["constant", "constant before field", "field", "class of a library", "own class", "click", "hydra"],
)
def test_each_route(ranks, code, expression, setting, value):
    assert seen(ranks, code, expression, setting) == value


def test_a_name_with_no_route_is_refused_before_any_training(ranks):
    sweeps.write(ranks, "WIDTH = 4", TRAIN, "Path('trained').touch()")
    assert "Did you mean 'WIDTH'" in command(ranks, ["run", "--set", "WIDHT=2", "train.py"], 1, code=2)
    assert not (ranks.folder / "trained").exists()


@pytest.mark.parametrize("value", [1e-5, 3, True, None, "3", "true", "a=b c", "é'\"", [1, "a"], {"a": None}, ""])
def test_a_printed_value_is_read_back_as_it_was(value):
    read = flags.from_text(flags.for_set("x", value).partition("=")[2])
    assert read == value and type(read) is type(value)


def test_rows_are_held_out_alike_in_all_trials_of_a_script_without_evaluation_data(ranks):
    script = """
trainer = Trainer(toys.Regressor(), TrainingArguments(**SETTINGS), train_dataset=toys.points(%d))
trainer.train()
print("ROWS", [row["row"] for row in trainer.eval_dataset or ()], len(trainer.train_dataset))
"""
    assert "too few to hold some out" in sweep_script(ranks, script % 8, code=2)
    output = sweep_script(ranks, script % 40)
    (line,) = {path.read_text().split("ROWS")[1] for path in ranks.folder.glob("out/run-*/output.log")}
    assert line.count(",") == 3 and line.split()[-1] == "36" and len(trials(ranks)) == 3
    assert "held out 4 of the training rows, so that command's score will differ" in output


def test_a_script_without_argparse_and_two_trainings_in_its_folder(ranks):
    script = """
given = dict(word.split("=") for word in sys.argv[1:])
SETTINGS |= toys.KEEPING_BEST | {"learning_rate": float(given["optim.rate"]), "output_dir": given["output_dir"]}
"""
    sweeps.write(ranks, script, TRAIN, TRAIN)
    words = ["${env}", "python3", "train.py", "output_dir=out", "${args_no_hyphens}"]
    (ranks.folder / "sweep.yaml").write_text(grid({"optim.rate": [0.1, 0.2]}, command=words))
    command(ranks, ["sweep", "sweep.yaml"], 1)
    assert len({trial.value for trial in trials(ranks)}) == 2
    saved = sorted(path.parent.name for path in ranks.folder.glob("out/run-1/*/checkpoint-6"))
    assert saved == ["trainer-0", "trainer-1"]
