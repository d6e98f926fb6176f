"""Tiny models, data and trainers for the tests, and the one-process reference."""

import os
import time
from pathlib import Path

import optuna
import pytest
import torch
import transformers
from packaging.version import Version
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from torch import nn
from torch.utils.data import DataLoader, IterableDataset
from transformers import (
    BertForSequenceClassification,
    LlamaForCausalLM,
    T5ForConditionalGeneration,
    Trainer,
    TrainerCallback,
    set_seed,
)

from hf_ddp_ext import DDPCallback, DDPSeq2SeqTrainingArguments, DDPTrainingArguments

LR = 0.05
SGD = {"optim": "sgd", "lr_scheduler_type": "constant", "max_grad_norm": 0}
EVALUATING = {"eval_strategy": "steps", "eval_steps": 2}
KEEPING_BEST = EVALUATING | {"save_strategy": "steps", "save_steps": 2, "load_best_model_at_end": True}
CHECKPOINTING = (
    "activation_checkpointing"
    if hasattr(DDPTrainingArguments, "activation_checkpointing")
    else "gradient_checkpointing"
)
COUNTS_FIRST_LABEL = Version(transformers.__version__) < Version("5.10")
DEFAULTS = {
    "output_dir": "out",
    "report_to": "none",
    "disable_tqdm": True,
    "save_strategy": "no",
    "logging_strategy": "no",
    "per_device_train_batch_size": 4,
    "per_device_eval_batch_size": 4,
    "learning_rate": LR,
    "max_steps": 6,
}


class Regressor(nn.Module):
    def __init__(self, width=6, spy=None, dropout=0.0, norm=False, seed=0):
        super().__init__()
        if seed is not None:
            torch.manual_seed(seed)
        self.first, self.last = nn.Linear(3, width), nn.Linear(width, 1)
        self.middle = nn.Sequential(nn.BatchNorm1d(width) if norm else nn.Identity(), nn.Tanh(), nn.Dropout(dropout))
        self.spy = spy

    def forward(self, x, labels, row=None):
        hidden = self.middle(self.first(x))
        if self.spy:
            self.spy(hidden, row)
        logits = self.last(hidden)[:, 0]
        return {"loss": (logits - labels).square().mean(), "logits": logits}


def learning_from(seen):
    """A spy that lists the rows which add to the gradient, and so leaves out stand-ins."""

    def spy(hidden, row):
        hidden.register_hook(lambda gradient: seen.extend(row.tolist()) if gradient.any() else None)

    return spy


def points(count, start=0):
    values = [torch.tensor([n * 0.7, n * 1.3, n * 2.9]).sin() for n in range(start, start + count)]
    return [{"x": x, "labels": x[0] - x[1] * x[2], "row": start + n} for n, x in enumerate(values)]


def classifier(**changes):
    set_seed(0)
    sizes = {
        "vocab_size": 20,
        "hidden_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 8,
    }
    still = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "initializer_range": 0.3}
    return BertForSequenceClassification(transformers.BertConfig(**sizes | still | changes))


def language_model():
    set_seed(0)
    sizes = {
        "vocab_size": 20,
        "hidden_size": 8,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "intermediate_size": 8,
    }
    return LlamaForCausalLM(transformers.LlamaConfig(**sizes, initializer_range=0.3))


