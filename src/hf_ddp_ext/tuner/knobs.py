"""The values that matter after the learning rate, in the order in which they tend to."""

import re
from collections.abc import Iterator, Mapping

from hf_ddp_ext.tuner.outcomes import Values

LENGTHS = ("num_train_epochs", "max_steps")
ACCUMULATION = "gradient_accumulation_steps"
LAYERS = "LoraConfig.target_modules"
_FEWEST_STEPS = 20


def changes(own: Mapping[str, float | str], kept: Values, steps: int, metric: str) -> Iterator[Values]:
    """Yield changes to try on top of those that have been `kept`, by their fields' names. `own` has those in use."""
    numbers = {name: value for name, value in own.items() if not isinstance(value, str)}
    length = next(name for name in LENGTHS if name in own)
    yield {length: 2 * numbers[length]}
    if length in kept:
        yield {length: 4 * numbers[length]}
    if LAYERS in own:
        yield {LAYERS: "all-linear"}
    if "LoraConfig.r" in own:
        yield {name: 2 * numbers[name] for name in ("LoraConfig.r", "LoraConfig.lora_alpha")}
    # More accumulation raises the batch without needing more memory.
    accumulation = int(numbers[ACCUMULATION])
    if accumulation % 2 == 0:
        yield {ACCUMULATION: accumulation // 2}
    if steps >= 2 * _FEWEST_STEPS and ACCUMULATION not in kept:
        yield {ACCUMULATION: 2 * accumulation}
    if own.get("warmup_steps") == 0 and steps >= _FEWEST_STEPS:
        yield {"warmup_steps": steps // 10}
    if "weight_decay" in own:
        yield {"weight_decay": 0.01 if own["weight_decay"] == 0.1 else 0.1}
    # DPO's beta scales the loss and the rewards, so only another metric can compare two values of it.
    if numbers.get("beta") and not re.search("loss|reward(?!s?[/_]accurac)|margin", metric):
        for factor in (3, 1 / 3):
            yield {"beta": float(f"{numbers['beta'] * factor:.2g}")}


def length_of(own: Mapping[str, float | str], changed: Mapping[str, float | str]) -> float:
    """Return the cost of a training with these changes, in trainings with none."""
    factor = 1.0
    lengthening = [*LENGTHS, ACCUMULATION] if "max_steps" in own else LENGTHS
    for name in lengthening:
        if name in changed and name in own:
            factor *= float(changed[name]) / float(own[name])
    return factor
