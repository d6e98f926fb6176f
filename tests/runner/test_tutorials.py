"""Scripts and notebooks that are written as tutorials are, each in another way, are tuned unedited."""

import json
import random
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import sweeps
import toys

HERE = Path(__file__).with_name("tutorials")
TUTORIALS = sorted([*HERE.glob("*.py"), *HERE.glob("*.ipynb")], key=lambda path: ("plain" not in path.name, path))
# These draw a head or an adapter before any seed is set, so their own command draws another than the trials.
UNSEEDED = ("adapter_from_toml", "dataclass_from_yaml", "lora_in_main")


@pytest.mark.sampled
@pytest.mark.parametrize("script", TUTORIALS, ids=lambda path: path.stem)
@pytest.mark.long_cases("^(?!plain_regression|colab|dataclass_from_yaml|lesson|notebook_export|competition)")
def test_a_tutorial_is_tuned_unedited_and_its_files_are_those_of_the_advice(ranks, script):
    folder, draw = ranks.folder, random.Random(0)
    for name, build in (("bert", toys.classifier), ("llama", toys.language_model), ("t5", toys.translator)):
        toys.save_tiny(build(), folder / f"tiny-{name}")
    words = [draw.sample(["the", "door", "up", "at", "my", "play", "to", "in", "it"], 4) for _ in range(64)]
    rows = [f"{' '.join(each)} lights {['on', 'off'][n % 2]},{n % 2}\n" for n, each in enumerate(words)]
    (folder / "requests.csv").write_text("text,label\n" + "".join(rows))
    training = {"output_dir": "mlm", "learning_rate": 0.001, "max_steps": 8, "report_to": "none"}
    (folder / "settings.yaml").write_text(json.dumps({"model": "tiny-bert", "training": training}))
    for file in HERE.glob(f"{script.stem}.*"):
        shutil.copy(file, folder)
    arguments = script.read_text().splitlines()[0].partition("# args:")[2].split()
    env = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HF_HUB_OFFLINE": "1"}
    output = sweeps.command(ranks, ["tune", "--budget=6", script.name, *arguments], 1, env=env, deadline=300)
    study = sweeps.study(ranks, f"hf-ddp-studies/{script.stem}/study.log", "tune")
    assert len({str(trial.user_attrs["metrics"]["eval_loss"]) for trial in study.trials}) >= 2, output
    found = sweeps.result_of(ranks, script.stem)
    side = found["sides"]["best" if found["verdict"]["outcome"] == "better" else "baseline"]
    assert found["command"] == side["command"]
    assert found["model"] == "final"
    if found["final_score"] is not None and "other validation rows" not in output and script.stem not in UNSEEDED:
        assert found["final_score"] == toys.close_to(side["scores"][0], 1e-4)
    (saved,) = [*map(load_file, folder.glob("final/*.safetensors")), *map(torch.load, folder.glob("final/*.pt"))]
    assert all(weights.isfinite().all() for weights in saved.values())
