"""The scheduler's cheaper steps give the loss and the gradient of the whole batch."""

from functools import partial

import optuna
import pytest
import torch
import transformers

import toys
from hf_ddp_ext.patching import Patcher
from hf_ddp_ext.trainer import models
from hf_ddp_ext.trainer.training import by_length
from toys import close_to, rate_space, searcher, weights

SIZES = {"vocab_size": 20, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "pad_token_id": 0}
SIZES |= {"intermediate_size": 8, "num_key_value_heads": 2, "head_dim": 4, "embedding_size": 8, "hidden_dim": 8}
SIZES |= {"ffn_dim": 8, "word_embed_proj_dim": 8, "decoder_start_token_id": 0, "initializer_range": 0.3}
SEQ2SEQ = {"decoder_layers": 1, "decoder_attention_heads": 2, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8, "d_ff": 8}
NO_DROPOUT = dict.fromkeys(("hidden_dropout_prob", "attention_probs_dropout_prob", "seq_classif_dropout"), 0.0)
NO_DROPOUT |= {"dropout": 0.0, "attention_dropout": 0.0}
HEADS = {
    "ForSequenceClassification": (transformers.AutoModelForSequenceClassification, "class"),
    "ForTokenClassification": (transformers.AutoModelForTokenClassification, "tokens"),
    "ForMaskedLM": (transformers.AutoModelForMaskedLM, "tokens"),
    "ForCausalLM": (transformers.AutoModelForCausalLM, "tokens"),
    "ForConditionalGeneration": (transformers.AutoModelForSeq2SeqLM, "target"),
}


def tiny(head, kind, **changes):
    transformers.set_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | SEQ2SEQ | {"num_labels": 20} | changes)
    config.use_cache, config.num_decoder_layers = False, 1
    return HEADS[head][0].from_config(config).eval()


def test_each_listed_model_is_blind_to_padding(ranks):
    def body(rank):
        by_length._PASS_COST["cpu"], worst = 1, {}
        for head, (_, labels) in HEADS.items():
            for kind in by_length.BLIND_TO_PADDING[head]:
                model = tiny(head, kind)
                trainer = toys.trainer(model)
                meter = by_length.BatchMeter(trainer, training=True)
                whole = meter.measure(toys.collate(toys.sentences(9, labels=labels)), 9)
                pieces = by_length.cut(trainer, whole, meter)
                assert len(pieces) > 2
                meter = by_length.BatchMeter(trainer, training=False)
                counts = [meter.measure(piece.data, piece.rows).labels for piece in pieces]
                parts = [model(**each.data).loss * n / sum(counts) for each, n in zip(pieces, counts, strict=True)]
                worst[head, kind] = abs(sum(parts) - model(**whole.data).loss).item()
        return worst

    assert {name: error for name, error in ranks.agreed(body, 1).items() if not error < 1e-5} == {}


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("build", "labels"), [(toys.classifier, "class"), (toys.language_model, "tokens"), (toys.translator, "target")]
)
def test_a_scheduled_trial_trains_the_same_weights_on_fewer_tokens(ranks, build, labels):
    def search(**options):
        by_length._PASS_COST["cpu"], tokens, end, rows = 2, [], [], toys.sentences(41, labels=labels)

        def count(original, ids, table, *args):
            tokens.append(ids.numel() * (torch.is_grad_enabled() and len(table) == SIZES["vocab_size"]))
            return original(ids, table, *args)

        spy = toys.On(train_end=lambda *_: end.__setitem__(slice(None), weights(trainer.model)))
        settings = toys.SGD | {"per_device_train_batch_size": 5, "gradient_accumulation_steps": 2}
        trainer = searcher(lambda: build(), train=rows, evaluation=rows[:5], callbacks=[spy], **settings)
        with Patcher() as patcher:
            patcher.set(torch.nn.functional, "embedding", partial(count, torch.nn.functional.embedding))
            grid = optuna.samplers.GridSampler({"learning_rate": [toys.LR]})
            trainer.hyperparameter_search(rate_space, sampler=grid, **options)
        return end, sum(tokens)

    for (cut, fewer), (whole, tokens) in ranks.run(lambda rank: (search(scheduler="halving"), search()), 3):
        assert cut == close_to(whole)
        assert fewer < tokens


