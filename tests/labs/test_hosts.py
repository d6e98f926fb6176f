"""Two hosts: network namespaces joined by a cable, each with a name that resolves to loopback."""

import json
import os
import shlex
import subprocess

import pytest

import lab
from commands import HF_DDP, SCRIPT, Command, result_in, results_in
from harness import wait_for
from sweeps import ARGS, grid, states

ADDRESSES = ["10.77.0.1", "10.77.0.2"]


class Hosts:
    def __init__(self, folder):
        self.folder, self.names, self.commands = folder, [f"hfddp{os.getpid()}-{index}" for index in range(2)], []

    def do(self, index, *words):
        subprocess.run(["ip", "netns", "exec", self.names[index], *words], check=True, timeout=20)

    def start(self, index, words):
        hosts = self.folder / f"hosts-{index}"
        hosts.write_text(f"127.0.0.1 localhost\n127.0.1.1 node{index}\n{ADDRESSES[1 - index]} node{1 - index}\n")
        setup = f"hostname node{index} && mount --bind {hosts.name} /etc/hosts && exec {shlex.join(map(str, words))}"
        inside = ["ip", "netns", "exec", self.names[index], "unshare", "-mu", "sh", "-c", setup]
        self.commands.append(Command(inside, self.folder, {"GLOO_SOCKET_IFNAME": None}))
        return self.commands[-1]

    def launch(self, index, *job, node_rank=None, per_node=1, limit=40, tool="launch"):
        flags = ["--nnodes", 2, "--node-rank", index if node_rank is None else node_rank, "--master-addr", "node0"]
        return self.start(index, [*HF_DDP, tool, *flags, "--nproc-per-node", per_node, "--join-timeout", limit, *job])

    def drop(self, index, rule):
        chain = "add table ip lab; add chain ip lab in { type filter hook input priority 0; }"
        self.do(index, "nft", f"{chain}; add rule ip lab in iifname cable {rule} drop")


@pytest.fixture
def hosts(tmp_path):
    lab.need_namespaces()
    lab.need_programs("nft")
    made = Hosts(tmp_path)
    try:
        for name in made.names:
            subprocess.run(["ip", "netns", "add", name], check=True)
        made.do(0, "ip", "link", "add", "cable", "type", "veth", "peer", "name", "cable", "netns", made.names[1])
        for index, address in enumerate(ADDRESSES):
            made.do(index, "sh", "-c", f"ip link set lo up; ip addr add {address}/24 dev cable; ip link set cable up")
        yield made
    finally:
        for command in made.commands:
            command.end()
        for name in made.names:
            subprocess.run(["ip", "netns", "delete", name], check=False)


def all_fail(nodes, *words, code=1):
    for node in nodes:
        assert node.wait(90) == code, node.output
        assert all(word in node.output for word in words), node.output


@pytest.mark.parametrize("job", ["search", "parallel"])
@pytest.mark.long_cases("search")
def test_a_search_on_two_hosts_needs_no_interface(hosts, job):
    nodes = [hosts.launch(index, SCRIPT, job, per_node=2, limit=120) for index in range(2)]
    assert [node.wait(240) for node in nodes] == [0, 0], nodes[0].output + nodes[1].output
    count, result = results_in(hosts.folder)
    assert count == 4 and result.startswith("4 ranks COMPLETE FAIL COMPLETE") and "over cable" in nodes[0].output


def test_plain_torchrun_needs_no_interface_either(hosts):
    flags = ["--nnodes=2", "--nproc-per-node=1", "--master-addr=node0"]
    nodes = [hosts.start(index, ["torchrun", *flags, f"--node-rank={index}", SCRIPT, "train"]) for index in range(2)]
    assert [node.wait() for node in nodes] == [0, 0], nodes[0].output + nodes[1].output
    assert results_in(hosts.folder)[0] == 2


def test_a_node_that_never_starts(hosts):
    all_fail(
        [hosts.launch(0, SCRIPT, "train", limit=12)], "has been waiting 10 s", "Gave up after 12 s", "missing node 1"
    )


def test_two_nodes_with_rank_0(hosts):
    all_fail(
        [hosts.launch(index, SCRIPT, "train", node_rank=0) for index in range(2)], "Node 0 is taken twice", "node1"
    )


def test_the_master_port_is_dropped(hosts):
    hosts.drop(0, "tcp dport 29500")
    master, other = (hosts.launch(index, SCRIPT, "train", limit=6) for index in range(2))
    all_fail([master], "missing node 1", "--dport 29500")
    all_fail([other], "master at node0:29500", "firewall")


@pytest.mark.parametrize(("tool", "job", "code"), [("launch", [SCRIPT, "train"], 1), ("doctor", [], 3)])
@pytest.mark.long_cases("doctor")
def test_only_the_master_port_is_open(hosts, tool, job, code):
    hosts.drop(0, "tcp dport != 29500 tcp flags == syn")
    nodes = [hosts.launch(index, *job, tool=tool) for index in range(2)]
    all_fail(
        nodes,
        "reach the master but not each other",
        f"On node0, run: iptables -I INPUT -p tcp -s {ADDRESSES[1]}",
        code=code,
    )


def test_doctor_on_a_healthy_network(hosts):
    nodes = [hosts.launch(index, "--json", tool="doctor") for index in range(2)]
    assert [node.wait() for node in nodes] == [0, 0], nodes[0].output
    assert json.loads(nodes[0].output[nodes[0].output.index("{\n") :])["interface"] == "cable"


def test_the_link_is_cut_during_training(hosts):
    nodes = [hosts.launch(index, SCRIPT, "forever", "--ddp_hang_timeout", 6) for index in range(2)]
    wait_for((hosts.folder / "training-1").exists, 120)
    hosts.do(1, "ip", "link", "set", "cable", "down")
    all_fail(nodes, "why the job ended", "link")
    assert "Rank 1 on node1" in nodes[0].output and "rank 0 on node0" in nodes[1].output.lower()


def test_a_sweep_whose_trials_span_two_hosts(hosts):
    (hosts.folder / "sweep.yaml").write_text(grid({"fault": ["raise", "none"]}))
    nodes = [hosts.launch(index, "sweep.yaml", *ARGS, limit=120, tool="sweep") for index in range(2)]
    assert [node.wait(300) for node in nodes] == [0, 0], nodes[0].output + nodes[1].output
    assert states(hosts) == "FAIL COMPLETE" and result_in(hosts.folder / "out")["ranks"] == 2
    assert "Rank 1 on node1 failed" in nodes[0].output
