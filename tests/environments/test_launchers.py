"""Reading each launcher's variables. The labs run the launchers themselves."""

import json

import pytest

import toys
from hf_ddp_ext.environments import network, sagemaker
from hf_ddp_ext.environments.detect import detect
from hf_ddp_ext.errors import SetupError


def env(text):
    return dict(pair.split("=", 1) for pair in text.split())


OMPI = "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=1 OMPI_COMM_WORLD_LOCAL_SIZE=2"
BATCH = "SLURM_JOB_ID=7 SLURM_PROCID=9 SLURM_NTASKS=11 SLURM_LOCALID=1 SLURM_NODEID=2 SLURM_TASKS_PER_NODE=4(x2),3"
SRUN = f"{BATCH} SLURM_STEP_ID=0 SLURM_STEP_NODELIST=g[08-10,15],r[1-2]b[0-3]"
HOSTS = 'SM_HOSTS=["algo-1","algo-2"] SM_CURRENT_HOST=algo-1 SM_TRAINING_ENV={"master_hostname":"algo-2"}'


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("", None),
        (BATCH, None),
        (f"{BATCH} SLURM_STEP_ID=4294967290", None),
        (SRUN, (9, 11, 1, 3, "g08")),
        (f"{SRUN} SLURM_STEP_NODELIST=r[1-2]b[0-3] PMI_RANK=9 PMI_SIZE=11 WORLD_SIZE=11", (9, 11, 1, 3, "r1b0")),
        (f"{SRUN} TORCHELASTIC_RUN_ID=x RANK=1 WORLD_SIZE=2 LOCAL_RANK=1 MASTER_ADDR=m", (1, 2, 1, None, "m")),
        (f"{OMPI} MASTER_ADDR=m", (3, 4, 1, 2, "m")),
        (f"{OMPI} {HOSTS}", (3, 4, 1, 2, "algo-2")),
        (OMPI.replace("OMPI", "MV2") + " SLURM_JOB_NODELIST=n[3-4]", (3, 4, 1, 2, "n3")),
        ("PMI_RANK=1 PMI_SIZE=2 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2", (1, 2, 1, 2, "127.0.0.1")),
        ("RANK=1 WORLD_SIZE=2 MASTER_ADDR=pod-0 MASTER_PORT=23456", (1, 2, None, None, "pod-0")),
        ("PET_NNODES=2 PET_NODE_RANK=1 PET_NPROC_PER_NODE=1 PET_MASTER_ADDR=pod-0", (1, 2, None, None, "pod-0")),
        (HOSTS, (1, 2, 0, 1, "algo-2")),
    ],
)
def test_placement(variables, expected):
    found = detect(env(variables))
    assert (found and (found.rank, found.size, found.local_rank, found.local_size, found.master_addr)) == expected


@pytest.mark.parametrize(
    ("variables", "quoted"),
    [
        (f"{SRUN} RANK=0 WORLD_SIZE=11", "RANK=0, WORLD_SIZE=11 contradicts Slurm .SLURM_PROCID=9"),
        (f"{OMPI} WORLD_SIZE=8", "WORLD_SIZE=8 contradicts Open MPI"),
        ("RANK=2 WORLD_SIZE=2", "RANK=2, WORLD_SIZE=2"),
        ("RANK=one WORLD_SIZE=2", "RANK='one'"),
        ("WORLD_SIZE=2", "no RANK"),
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=m MASTER_PORT=70000", "70000"),
        (OMPI, "Set MASTER_ADDR"),
        ("PET_NNODES=2 PET_NPROC_PER_NODE=4 RANK=1 WORLD_SIZE=8", "PET_NPROC_PER_NODE=4 needs a launcher"),
        ("SM_HOSTS=algo-1", "SM_HOSTS is not JSON"),
    ],
)
def test_contradictions_are_quoted(variables, quoted):
    with pytest.raises(SetupError, match=quoted):
        detect(env(variables))


def test_jobs_on_one_host_get_different_ports():
    assert detect(env(SRUN)).master_port != detect(env(f"{SRUN} SLURM_JOB_ID=8")).master_port


def test_sagemaker_without_its_toolkit(tmp_path):
    (tmp_path / "input/config").mkdir(parents=True)
    resources = {"hosts": ["algo-1", "algo-2"], "current_host": "algo-2", "network_interface_name": "eth7"}
    (tmp_path / "input/config/resourceconfig.json").write_text(json.dumps(resources))
    variables = {"SAGEMAKER_BASE_DIR": str(tmp_path)}
    found = detect(variables)
    assert (found.rank, found.master_addr, found.master_port, found.interface) == (1, "algo-1", 7777, "eth7")
    assert sagemaker.container(variables).output_dir == tmp_path / "model"
    (tmp_path / "checkpoints").mkdir()
    assert sagemaker.container(variables).output_dir == tmp_path / "checkpoints"


def test_the_failure_file_has_cause_and_remedy_in_what_sagemaker_shows(ranks):
    def body(rank):
        toys.trainer(callbacks=[toys.at_step(2, lambda: rank and toys.fail(MemoryError("x" * 5000)))]).train()

    ranks.launch(body, env={"SM_HOSTS": '["algo-1"]', "SM_OUTPUT_DIR": str(ranks.folder)})
    shown = (ranks.folder / "failure").read_text()[:1024]
    assert shown.startswith("Rank 1") and "MemoryError" in shown and "What to try: Lower" in shown


def test_efa_is_used_where_the_host_has_one(tmp_path):
    assert sagemaker.efa_variables(tmp_path) == {}
    (tmp_path / "rdmap0/device").mkdir(parents=True)
    (tmp_path / "efa").mkdir()
    (tmp_path / "rdmap0/device/driver").symlink_to(tmp_path / "efa")
    assert sagemaker.efa_variables(tmp_path)["FI_PROVIDER"] == "efa"


def test_an_interface_in_nccls_own_file_is_not_overridden(tmp_path, monkeypatch):
    monkeypatch.delenv("NCCL_SOCKET_IFNAME", raising=False)
    monkeypatch.setenv("NCCL_CONF_FILE", str(path := tmp_path / "nccl.conf"))
    for text, expected in (("NCCL_DEBUG=INFO\n", False), ("NCCL_DEBUG=INFO\nNCCL_SOCKET_IFNAME=eth1\n", True)):
        path.write_text(text)
        assert network.nccl_has_an_interface() == expected
