"""What the probe reads from a trainer that is about to train."""

import os

from transformers import Trainer

from hf_ddp_ext import masking
from hf_ddp_ext.runner.child import holdout
from hf_ddp_ext.runner.script.routes import Routes
from hf_ddp_ext.runner.task import Findings


def describe(trainer: Trainer, routes: Routes, findings: Findings) -> Findings:
    args = trainer.args
    for route, values in routes.own.items():
        plain = {name: value for name, value in values.items() if type(value) in (bool, int, float, str)}
        findings.own[route] = {name: value for name, value in plain.items() if not masking.is_secret(name, value)}  # type: ignore[misc]
    findings.output_dir = os.path.abspath(args.output_dir)
    findings.global_batch = args.per_device_train_batch_size * args.gradient_accumulation_steps * args.world_size
    groups = getattr(trainer.optimizer, "param_groups", ())
    findings.rates = [float(group.get("initial_lr", group["lr"]) or 0) for group in groups]
    if args.metric_for_best_model:
        findings.best_metric = (args.metric_for_best_model, bool(args.greater_is_better))
    findings.has_eval_dataset = trainer.eval_dataset is not None
    findings.evaluates_other_data = routes.source.calls("evaluate", with_arguments=True)
    findings.why_no_holdout = holdout.why_not(trainer)
    for config in getattr(trainer.model, "peft_config", {}).values():
        if type(config).__name__ == "LoraConfig":
            findings.lora = {"r": config.r, "lora_alpha": config.lora_alpha}
    return findings
