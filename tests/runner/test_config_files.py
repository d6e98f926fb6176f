"""Keys of YAML, JSON and TOML files as a route."""

import json

import pytest
import tomlkit
import yaml
from test_routes import seen

import sweeps
from hf_ddp_ext.errors import SetupError
from hf_ddp_ext.runner.script.config_text import TomlText, YamlText
from sweeps import TRAIN, command

YAML = """\
base: &base
  rate: &rate 1e-5  # a guess
  empty:
  layers:
  - q
  - v
  # The prompt.
  text: |
    two
    lines
  strategy: no
other: {<<: *base, same: *rate, size: 2}
"""
TOML = """\
layers = [
  "q",
]
on = true
[optimizer]
rate = 1e-5  # a guess
adam = {beta = 0.9}
[[stages]]
steps = 3
[optimizer.more]
decay.value = 1
"""
VALUES = [1e-5, 1e20, 3, True, None, "no", "1e-5", "é: #'\"\n", [1e-7, "a"], {"a": [2e-9]}]


@pytest.mark.parametrize("key", ["rate", "empty", "layers", "text"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_pyyaml_finds_the_value_and_all_else_as_it_was(key, line_end):
    for value in VALUES:
        edited = YamlText(YAML.replace("\n", line_end), is_json=False).edited({f"base.{key}": value})
        assert yaml.safe_load(edited)["base"] == yaml.safe_load(YAML)["base"] | {key: value}


def test_an_alias_is_no_key_and_follows_its_anchor():
    text = YamlText(YAML, is_json=False)
    assert [key for key in text.keys if key.startswith("other")] == ["other.size"]
    assert text.keys["base.rate"] == (1e-5, 2)
    assert yaml.safe_load(text.edited({"base.rate": 0.5, "other.size": 4}))["other"]["same"] == 0.5


@pytest.mark.parametrize("indent", [None, "\t"])
def test_edited_json_is_json(indent):
    text = YamlText(json.dumps({"a": {"b": [1], "c": "x"}}, indent=indent, separators=(",", ":")), is_json=True)
    for value in VALUES:
        assert json.loads(text.edited({"a.b": value, "a.c": value})) == {"a": {"b": value, "c": value}}


def test_toml_has_lines_and_no_null():
    text = TomlText(TOML)
    assert text.keys == {
        "layers": (["q"], 1),
        "on": (True, 4),
        "optimizer.rate": (1e-5, 6),
        "optimizer.adam.beta": (0.9, 7),
        "optimizer.more.decay.value": (1, 11),
    }
    assert tomlkit.parse(text.edited({"optimizer.more.decay.value": 2}))["optimizer"]["more"] == {"decay": {"value": 2}}
    with pytest.raises(SetupError, match="TOML has no null"):
        text.edited({"on": None})


FLAT = '{"learning_rate": 0.1, "use_cpu": true}'
FILE_TYPE = "import argparse\nparser = argparse.ArgumentParser()\nparser.add_argument('file', type=argparse.FileType())"
PARSER = "from transformers import HfArgumentParser\nparser = HfArgumentParser(TrainingArguments)"


@pytest.mark.parametrize(
    ("name", "text", "code", "expression"),
    [
        ("c.yml", "a:\n  learning_rate: 1e-5", "import yaml", "yaml.safe_load(open('c.yml'))['a']['learning_rate']"),
        ("c.toml", "learning_rate = 1.0", "import tomlkit", "tomlkit.load(open('c.toml', 'rb'))['learning_rate']"),
        (
            "c.yaml",
            "learning_rate: 1\nb: ${learning_rate}",
            "from omegaconf import OmegaConf as O",
            "O.load('c.yaml').b",
        ),
        ("c.json", FLAT, PARSER, "parser.parse_json_file('c.json')[0].learning_rate"),
        ("c.yaml", FLAT, PARSER, "parser.parse_yaml_file('c.yaml')[0].learning_rate"),
        ("c.json", FLAT, FILE_TYPE, "json.load(parser.parse_args(['c.json']).file)['learning_rate']"),
    ],
    ids=["pyyaml", "toml", "omegaconf", "parse_json_file", "parse_yaml_file", "argparse's FileType"],
)
def test_each_reader_gets_the_value_and_the_file_stays(ranks, name, text, code, expression):
    (ranks.folder / name).write_text(text)
    assert seen(ranks, code, expression, "learning_rate=2e-5") == 2e-5
    assert (ranks.folder / name).read_text() == text


def test_trls_config_gets_the_value_and_a_flag_still_wins(ranks):
    pytest.importorskip("trl")
    (ranks.folder / "c.yaml").write_text("learning_rate: 0.1\nseed: 1\nuse_cpu: true")
    code = "from trl import TrlParser\n(args,) = TrlParser(TrainingArguments).parse_args_and_config()"
    expression = "[args.learning_rate, args.seed, '0.5' in open('c.yaml').read()]"
    found = seen(ranks, code, expression, "learning_rate=0.5", arguments=["--config", "c.yaml", "--seed=2"])
    assert found == [0.5, 2, True]


def test_a_flag_comes_before_a_key_that_only_ends_in_its_name(ranks):
    (ranks.folder / "c.json").write_text('{"a": {"seed": 1}, "b": {"seed": 2}}')
    code = "import argparse\nparser = argparse.ArgumentParser()\nparser.add_argument('--seed', type=int)"
    found = seen(ranks, code, "[parser.parse_args().seed, json.load(open('c.json'))]", "seed=5")
    assert found == [5, {"a": {"seed": 1}, "b": {"seed": 2}}]


@pytest.mark.parametrize(
    "code",
    [
        "assert len(sys.argv) == 2\npath = sys.argv[-1]",
        "path, *others = sys.argv[1:]",
        "import click\npath = click.command('a')(click.argument('b')(lambda b: b))(standalone_mode=False)",
    ],
    ids=["by position", "all words", "click"],
)
def test_a_key_is_not_taken_for_a_flag_of_a_script_without_argparse(ranks, code):
    (ranks.folder / "c.json").write_text('{"a": {"lr": 1}}')
    assert seen(ranks, code, "json.load(open(path))['a']['lr']", "lr=5", arguments=["c.json"]) == 5


def test_a_name_that_fits_two_keys_is_refused(ranks):
    (ranks.folder / "c.yaml").write_text("head:\n  lr: 1\nbody:\n  lr: 2")
    sweeps.write(ranks, "open('c.yaml').close()", TRAIN)
    output = command(ranks, ["run", "--set=lr=3", "train.py"], 1, code=2)
    assert "'lr' could be head.lr (c.yaml:2) or body.lr (c.yaml:4)" in output


@pytest.mark.parametrize(
    ("name", "more", "code"),
    [
        ("model/config.json", {"transformers_version": "5"}, ""),
        ("cache/a.json", {}, ""),
        ("data.json", {"rows": [0] * 30_000}, ""),
        ("own.json", {}, "Path('own.json').write_text('{\"learning_rate\": 1}')"),
        ("late.json", {}, TRAIN),
        ("copied.json", {}, "import shutil\nshutil.copy('copied.json', 'other')\nos.replace('other', 'copied.json')"),
    ],
    ids=["model", "cache", "data", "written", "after training", "copied"],
)
def test_a_file_that_holds_no_settings_is_left_out(ranks, name, more, code):
    (ranks.folder / name).parent.mkdir(exist_ok=True)
    (ranks.folder / name).write_text(json.dumps({"learning_rate": 1} | more))
    expression = f"[json.load(open({name!r}))['learning_rate'], TrainingArguments(**SETTINGS).learning_rate]"
    assert seen(ranks, code, expression, "learning_rate=0.5") == [1, 0.5]


def test_the_copy_has_the_files_name_and_audit_event(ranks):
    (ranks.folder / "c.json").write_text('{"a": 1}')
    code = """
open("c.json").close()
heard = []
sys.addaudithook(lambda event, args: event == "open" and heard.append(str(args[0])))
file = open("c.json")
"""
    assert seen(ranks, code, "[file.name, 'c.json' in heard, json.load(file)]", "a=2") == ["c.json", True, {"a": 2}]