def test_the_schedulers_own_evaluations_have_the_loss_of_whole_batches_on_fewer_tokens(ranks):
    def search(cost):
        by_length._PASS_COST["cpu"], tokens, rows = cost, [], toys.sentences(24, labels="tokens")

        def count(original, ids, table, *args):
            tokens.append(ids.numel() * (not torch.is_grad_enabled()))
            return original(ids, table, *args)

        trainer = searcher(lambda: toys.language_model(), train=rows, evaluation=rows, eval_strategy="no", **toys.SGD)
        with Patcher() as patcher:
            patcher.set(torch.nn.functional, "embedding", partial(count, torch.nn.functional.embedding))
            grid = optuna.samplers.GridSampler({"learning_rate": [toys.LR]})
            trainer.hyperparameter_search(rate_space, sampler=grid, scheduler="halving")
        return list(toys.study_of(trainer).trials[0].intermediate_values.values()), sum(tokens)

    for (cut, fewer), (whole, tokens) in ranks.run(lambda rank: (search(1), search(10**6))):
        assert len(cut) >= 2
        assert cut == close_to(whole)
        assert fewer < tokens


def test_later_pieces_add_to_dense_gradients_of_each_listed_model(ranks):
    def gradients(model, labels, only_rows):
        model.zero_grad()
        for rows in (3, 5):
            with Patcher() as patcher:
                if only_rows:
                    by_length.add_only_used_rows(model, patcher)
                    assert any(getattr(each, "sparse", False) for each in model.modules()) == (rows == 5)
                model(**toys.collate(toys.sentences(rows, labels=labels))).loss.backward()
        return torch.cat([each.grad.flatten() for each in model.parameters() if each.grad is not None])

    def body(rank):
        worst = {}
        for head, (_, labels) in HEADS.items():
            for kind in by_length.BLIND_TO_PADDING[head]:
                model = tiny(head, kind)
                worst[head, kind] = (
                    (gradients(model, labels, True) - gradients(model, labels, False)).abs().max().item()
                )
        return worst

    assert {name: error for name, error in ranks.agreed(body, 1).items() if not error < 1e-5} == {}


def test_a_hook_on_an_embedding_gets_dense_gradients(ranks):
    def body(rank):
        table, seen = torch.nn.Embedding(4, 2), []
        table.weight.register_hook(lambda gradient: seen.append(gradient.is_sparse))
        for _ in range(2):
            with Patcher() as patcher:
                by_length.add_only_used_rows(table, patcher)
                table(torch.tensor([1])).sum().backward()
        return seen

    assert ranks.agreed(body, 1) == [False, False]


def test_a_replaced_forward_counts_as_the_users_code(ranks):
    def body(rank):
        model = tiny("ForSequenceClassification", "bert")
        trainer = toys.trainer(model)
        before = models.training_runs_user_code(trainer)
        model.bert.pooler.forward = lambda states: states.mean(1)
        return before, models.training_runs_user_code(trainer)

    assert ranks.agreed(body, 1) == (False, True)


def test_a_batch_that_is_not_plainly_padded_on_the_right_is_left_alone(ranks):
    def body(rank):
        by_length._PASS_COST["cpu"] = 1
        trainer = toys.trainer(toys.language_model())
        meter, plain = by_length.BatchMeter(trainer, True), toys.collate(toys.sentences(9, labels="tokens"))
        cases = [
            plain,
            {name: each.flip(1) for name, each in plain.items()},
            plain | {"position_ids": plain["input_ids"]},
            plain | {"labels": plain["input_ids"]},
        ]
        return [len(by_length.cut(trainer, meter.measure(data, 9), meter)) > 1 for data in cases]

    assert ranks.agreed(body, 1) == [True, False, False, False]


def test_pieces_are_cut_only_where_it_pays():
    assert by_length.sizes_of_pieces([5, 5, 6, 30, 32], cost=10) == [3, 2]
    assert by_length.sizes_of_pieces([5, 5, 6, 30, 32], cost=4096) == [5]
