"""The sweep file with which a search can go on from what `tune` advises."""

import json
from collections.abc import Mapping

from hf_ddp_ext import masking
from hf_ddp_ext.runner import accelerate_config
from hf_ddp_ext.runner.script.flags import Value
from hf_ddp_ext.runner.sweep.script_setup import ScriptSetup
from hf_ddp_ext.tuner import ladder

FILE = "tune-further.yaml"


def sweep_file(setup: ScriptSetup, rates: Mapping[str, float], advised: Mapping[str, Value]) -> str:
    """Return the file's text, with the advised values first. Each value is JSON, in which text stays text."""
    start = {name: float(advised.get(name, own)) for name, own in rates.items()}  # type: ignore[arg-type]
    parameters: dict[str, object] = {}
    for name, rate in start.items():
        bounds = {"min": float(f"{rate / ladder.STEP:.2g}"), "max": float(f"{rate * ladder.STEP:.2g}")}
        parameters[name] = {"distribution": "log_uniform_values", **bounds}
    for name, value in advised.items():
        if name not in start and not masking.is_secret(name, value):
            parameters[name] = {"value": value}
    launcher = ["accelerate", "launch", *flags] if (flags := setup.launch.flags()) else ["python"]
    launcher = [word.replace("--nproc-per-node", "--num_processes") for word in launcher]
    words = [*(accelerate_config.outer_launcher() or launcher), *setup.script.words, *setup.file.command.arguments]
    metric = {"name": setup.file.metric.name, "goal": setup.file.metric.goal}
    top = {"command": masking.mask_command(words), "method": "bayes", "run_cap": 20, "metric": metric, "start": start}
    lines = [f"{key}: {json.dumps(value)}" for key, value in top.items()]
    return "\n".join(
        [*lines, "parameters:", *(f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in parameters.items()), ""]
    )
