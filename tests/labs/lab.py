"""What the labs share: finding their platform, and a network that reaches nothing."""

import importlib.util
import os
import shlex
import shutil
import subprocess

import pytest

from commands import PROJECT

LABS = PROJECT / ".labs"
NO_PROXY = dict.fromkeys(
    name for scheme in ("http", "https", "all") for name in (f"{scheme}_proxy", f"{scheme.upper()}_PROXY")
)


def need(available, what):
    if not available:
        (pytest.fail if os.environ.get("REQUIRE_LABS") else pytest.skip)(f"needs {what}; see docs/development.md")


def need_programs(*names):
    for name in names:
        need(shutil.which(name), name)


def need_modules(*names):
    for name in names:
        need(importlib.util.find_spec(name), f"the Python package {name}")


def need_namespaces():
    need_programs("unshare", "ip")
    need(subprocess.run(["unshare", "-nmu", "true"], capture_output=True).returncode == 0, "root, to make namespaces")


def isolated(words, for_mpi=False):
    """The command in namespaces of its own, with loopback only. All that it starts ends with it.

    Open MPI will not start without another interface, so it gets a cable whose two ends are both inside.
    """
    need_namespaces()
    steps = ["ip link set lo up", "ip addr add 127.0.0.2/8 dev lo"]
    if for_mpi:
        steps += ["ip link add cable type veth peer name end", "ip addr add 10.77.0.1/24 dev cable"]
        steps += ["ip link set cable up", "ip link set end up"]
    script = " && ".join([*steps, shlex.join(map(str, words))])
    return ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc", "sh", "-c", script]
