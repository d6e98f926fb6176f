"""A search asks the Hub once, so a model that is updated meanwhile does not change under it."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForSequenceClassification

import stand_in_hub
import toys
from hf_ddp_ext import optimize
from hf_ddp_ext.search.worker import hub_lookups


def publish(hub, bias):
    """Commit a model that can be told by its bias."""
    model = toys.classifier()
    torch.nn.init.constant_(model.classifier.bias, bias)
    folder = Path(f"hub-{hub.server_port}-{bias}").absolute()
    folder.mkdir(exist_ok=True)
    model.config.to_json_file(folder / "config.json")  # save_pretrained writes on rank 0 only
    save_file(model.state_dict(), folder / "model.safetensors", {"format": "pt"})
    hub.commits[str(bias) * 40] = folder


def load(hub):
    return AutoModelForSequenceClassification.from_pretrained("me/model", cache_dir=f"cache-{hub.server_port}")


def bias_of(model):
    return model.classifier.bias[0].item()


def through_optimize(build):
    optimize(lambda trial: bias_of(build()), 3)


def through_the_trainer(build):
    trainer = toys.searcher(
        lambda: toys.classifier(), train=toys.sentences(16), evaluation=toys.sentences(4), max_steps=2
    )
    trainer.model_init = lambda: build()
    trainer.hyperparameter_search(toys.rate_space, n_trials=3)


@pytest.mark.parametrize("search", [through_optimize, through_the_trainer])
def test_all_trials_get_the_model_as_it_was_first_seen(ranks, search):
    def body(rank):
        toys.arguments()  # the ranks join before the stand-in forbids other addresses
        hub = stand_in_hub.serve()
        publish(hub, 1)
        biases, requests = [], []

        def build():
            model = load(hub)
            biases.append(bias_of(model))
            requests.append(len(hub.requests))
            publish(hub, 2)
            return model

        search(build)
        return biases, requests, bias_of(load(hub))

    for biases, requests, afterwards in ranks.run(body):
        assert len(biases) >= 3
        assert set(biases) == {1}
        assert requests[-1] == requests[0]
        assert afterwards == 2


def test_stored_answers_give_the_same_model_again(ranks):
    def body(rank):
        hub = stand_in_hub.serve()
        publish(hub, 1)
        answers = {}
        with hub_lookups.asking_once(answers):
            load(hub)
        publish(hub, 2)
        load(hub)
        with hub_lookups.asking_once(json.loads(json.dumps(answers))):
            return bias_of(load(hub))

    assert ranks.agreed(body, 1) == 1
