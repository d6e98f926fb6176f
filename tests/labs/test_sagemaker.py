"""AWS's training toolkit, run locally. The service itself is not involved."""

import json
import sys

import datasets
import pytest

import lab
import toys
from commands import PROJECT, Command
from run_summarization import launch_sagemaker
from toys import save_tiny

# One host needs no SSH server. The PyTorch image's own entry point is what asks for torchrun; this stands in for it.
TOOLKIT = """
import sys
from sagemaker_training import mpi, runner, trainer
mpi._start_sshd_daemon = lambda: None
if sys.argv[1] == "torchrun":
    get = runner.get
    runner.get = lambda kind, *rest: get(runner.RunnerType.TorchDistributed, *rest)
trainer.train()
"""
# Parts of the toolkit know no other place. The mounts are seen inside the test's namespace only.
AT_OPT_ML = 'mount -t tmpfs none /opt && mkdir /opt/ml && mount --bind "$0" /opt/ml && exec "$@"'
FAULT = """
import os, torch, transformers
if os.environ.get("OMPI_COMM_WORLD_RANK") == "1":
    def forward(self, input_ids=None, attention_mask=None, labels=None, decoder_input_ids=None):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 196.00 MiB")
    transformers.T5ForConditionalGeneration.forward = forward
"""


@pytest.fixture
def train(tmp_path):
    lab.need_modules("sagemaker_training", "mpi4py")
    lab.need_programs("mpirun")
    base = tmp_path / "ml"
    for name in ("input/config", "model", "output/data", "checkpoints"):
        (base / name).mkdir(parents=True)
    code = launch_sagemaker.stage(base / "code")
    # The command names a data set and a model on the Hub. Folders of those names stand in for them.
    save_tiny(toys.translator(), code / "facebook" / "bart-large-cnn")
    for split in ("train", "validation", "test"):
        rows = datasets.Dataset.from_json(str(PROJECT / f"examples/run_summarization/data/{split}.jsonl"))
        rows.to_parquet(code / "samsum" / f"{split}.parquet")

    def run(launcher, fault=""):
        (code / "train.py").write_text(fault + (code / "train.py").read_text())
        values = launch_sagemaker.HYPERPARAMETERS | {
            "sagemaker_program": "train.py",
        }
        values |= {"sagemaker_mpi_enabled": launcher == "mpi", "sagemaker_mpi_num_of_processes_per_host": 2}
        values |= {"sagemaker_submit_directory": "/opt/ml/code", "sagemaker_distribution_instance_groups": ["all"]}
        group = {"instance_group_name": "all", "instance_type": "local", "hosts": ["localhost"]}
        resources = {"current_host": "localhost", "hosts": ["localhost"], "network_interface_name": "cable"}
        resources |= {"current_group_name": "all", "current_instance_group": "all", "instance_groups": [group]}
        files = {
            "hyperparameters": {name: json.dumps(value) for name, value in values.items()},
            "resourceconfig": resources,
            "inputdataconfig": {},
        }
        for name, content in files.items():
            (base / "input/config" / f"{name}.json").write_text(json.dumps(content))
        env = lab.NO_PROXY | {"HF_HUB_OFFLINE": "1", "PIP_NO_INDEX": "1"}
        command = Command(
            lab.isolated(["sh", "-c", AT_OPT_ML, base, sys.executable, "-c", TOOLKIT, launcher], for_mpi=True),
            tmp_path,
            env | {"OMPI_MCA_rmaps_base_oversubscribe": "1"},
        )
        return command.wait(300), command.output, base

    return run


@pytest.mark.parametrize(("launcher", "name"), [("torchrun", "torchrun"), ("mpi", "Open MPI")])
@pytest.mark.long_cases("mpi")
def test_the_estimators_command_runs(train, launcher, name):
    code, output, base = train(launcher)
    assert code == 0 and f"2 ranks from {name}" in output, output[-8000:]
    assert (base / "model" / "model.safetensors").exists() and (
        base / "checkpoints" / "generated_predictions.txt"
    ).exists()


def test_out_of_memory_on_rank_1_under_mpi_is_the_failure_reason(train):
    code, output, base = train("mpi", FAULT)
    shown = (base / "output" / "failure").read_text()[:1024]
    assert code and all(words in shown for words in ("Rank 1", "out of memory", "per_device_train_batch_size")), output[
        -8000:
    ]
