"""Notebooks and config-driven scripts, written as tutorials are, take a rate where their authors put it."""

import shutil
from pathlib import Path

import pytest

import toys
from hf_ddp_ext.runner.script import hooks
from sweeps import agent

TUTORIALS = Path(__file__).with_name("tutorials")
RATES = {
    "colab_classifier.ipynb": "learning_rate",
    "adapter_with_captured_installs.ipynb": "learning_rate",
    "competition_with_a_class.ipynb": "CFG.lr",
    "lesson_with_a_second_try.ipynb": "LR",
    "script_pasted_into_cells.ipynb": "lr",
    "nested_yaml.py": "optimizer.lr",
    "parser_with_json.py": "learning_rate",
    "adapter_from_toml.py": "trainer.learning_rate",
    "merged_omegaconf.py": "peak_lr",
    "dataclass_from_yaml.py": "lr",
}


@pytest.mark.sampled
@pytest.mark.parametrize(("name", "rate"), RATES.items())
def test_a_tutorial_trains_with_the_rate_that_is_set(ranks, name, rate):
    for kind, build in (("bert", toys.classifier), ("llama", toys.language_model), ("t5", toys.translator)):
        toys.save_tiny(build(), ranks.folder / f"tiny-{kind}")
    (ranks.folder / "requests.csv").write_text("text,label\n" + "the lights on,0\nmy lights off,1\n" * 32)
    for file in TUTORIALS.glob(f"{Path(name).stem}.*"):
        shutil.copy(file, ranks.folder)
    arguments = (TUTORIALS / name).read_text().splitlines()[0].partition("# args:")[2].split()

    def run(rank):
        trainers = []
        hooks.after_trainer.append(trainers.append)
        code = agent(["run", f"--set={rate}=0.0123", name, *arguments])
        return code, [trainer.optimizer.param_groups[0]["initial_lr"] for trainer in trainers]

    outcome = ranks.launch(run, 1, env={"HF_HUB_OFFLINE": "1"}, deadline=180)
    assert outcome.results == [(0, [0.0123])], outcome.output
    assert list(ranks.folder.glob("final/*.safetensors"))
