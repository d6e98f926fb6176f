"""A checkpoint gives back every weight that was trained, also where stock's would not."""

import functools
import itertools

import pytest
import safetensors.torch
import torch
import transformers
from transformers import set_seed

import toys
from toys import weights

SEEDS = itertools.count()
SIZES = {"vocab_size": 20, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}


def old_bert(folder):
    """Its LayerNorm weights are called gamma and beta, as in bert-base-uncased."""
    toys.classifier().save_pretrained(folder)
    saved = safetensors.torch.load_file(folder / "model.safetensors")
    old = {n.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): t for n, t in saved.items()}
    safetensors.torch.save_file(old, folder / "old", {"format": "pt"})
    (folder / "old").replace(folder / "model.safetensors")
    return lambda: transformers.BertForSequenceClassification.from_pretrained(folder)


def experts():
    """With more than ten, the order of their names as text is not their order as numbers."""
    config = transformers.MixtralConfig(**SIZES, num_key_value_heads=2, num_local_experts=11, num_experts_per_tok=11)
    return transformers.MixtralForCausalLM(config)


def experts_in_shards():
    model = experts()
    save = functools.partial(type(model).save_pretrained, model)
    model.save_pretrained = lambda *args, **kwargs: save(*args, **kwargs | {"max_shard_size": 1000})
    return model


def injected_lora():
    """Its frozen pooler is drawn anew each time, so it must come from the checkpoint."""
    import peft

    model = toys.classifier()
    torch.nn.init.normal_(model.bert.pooler.dense.weight, generator=torch.Generator().manual_seed(next(SEEDS)))
    return peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["query"]), model)


def lora_with_a_head():
    import peft

    model = peft.get_peft_model(toys.classifier(), peft.LoraConfig(target_modules=["query"]))
    model.classifier.requires_grad_(True)
    return model


def inner_lora():
    import peft

    model = toys.language_model()
    model.add_adapter(peft.LoraConfig(target_modules=["q_proj"]))
    return model


def p_tuning():
    import peft

    config = peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=2, encoder_hidden_size=4)
    return peft.get_peft_model(toys.language_model(), config)


def tied():
    model = toys.Regressor(width=3)
    model.middle.append(torch.nn.Linear(3, 3))
    model.middle[-1].weight = model.first.weight
    return model


KINDS = {
    "old bert": (None, "class"),
    "neox": (lambda: transformers.GPTNeoXForCausalLM(transformers.GPTNeoXConfig(**SIZES)), "tokens"),
    "experts": (experts, "tokens"),
    "experts in shards": (experts_in_shards, "tokens"),
    "injected lora": (injected_lora, "class"),
    "lora with a head": (lora_with_a_head, "class"),
    "inner lora": (inner_lora, "tokens"),
    "p-tuning": (p_tuning, "tokens"),
    "tied": (tied, None),
}


@pytest.mark.sampled
@pytest.mark.parametrize("kind", KINDS)
def test_resuming_and_loading_the_best_model_lose_no_weight(ranks, kind):
    if "lora" in kind or kind == "p-tuning":
        pytest.importorskip("peft")
    make, labels = KINDS[kind]
    make = make or old_bert(ranks.folder / "pretrained")
    data = (
        {"train": toys.sentences(32, labels=labels), "evaluation": toys.sentences(4, labels=labels)} if labels else {}
    )

    def body(rank):
        def build():
            set_seed(0)
            return make()

        def trainer(model, at):
            spy = toys.On(step_end=lambda state, _: at.update({state.global_step: weights(trained.model)}))
            # The first evaluation is the best.
            options = {"compute_metrics": lambda _: {"score": -trained.state.global_step}}
            settings = toys.KEEPING_BEST | {"max_steps": 4, "metric_for_best_model": "score"}
            trained = toys.trainer(model, callbacks=[spy], options=options, **data | settings)
            return trained

        unbroken, resumed, searched = {}, {}, {}
        (first := trainer(build(), unbroken)).train()
        trainer(build(), resumed).train("out/checkpoint-2")
        assert resumed[4] == toys.close_to(unbroken[4], 1e-6)
        assert weights(first.model) == unbroken[2] != unbroken[4]
        (searcher := trainer(build, searched)).hyperparameter_search(lambda _: {}, n_trials=1, direction="maximize")
        assert weights(searcher.model) == searched[2]

    ranks.run(body)
