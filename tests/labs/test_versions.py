"""Every minor version of transformers that we support, and the installed one, which may be upstream's main branch."""

import json
import os
import sys

import pytest
from packaging.version import Version

from commands import HF_DDP, PROJECT, succeed
from hf_ddp_ext.trainer.compat import contract
from lab import LABS, need_modules, need_programs

pytestmark = pytest.mark.long

MINORS = [
    contract.OLDEST,
    *(f"5.{minor}" for minor in range(Version(contract.NEWEST_TESTED["transformers"]).minor + 1)),
]
SEEDS = range(3)
FROM_THE_VENV = ("numpy", "pandas", "pyarrow", "torch")


def install(minor, scratch):
    """Put a version and what it needs in a folder of its own, once, and return the folder."""
    folder = LABS / "transformers" / minor
    if not (folder / "ready").exists():
        need_programs("uv")
        (scratch / "excluded.txt").write_text("\n".join(FROM_THE_VENV))
        # transformers imports kernels and datasets wherever it finds them, so it needs versions that suit it.
        wanted = [f"transformers[kernels,hub-kernels]=={minor}.*", *(["datasets>=3"] if minor.startswith("4.") else [])]
        options = ["--python", sys.executable, "--target", folder, "--excludes", "excluded.txt"]
        succeed(["uv", "pip", "install", *options, *wanted], scratch, deadline=600)
        (folder / "ready").touch()
    return folder


@pytest.fixture(params=[*MINORS, "installed"])
def with_version(request, tmp_path):
    """The variables that make a command use this version."""
    if request.param == "installed":
        return {}
    folder = install(request.param, tmp_path)
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    # The venv's huggingface_hub names a plugin for pytest, which older ones lack.
    env = {"PYTHONPATH": path, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    found = succeed(
        [sys.executable, "-c", "import importlib.metadata as m; print(m.version('transformers'))"], ".", env
    )
    assert found.startswith(f"{request.param}.")
    return env


def test_the_contract_holds_and_random_set_ups_equal_stock(with_version, tmp_path):
    differential = "tests/trainer/test_differential.py::test_a_random_set_up_equals_stock_or_one_process"
    cases = ["tests/trainer/test_contract.py", *(f"{differential}[{seed}]" for seed in SEEDS)]
    options = ["-q", "--tb=short", "-m", "not gpu", f"--basetemp={tmp_path / 'cases'}"]
    succeed([sys.executable, "-m", "pytest", *options, *cases], PROJECT, with_version, deadline=600)


def test_tune_comes_to_a_verdict(with_version, tmp_path):
    script = PROJECT / "tests/runner/tutorials/plain_regression.py"
    (tmp_path / "train.py").write_text(script.read_text())
    succeed([*HF_DDP, "tune", "--budget=6", "--storage=study.log", "train.py"], tmp_path, with_version, deadline=600)
    status = succeed([*HF_DDP, "study", "status", "study.log", "--json"], tmp_path, with_version)
    assert json.loads(status)["verdict"]


@pytest.mark.parametrize("name", ["GRPOConfig", "RLOOConfig"])
def test_the_installed_trl_counts_the_batches_of_a_generation(name):
    need_modules("trl")
    import trl

    assert "steps_per_generation" in getattr(trl, name).__dataclass_fields__
