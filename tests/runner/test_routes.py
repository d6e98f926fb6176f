"""How a value reaches a script that was not written to take it."""

import json

import pytest

import sweeps
from hf_ddp_ext.runner.script import flags
from hf_ddp_ext.runner.script.program import Script
from hf_ddp_ext.runner.script.routes import CONFIG, CONSTANT, FIELD, Routes
from sweeps import TRAIN, command, grid, trials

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


ASSIGNED_AGAIN = """
A = 1
A = 2
B = 1
if A:
    try:
        B = 2
    finally:
        pass
with open(os.devnull):
    C, other = 1, 2
D = same = 1
E = 1
E = E * 2
def change():
    global F
    F = 2
F = 1
change()
"""


def test_each_assignment_of_a_constant_yields_the_value(ranks):
    found = seen(ranks, ASSIGNED_AGAIN, "[A, B, C, D, E, F, other, same]", *(f"{name}=7" for name in "ABCDEF"))
    assert found == [7, 7, 7, 7, 14, 7, 2, 1]


def test_a_constant_that_a_loop_overwrites_is_refused(ranks):
    sweeps.write(ranks, "RATE = 1\nfor RATE in (2, 3):\n    pass", TRAIN)
    assert "The loop at train.py:8 gives 'RATE'" in command(ranks, ["run", "--set=RATE=5", "train.py"], 1, code=2)


def test_a_constant_in_a_module_of_the_scripts_own(ranks):
    (ranks.folder / "settings.py").write_text("RATE = 0.1\nFOLDER = f'run-{RATE}'\n")
    assert seen(ranks, "from settings import FOLDER, RATE", "[RATE, FOLDER]", "RATE=0.5") == [0.5, "run-0.5"]
    assert not list(ranks.folder.rglob("settings*.pyc"))


REMAINDER = """
import argparse
parser = argparse.ArgumentParser()
parser.add_argument("--rate", type=float)
parser.add_argument("--sizes", type=int, nargs="+")
"""
SUB_PARSER = 'parser.add_subparsers().add_parser("fit").add_argument("--depth", type=int, required=True)'


@pytest.mark.parametrize(
    ("code", "settings", "others"),
    [
        ('parser.add_argument("rest", nargs=argparse.REMAINDER)', [], {"rest": ["fit"]}),
        (SUB_PARSER, ["depth=3"], {"depth": 3}),
    ],
    ids=["remainder", "sub-parser"],
)
def test_a_parser_that_passes_its_last_words_on(ranks, code, settings, others):
    settings = ["rate=0.5", "sizes=[1,2]", *settings]
    found = seen(ranks, REMAINDER + code, "vars(parser.parse_args())", *settings, arguments=["--rate=9", "fit"])
    assert found == {"rate": 0.5, "sizes": [1, 2]} | others


CLASSES = """\
from dataclasses import dataclass, field
class Plain:
    rate = 0.1
    twice = 2 * rate
@dataclass
class Data:
    rate: float = 0.2
    decay: float = 0.3
    beta: float = field(default=0.4)
class Built:
    def __init__(self):
        self.rate = 0.5
        self.twice = 2 * self.rate
data, built = Data(
    decay=0.6,
), Built()
changed = Plain()
changed.rate = 0.1
"""


def test_values_reach_the_scripts_own_classes_before_what_is_derived_from_them(ranks):
    names = ["Plain.rate", "Data.rate", "Data.decay", "Data.beta", "Built.rate"]
    expression = "[Plain.twice, changed.rate, Data.rate, *vars(data).values(), built.twice]"
    assert seen(ranks, CLASSES, expression, *(f"{name}=4" for name in names)) == [8, 4, 4, 4, 4, 4, 8]


def test_a_field_that_is_assigned_after_the_arguments_are_built(ranks):
    code = "args = TrainingArguments(**SETTINGS)\nargs.learning_rate = 0.1"
    assert seen(ranks, code, "args.learning_rate", "learning_rate=0.5") == 0.5


LISTED = """\
import argparse, yaml
from transformers import TrainingArguments
STEPS = 3
parser = argparse.ArgumentParser()
parser.add_argument("--depth", default=2)
parser.add_argument("-w", "--width")
parser.parse_args()
yaml.safe_load(open("config.yaml"))
more = {"seed": 1,
    "use_cpu": True}
TrainingArguments(
    learning_rate=0.7, **more)
"""


def test_the_scripts_own_values_are_listed_with_their_places(ranks):
    (ranks.folder / "train.py").write_text(CLASSES + LISTED)
    (ranks.folder / "config.yaml").write_text("# Rates\noptimizer:\n  rate: 1e-5\n")

    def listed(rank):
        routes = Routes(Script("train.py"), {}, lists_classes=True)
        routes.run(["-w", "4"])
        return routes.own[CONFIG] | routes.own[CONSTANT] | routes.own[FIELD], routes.places

    outcome = ranks.launch(lambda rank: json.dumps(listed(rank), default=str), 1)
    own, places = json.loads(outcome.results[0])
    expected = {
        "Plain.rate": (0.1, "train.py:18"),
        "Data.rate": (0.2, "train.py:7"),
        "Data.decay": (0.6, "train.py:15"),
        "Data.beta": (0.4, "train.py:14"),
        "Built.rate": (0.5, "train.py:12"),
        "STEPS": (3, "train.py:21"),
        "optimizer.rate": (1e-5, "config.yaml:3"),
        "learning_rate": (0.7, "train.py:30"),
        "use_cpu": (True, "train.py:28"),
        "weight_decay": (0.0, "train.py:29"),
    }
    assert {name: (own[name], places[name]) for name in expected} == expected
    assert (places["depth"], places["width"]) == ("train.py:23", "the command line")


MAPPED = """
from datasets import Dataset
class Settings:
    def __init__(self):
        self.extra = 1
settings = Settings()
def count(row):
    return {"n": settings.extra + len(open("train.py").read(1))}
"""


def test_a_mapped_function_that_opens_files_can_be_sent_to_other_processes(ranks):
    expression = "list(Dataset.from_dict({'a': [1, 2]}).map(count, num_proc=2)['n'])"
    assert seen(ranks, MAPPED, expression, "Settings.extra=4") == [5, 5]


def test_a_name_with_no_route_is_refused_before_any_training(ranks):
    sweeps.write(ranks, "WIDTH = 4", TRAIN, "Path('trained').touch()")
    assert "Did you mean 'WIDTH'" in command(ranks, ["run", "--set", "WIDHT=2", "train.py"], 1, code=2)
    assert not (ranks.folder / "trained").exists()


@pytest.mark.parametrize("value", [1e-5, 3, True, None, "3", "true", "a=b c", "é'\"", [1, "a"], {"a": None}, ""])
def test_a_printed_value_is_read_back_as_it_was(value):
    read = flags.from_text(flags.for_set("x", value).partition("=")[2])
    assert read == value and type(read) is type(value)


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
    assert (sweeps.folder(ranks, 1) / "files/out/checkpoint-6").is_dir()
