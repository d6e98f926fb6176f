import json
import re
import subprocess
import sys

import psutil
import pytest

from commands import HF_DDP, SCRIPT, Command, results_in, succeed
from harness import wait_for
from hf_ddp_ext.environments.network import free_port


@pytest.mark.parametrize("words", [[], ["launch"], ["run"], ["sweep"], ["tune"], ["compare"], ["study"], ["doctor"]])
def test_help_does_not_import_torch(words):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *HF_DDP[1:], *words, "--help"], capture_output=True, text=True, timeout=60
    )
    assert done.returncode == 0 and "usage: hf-ddp" in done.stdout and "| torch" not in done.stderr


@pytest.mark.slow
def test_launch_runs_a_search(tmp_path):
    words = [*HF_DDP, "launch", "--nproc_per_node=2", "--join_timeout", "60", SCRIPT, "search"]
    output = succeed(words, tmp_path, {"OMP_NUM_THREADS": None})
    assert "OMP_NUM_THREADS" not in output and "new study created" not in output
    count, result = results_in(tmp_path)
    assert count == 2 and result.startswith("2 ranks COMPLETE FAIL COMPLETE PRUNED")


@pytest.mark.slow
def test_launch_passes_on_the_exit_code(tmp_path):
    (tmp_path / "my script.py").write_text(
        "import os, sys, time\nsys.exit(7) if os.environ['RANK'] == '1' else time.sleep(99)"
    )
    command = Command([*HF_DDP, "launch", "--nproc-per-node", "2", "my script.py"], tmp_path)
    assert command.wait(60) == 7 and "rank 1 exited with code 7" in command.output


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="no SIGTERM there")
def test_sigterm_to_the_launcher_saves_and_leaves_nothing(tmp_path):
    command = Command([*HF_DDP, "launch", "--nproc-per-node", "2", SCRIPT, "forever"], tmp_path)
    try:
        wait_for((tmp_path / "training-1").exists, 120)
        family = psutil.Process(command.process.pid).children(recursive=True)
        command.process.terminate()
        assert command.wait(30) == 143, command.output
    finally:
        command.end()
    assert not any(process.is_running() for process in family)
    assert len(list(tmp_path.glob("out/checkpoint-*/trainer_state.json"))) == 1


@pytest.mark.slow
def test_doctor_tests_two_nodes_and_reports_a_bad_interface(tmp_path):
    flags = ["doctor", "--json", "--nnodes", "2", "--master-addr", "127.0.0.1", "--master_port", free_port()]
    nodes = [Command([*HF_DDP, *flags, "--node-rank", rank], tmp_path) for rank in range(2)]
    assert [node.wait() for node in nodes] == [0, 0], nodes[0].output
    found = json.loads(nodes[1].output[nodes[1].output.index("{\n") :])
    assert found["network"]["ok"] and found["versions"]["torch"] and found["interface"]
    alone = Command([*HF_DDP, "doctor"], tmp_path, {"GLOO_SOCKET_IFNAME": "nowhere0"})
    assert alone.wait() == 1 and "Problem: GLOO_SOCKET_IFNAME=nowhere0" in alone.output


@pytest.mark.slow
def test_the_self_test_passes(tmp_path):
    found = json.loads(succeed([*HF_DDP, "doctor", "--self-test", "--json"], tmp_path, deadline=400))
    assert [row["outcome"] for row in found["self_test"]] == ["ok"] * 7 and found["versions"]["torch"]


@pytest.mark.slow
@pytest.mark.long
def test_the_self_test_shows_a_planted_fault_in_its_row(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os\n"
        "if os.environ.get('RANK') == '1':\n"
        "    import torch\n"
        "    torch.nn.Tanh.forward = lambda self, x: 1.1 * x.tanh()\n"
    )
    command = Command([*HF_DDP, "doctor", "--self-test"], tmp_path, {"PYTHONPATH": str(tmp_path)})
    assert command.wait(400) == 4
    assert re.search(r"training equals one process +FAILED .*weights differ", command.output)
