"""What a search shows in a real notebook kernel."""

import os
import sys

import pytest

from commands import PROJECT
from lab import need_modules

SEARCHES = {
    "optimize": "optimize(objective, 3)",
    "hyperparameter_search": "toys.searcher(**settings).hyperparameter_search(space, n_trials=3)",
}
SETUP = """
import toys
from hf_ddp_ext import optimize

def space(trial):
    trial.suggest_categorical("note", ["<b>bold</b>"])
    return toys.rate_space(trial)

def objective(trial):
    trainer = toys.trainer(**space(trial), **settings)
    trainer.train()
    return trainer.evaluate()["eval_loss"]
"""


@pytest.fixture(scope="module")
def run_cell(tmp_path_factory):
    """Run code in the kernel, and return the messages that a notebook would show, as (kind, content)."""
    need_modules("ipykernel", "jupyter_client")
    from jupyter_client import KernelManager

    def run(code):
        messages = []
        reply = client.execute_interactive(code, timeout=180, output_hook=messages.append)
        assert reply["content"]["status"] == "ok", "\n".join(reply["content"]["traceback"])
        return [(each["msg_type"], each["content"]) for each in messages]

    folder = tmp_path_factory.mktemp("notebook")
    path = os.pathsep.join([str(PROJECT / "tests"), *sys.path])
    manager = KernelManager(ip="127.0.0.1")
    manager.start_kernel(cwd=folder, env=os.environ | {"PYTHONPATH": path, "IPYTHONDIR": str(folder)})
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(60)
        run(SETUP)
        yield run
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


@pytest.mark.parametrize("disable_tqdm", [False, True])
@pytest.mark.parametrize("search", SEARCHES)
def test_a_search_shows_one_table_that_updates_itself(run_cell, search, disable_tqdm):
    run_cell(f"settings = dict(disable_tqdm={disable_tqdm}, logging_strategy='steps', logging_steps=1)")
    messages = run_cell(f"{SEARCHES[search]};")
    (shown,) = [content for kind, content in messages if kind == "display_data"]
    updates = [content for kind, content in messages if kind == "update_display_data"]
    assert {each["transient"]["display_id"] for each in updates} == {shown["transient"]["display_id"]}
    page = updates[-1]["data"]["text/html"]
    assert page.count(">complete<") == 3
    assert page.count("note=&lt;b&gt;bold&lt;/b&gt;") == 3
    printed = "".join(content["text"] for kind, content in messages if kind == "stream")
    assert "Trial 1 scored" not in printed
    assert "grad_norm" not in printed
    assert "\r" not in printed
