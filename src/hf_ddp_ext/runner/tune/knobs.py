"""The names by which a script's learning rate, and the few other values that matter, can be set."""

import re

from hf_ddp_ext.errors import SetupError
from hf_ddp_ext.runner.script import routes
from hf_ddp_ext.runner.script.flags import Value
from hf_ddp_ext.runner.sweep_file.metric import Metric
from hf_ddp_ext.runner.task import Findings

_RATE = re.compile(r"(.*[._-])?(lr|learning[_-]?rate)", re.IGNORECASE)


def own_value(findings: Findings, name: str) -> Value:
    return next((findings.own[route][name] for route in routes.ORDER if name in findings.own[route]), None)


def rate(findings: Findings, script: str) -> tuple[str, float]:
    """Return the name that sets the rate which the optimizer really has, and the script's own value for it."""
    in_use: list[Value] = [*findings.rates] or [findings.own[routes.FIELD]["learning_rate"]]
    names = [name for route in routes.ORDER for name in findings.own[route] if _RATE.fullmatch(name)]
    values = {
        name: value for name in names if isinstance(value := own_value(findings, name), float | int) and value > 0
    }
    name = next(
        (name for name, value in values.items() if value in in_use), None if findings.rates else "learning_rate"
    )
    if name not in values:
        raise SetupError(
            f"{script} builds its optimizer with the rate {in_use[0]}, which no flag, constant or training argument "
            "has. Put it in a constant at the top of the script, as in LEARNING_RATE = 1e-4."
        )
    return name, float(values[name])


def others(findings: Findings, metric: Metric, steps: int) -> list[dict[str, Value]]:
    """Return changes to try one after the other, for a training of so many steps."""
    fields = findings.own[routes.FIELD]
    changes: list[dict[str, Value]] = []
    if findings.lora:
        changes.append({f"LoraConfig.{name}": 2 * value for name, value in findings.lora.items()})
    beta = own_value(findings, "beta")
    # beta scales the loss and the rewards, so only another metric can compare two values of it.
    if isinstance(beta, float) and beta > 0 and not re.search("loss|reward(?!s?[/_]accurac)|margin", metric.name):
        changes += [{"beta": float(f"{beta * factor:.2g}")} for factor in (3, 1 / 3)]
    has_warmup = fields.get("warmup_steps") or fields.get("warmup_ratio")
    if not has_warmup and fields.get("lr_scheduler_type") not in ("constant", "reduce_lr_on_plateau") and steps >= 20:
        changes.append({"warmup_steps": steps // 10})
    if not findings.rates:
        changes.append({"weight_decay": 0.01 if own_value(findings, "weight_decay") == 0.1 else 0.1})
    return changes