def translator():
    set_seed(0)
    sizes = {"vocab_size": 20, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    return T5ForConditionalGeneration(transformers.T5Config(**sizes, dropout_rate=0.0, decoder_start_token_id=0))


def sentences(count, start=0, labels="class"):
    def row(n):
        ids = [2 + (n * 7 + place * place) % 18 for place in range(2 + n * 5 % 7)]
        return {"input_ids": ids, "labels": {"class": n * n % 3 % 2, "tokens": ids, "target": ids[: 1 + n % 4]}[labels]}

    return [row(n) for n in range(start, start + count)]


def collate(rows):
    if "x" in rows[0]:
        return torch.utils.data.default_collate(rows)

    def padded(name, filler):
        return nn.utils.rnn.pad_sequence([torch.tensor(row[name]) for row in rows], True, filler)

    ids = padded("input_ids", 0)
    labels = (
        padded("labels", -100) if isinstance(rows[0]["labels"], list) else torch.tensor([row["labels"] for row in rows])
    )
    return {"input_ids": ids, "attention_mask": ids.ne(0).long(), "labels": labels}


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        return iter(self.rows[worker.id :: worker.num_workers] if worker else self.rows)


class On(TrainerCallback):
    """On(step_end=lambda trainer_state, control: ...)"""

    def __init__(self, **actions):
        def handler(action):
            def handle(args, state, control, **kwargs):
                action(state, control)

            return handle

        for event, action in actions.items():
            setattr(self, f"on_{event}", handler(action))


def at_step(step, action):
    return On(step_end=lambda state, control: state.global_step == step and action())


def arguments(cls=DDPTrainingArguments, **changes):
    return cls(**DEFAULTS | {"use_cpu": not os.environ.get("TEST_ON_GPU")} | changes)


def trainer(model=None, cls=Trainer, callbacks=(), stock=False, options=None, train=None, evaluation=None, **changes):
    """`changes` go to the arguments and `options` to the trainer. A function in place of the model is model_init."""
    seq2seq = issubclass(cls, transformers.Seq2SeqTrainer)
    kinds = (transformers.TrainingArguments, DDPSeq2SeqTrainingArguments if seq2seq else DDPTrainingArguments)
    args = arguments(kinds[not stock], **changes)
    model = Regressor() if model is None else model
    given = {"model" if isinstance(model, nn.Module) else "model_init": model, "data_collator": collate}
    given["train_dataset"] = points(40) if train is None else train
    given["eval_dataset"] = points(9, 500) if evaluation is None else evaluation
    return cls(args=args, callbacks=[*([] if stock else [DDPCallback()]), *callbacks], **given | (options or {}))


def with_loader(loader, base=Trainer):
    class OwnLoader(base):
        def get_train_dataloader(self):
            return loader

        def get_eval_dataloader(self, eval_dataset=None):
            return loader

    return OwnLoader


def loader(rows, size=4, **options):
    return DataLoader(rows, size, collate_fn=collate, **options)


def weights(model):
    return torch.cat([parameter.detach().flatten().cpu() for parameter in model.parameters()]).tolist()


def close_to(expected, tolerance=2e-5):
    return pytest.approx(expected, abs=tolerance)


def global_batches(shards, rows_per_step):
    starts = range(0, max(map(len, shards)), rows_per_step)
    return [[row for shard in shards for row in shard[start : start + rows_per_step]] for start in starts]


def reference(model, batches, linear_decay=False):
    """Plain SGD in one process, with no Trainer. Returns the weights and each step's loss."""
    losses = []
    for step, rows in enumerate(batches):
        loss = model(**collate(rows))["loss"]
        loss.backward()
        torch.optim.SGD(model.parameters(), LR * (1 - step / len(batches) if linear_decay else 1)).step()
        model.zero_grad()
        losses.append(loss.item())
    return weights(model), losses


def rate_space(trial):
    return {"learning_rate": trial.suggest_float("learning_rate", 1e-4, 0.3, log=True)}


def searcher(model_init=None, **changes):
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    return trainer(model_init or (lambda: Regressor(seed=None)), **EVALUATING | changes)


def study_of(searched):
    return next(each for each in searched.callback_handler.callbacks if isinstance(each, DDPCallback)).study


def states(searched):
    return [trial.state.name for trial in study_of(searched).trials]


def fire():
    """Note that an injected fault happened, and when."""
    Path("fired").write_text(str(time.time()))


def fired_at(folder):
    return float(Path(folder, "fired").read_text())


def fail(error):
    fire()
    raise error


def padding_collator():
    """One of transformers' own, which is known to treat each row by itself."""
    words = Tokenizer(models.WordLevel({"[PAD]": 0, "[UNK]": 1}, "[UNK]"))
    return transformers.DataCollatorWithPadding(
        transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]")
    )


def journal(path):
    return optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend(str(path)))


def save_tiny(model, folder):
    words = ["[PAD]", "[END]", "[UNK]", *"the to a in is on will at and for it up my off lights door play".split()]  # noqa: SIM905
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing("$A [END]", special_tokens=[("[END]", 1)])
    special = {"pad_token": "[PAD]", "eos_token": "[END]", "model_input_names": ["input_ids", "attention_mask"]}
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(folder)
    model.save_pretrained(folder)
    return str(folder)
