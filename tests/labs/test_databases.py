"""A study in PostgreSQL, and in optuna-dashboard."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

import pytest

import lab
import studies
import sweeps
from commands import HF_DDP, Command, succeed
from harness import wait_for
from hf_ddp_ext.environments.network import free_port, why_unreachable


@pytest.fixture
def postgres():
    lab.need_modules("psycopg2")
    programs = max(Path("/usr/lib/postgresql").glob("*/bin"), default=None)
    lab.need(programs, "Debian's postgresql")
    with tempfile.TemporaryDirectory() as folder:
        user = {"user": "postgres"} if os.geteuid() == 0 else {}  # it refuses to run as root
        if user:
            shutil.chown(folder, "postgres")
        subprocess.run([programs / "initdb", "-D", "data", "-A", "trust", "-U", "lab"], cwd=folder, check=True, **user)
        words = [programs / "postgres", "-D", "data", "-k", folder, "-c", "listen_addresses="]
        server = subprocess.Popen(words, cwd=folder, **user)
        try:
            wait_for(
                lambda: (
                    subprocess.run(
                        [programs / "pg_isready", "-q", "-h", folder, "-U", "lab", "-d", "postgres"]
                    ).returncode
                    == 0
                )
            )
            yield f"postgresql+psycopg2://lab@/postgres?host={folder}"
        finally:
            server.terminate()
            server.wait(60)


@pytest.mark.long
def test_a_killed_search_goes_on_from_postgres(ranks, postgres):
    studies.survives_a_kill(ranks, postgres)
    succeed([*HF_DDP, "study", "add", postgres, "learning_rate=0.05"], ranks.folder)
    assert "4 complete, 1 interrupted, 1 waiting" in succeed([*HF_DDP, "study", "status", postgres], ranks.folder)


def test_a_sweep_goes_on_from_postgres(ranks, postgres):
    flags = [f"--storage={postgres}", "--count=2", "--seeds=2", "--no-final-run"]
    outputs = [sweeps.sweep(ranks, sweeps.grid(sweeps.RATES), flags=flags) for _ in range(2)]
    assert "Going on with" in outputs[1] and "Best: trial 1" in outputs[1] and "better than yours" in outputs[1]
    assert "Trial 2 starts" in outputs[1] and "Trial 1 starts" not in outputs[1]


def test_the_dashboard_shows_metrics_durations_and_causes(ranks):
    lab.need_modules("optuna_dashboard")
    studies.survives_a_kill(ranks, "study.log")
    port = free_port()
    words = [Path(sys.executable).with_name("optuna-dashboard"), "study.log", "--host", "127.0.0.1", "--port", port]
    dashboard = Command(words, ranks.folder)
    try:
        wait_for(lambda: why_unreachable("127.0.0.1", port, 1) is None)
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        trials = json.load(direct.open(f"http://127.0.0.1:{port}/api/studies/0", timeout=30))["trials"]
    finally:
        dashboard.end()
    attrs = [{each["key"]: each["value"] for each in trial["user_attrs"]} for trial in trials]
    assert "eval_loss" in attrs[0]["metrics"] and "job died" in attrs[2]["failure"]
    assert trials[0]["datetime_complete"] > trials[0]["datetime_start"]
