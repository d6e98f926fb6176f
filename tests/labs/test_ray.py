"""Each scenario of ray_scenarios.py, on a Ray cluster of two nodes that can reach nothing else."""

import json
import sys
from pathlib import Path

import pytest

import lab
import toys
from commands import PROJECT, succeed
from toys import save_tiny


def in_isolation(words, folder):
    lab.need_modules("ray")
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    env = lab.NO_PROXY | {
        "HOME": str(folder),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "PYTHONPATH": f"{PROJECT / 'tests'}:{PROJECT / 'src'}",
        "HF_HUB_OFFLINE": "1",
    }
    return succeed(lab.isolated([sys.executable, *words]), folder, env, deadline=600)


@pytest.mark.parametrize(
    "scenario",
    ["resources", "reports", "search_and_a_kill"]
    + [pytest.param(name, marks=pytest.mark.long) for name in ("uneven_shards_and_a_kill", "node_dies", "the_manual")],
)
@pytest.mark.long_cases("search_and")
def test_scenario(tmp_path, scenario):
    assert f"{scenario} holds" in in_isolation([Path(__file__).with_name("ray_scenarios.py"), scenario], tmp_path)


@pytest.mark.long
def test_the_example(tmp_path):
    model = save_tiny(toys.classifier(), tmp_path / "tiny")
    words = ["--num_workers=2", "--output_dir=out", f"--model_name_or_path={model}", "--n_trials=2", "--max_steps=2"]
    output = in_isolation([PROJECT / "examples/hpo/run_hpo_ray.py", *words], tmp_path)
    assert (
        "world size 2" in output
        and str(json.loads((tmp_path / "out/best_run.json").read_text())["objective"]) in output
    )
