"""Real launchers on one host."""

import os
import socket
import sys

import pytest

import lab
from commands import HF_DDP, SCRIPT, TRAINING, UNEDITED, result_in, results_in, succeed
from sweeps import grid

MPI_AS_ROOT = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
}


@pytest.mark.parametrize(
    "launcher",
    [
        ["mpirun", "-np", "2", sys.executable],
        ["accelerate", "launch", "--multi_gpu", "--num_processes", "2"],
        [sys.executable, "-m", "torch.distributed.launch", "--nproc_per_node=2", "--master_port=29511"],
    ],
    ids=["mpirun", "accelerate", "torch.distributed.launch"],
)
def test_two_ranks_train_one_model(tmp_path, launcher):
    if launcher[0] == "mpirun":
        lab.need_programs("mpirun")
    succeed(lab.isolated([*launcher, SCRIPT, "train"], for_mpi=launcher[0] == "mpirun"), tmp_path, MPI_AS_ROOT)
    count, result = results_in(tmp_path)
    assert count == 2 and result.startswith("2 ranks")


@pytest.mark.parametrize(
    "launcher",
    [["mpirun", "-np", "2", sys.executable], ["accelerate", "launch", "--multi_gpu", "--num_processes", "2"]],
    ids=["mpirun", "accelerate"],
)
def test_an_unedited_script_is_one_rank(tmp_path, launcher):
    lab.need_programs(launcher[0])
    words = [*launcher, *HF_DDP[1:], "run", UNEDITED, *TRAINING, "--output_dir=out"]
    succeed(lab.isolated(words, for_mpi=launcher[0] == "mpirun"), tmp_path, MPI_AS_ROOT, deadline=400)
    assert result_in(tmp_path / "out")["ranks"] == 2


def test_accelerate_starting_one_process_of_two_is_said(tmp_path):
    output = succeed(["accelerate", "launch", "--cpu", "--num_processes", "2", SCRIPT, "train"], tmp_path)
    assert "asked for 2 processes and started one" in output


def test_torchrun_restarts_heal_a_search(tmp_path):
    flags = ["--nproc-per-node=2", "--max-restarts=1", "--master-addr=127.0.0.1", "--master-port=29511"]
    output = succeed(lab.isolated(["torchrun", *flags, SCRIPT, "heal"]), tmp_path)
    assert results_in(tmp_path)[1].startswith("2 ranks COMPLETE FAIL COMPLETE PRUNED COMPLETE") and "vanished" in output


def test_srun(tmp_path):
    lab.need_programs("munged", "slurmctld", "slurmd", "srun")
    host = socket.gethostname().split(".")[0]
    settings = {
        "ClusterName": "lab",
        "SlurmctldHost": f"{host}(127.0.0.1)",
        "SlurmUser": "root",
        "AuthInfo": f"socket={tmp_path}/munge.socket",
        **{
            name: tmp_path / name
            for name in ("StateSaveLocation", "SlurmdSpoolDir", "SlurmctldPidFile", "SlurmdPidFile")
        },
        "ProctrackType": "proctrack/linuxproc",
        "TaskPlugin": "task/none",
        "MpiDefault": "none",
        "SlurmdParameters": "config_overrides",
        "NodeName": f"{host} NodeAddr=127.0.0.1 CPUs=2",
        "PartitionName": f"all Nodes={host} Default=YES State=UP",
    }
    (tmp_path / "slurm.conf").write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
    (tmp_path / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    (tmp_path / "munge.key").write_bytes(os.urandom(128))
    (tmp_path / "munge.key").chmod(0o600)
    steps = f"""
        munged -F -f --key-file=munge.key --socket="$PWD/munge.socket" --pid-file=munge.pid --seed-file=munge.seed &
        until [ -S munge.socket ]; do sleep 0.1; done
        slurmctld -D & slurmd -D &
        until sinfo -h -o %t | grep -qx idle; do sleep 0.5; done
        srun -n2 '{sys.executable}' '{SCRIPT}' train
        srun -n2 hf-ddp run '{UNEDITED}' {" ".join(TRAINING)} --output_dir=unedited
        srun -n2 hf-ddp sweep --ranks-per-trial=1 sweep.yaml '{UNEDITED}' {" ".join(TRAINING)} --output_dir=swept
    """
    (tmp_path / "sweep.yaml").write_text(grid({"learning_rate": [0.01, 0.2]}))
    output = succeed(lab.isolated(["sh", "-c", steps]), tmp_path, {"SLURM_CONF": str(tmp_path / "slurm.conf")}, 400)
    assert result_in(tmp_path / "unedited")["ranks"] == 2
    assert "Best: trial 1" in output and result_in(tmp_path / "swept")["ranks"] == 2
    assert results_in(tmp_path)[0] == 2 and "2 ranks from Slurm" in output
