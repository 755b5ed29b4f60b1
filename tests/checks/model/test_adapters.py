"""Adapters that are set up wrongly, weights that get no gradient, and tokens that cannot be learnt."""

import ast
import re

import peft
import pytest
import torch
import transformers
from datasets import Dataset

import kit
from kit.faults import lora, stream, trained

LONG = {"max_steps": 8}


def adapted(model=None, **more):
    return peft.get_peft_model(kit.causal_lm() if model is None else model, lora(**more))


def warnings(code, trainer):
    return [each for each in kit.incidents(trainer, code) if each.severity == "warning"]


def announced(code, **settings):
    return [each for each in kit.make(**settings).check() if each.code == code and each.severity == "warning"]


@pytest.mark.parametrize(
    ("setting", "wrong", "meant"),
    [
        ("target_modules", "gate_prj", ["gate_proj"]),
        ("target_modules", "K_proj", ["k_proj"]),
        ("target_modules", "k_projo_proj", ["k_proj", "o_proj"]),
        ("target_modules", "k_proj, o_proj", ["k_proj", "o_proj"]),
        ("target_modules", "self_atn.k_proj", ["self_attn.k_proj"]),
        ("modules_to_save", "embed_token", ["embed_tokens"]),
        ("modules_to_save", "lm_haed", ["lm_head"]),
    ],
)
def test_a_misspelt_name_gets_its_likely_spelling(setting, wrong, meant):
    model = adapted(**{setting: [wrong, *["q_proj"] * (setting == "target_modules")]})
    (incident,) = announced("adapter_misconfigured", model=model)
    assert incident.details == {"cause": setting, "target": wrong, "suggestions": meant}


@pytest.mark.parametrize(
    "more",
    [
        {"target_modules": ["q_proj", "query_key_value", "c_attn", "qkv_proj", "gate_up_proj", "out_proj", "c_proj"]},
        {"target_modules": "all-linear"},
        {"target_modules": r".*\.(q|v)_proj"},
        {"target_modules": ["layers.0.mlp.up_proj", "layers.7.mlp.up_proj"]},
        {"modules_to_save": ["classifier", "score", "lm_head"]},
    ],
)
def test_names_that_serve_other_models_are_quiet(more):
    assert announced("adapter_misconfigured", model=adapted(**more)) == []


@pytest.mark.parametrize("kind", kit.KINDS)
def test_a_model_that_is_wrapped_twice(kind):
    assert (
        announced("adapter_misconfigured", kind=kind, model=adapted(adapted()))[0].details["cause"] == "wrapped_twice"
    )
    assert announced("adapter_misconfigured", kind=kind, model=adapted()) == []


@pytest.mark.parametrize(
    ("tied", "more", "warns"),
    [
        (True, {"target_modules": ["q_proj", "lm_head"]}, True),
        (True, {"modules_to_save": ["embed_tokens"]}, True),
        (True, {"modules_to_save": ["embed_tokens", "lm_head"]}, False),
        (True, {"trainable_token_indices": [5]}, False),
        (False, {"target_modules": ["q_proj", "lm_head"]}, False),
    ],
)
def test_an_adapter_on_one_side_of_tied_embeddings(tied, more, warns):
    found = announced("adapter_misconfigured", model=adapted(kit.causal_lm(tie_word_embeddings=tied), **more))
    assert [each.details["cause"] for each in found] == ["tied_embeddings"] * warns


def cut_after(module):
    module.register_forward_hook(lambda _, __, out: out.detach())


@pytest.mark.parametrize("kind", kit.KINDS)
@pytest.mark.parametrize("wrap", [adapted, kit.causal_lm], ids=["lora", "full"])
def test_layers_behind_a_detach_are_named(kind, wrap):
    model = wrap()
    cut_after(next(each for name, each in model.named_modules() if name.endswith("layers.0")))
    (incident,) = warnings("weights_without_gradient", trained(kind, model=model, **LONG))
    assert "model.layers.0" in incident.details["modules"] and "layers.1" not in incident.message
    assert warnings("weights_without_gradient", trained(kind, model=wrap(), **LONG)) == []


def test_a_gradient_of_zero_is_none():
    model = kit.causal_lm()
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, out: out * 0)
    (incident,) = warnings("weights_without_gradient", trained(model=model, **LONG))
    assert "model.layers.0.mlp" in incident.details["modules"]


@pytest.mark.parametrize("recomputed", [False, True])
def test_a_prefix_that_checkpointing_drops(recomputed):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=64, **sizes))
    model = peft.get_peft_model(model, peft.PrefixTuningConfig(task_type="SEQ_CLS", num_virtual_tokens=2))
    before = model.prompt_encoder["default"].embedding.weight.detach().clone()
    data = Dataset.from_list([{"input_ids": [5, 6 + at % 2, 2], "labels": at % 2} for at in range(32)])
    found = warnings(
        "weights_without_gradient", trained(model=model, data=data, **kit.checkpointing(recomputed) | LONG)
    )
    assert torch.equal(before, model.prompt_encoder["default"].embedding.weight) == recomputed
    assert ["Switch checkpointing off" in each.message for each in found] == [True] * recomputed


def test_a_short_run_is_judged_at_its_end():
    cut_after((model := adapted()).base_model.model.model.layers[0])
    assert warnings("weights_without_gradient", trained(model=model, max_steps=4))[0].step == 4


def test_idle_experts_are_quiet():
    model = kit.causal_lm("mixtral", num_local_experts=64, num_experts_per_tok=2)
    data = Dataset.from_list([{"input_ids": [5, 6, 2], "labels": [5, 6, 2]}] * 32)
    assert warnings("weights_without_gradient", trained(model=model, data=data, **LONG)) == []


def test_the_row_of_a_rare_token_is_quiet():
    assert warnings("weights_without_gradient", trained(model=adapted(trainable_token_indices=[63]), **LONG)) == []


def test_a_tower_that_the_data_never_uses_is_only_noted():
    model = kit.causal_lm()
    model.model.tower = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
    (incident,) = kit.incidents(trained(model=model, **LONG), "weights_without_gradient")
    assert (incident.severity, incident.details["modules"]) == ("info", ["model.tower"])


def test_a_gate_that_starts_closed_is_quiet():
    model = kit.causal_lm()
    torch.nn.init.zeros_(model.model.layers[0].mlp.down_proj.weight)
    assert kit.incidents(trained(model=model, warmup_steps=2, **LONG), "weights_without_gradient") == []


def test_the_search_leaves_no_hook_behind():
    cut_after((model := kit.causal_lm()).model.layers[0])
    hooks = []
    model.register_forward_hook(lambda *_: hooks.append(sum(len(each._forward_pre_hooks) for each in model.modules())))
    trained(model=model, **LONG)
    assert any(hooks) and not any(hooks[-2:])


def with_new_tokens(wrap=adapted, used=True, form=lambda data: data, mean=True, **more):
    model, tokenizer = kit.causal_lm(), kit.tokenizer()
    tokenizer.add_tokens(["<yes>", "<no>"])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=mean)
    ids = [[*row[:-1], *[64 + at % 2] * used, kit.EOS] for at, row in enumerate(kit.dataset("Trainer")["input_ids"])]
    data = form(Dataset.from_dict({"input_ids": ids, "labels": ids}))
    return trained(model=wrap(model, **more), data=data, init={"processing_class": tokenizer})


@pytest.mark.parametrize("settings", [{}, {"mean": False}, {"form": stream}, {"modules_to_save": ["embed_tokens"]}])
def test_added_tokens_that_stay_frozen(settings):
    (incident,) = warnings("tokens_untrainable", with_new_tokens(**settings))
    assert sorted(incident.details["tokens"]) == [64, 65] and "lm_head" in incident.details["modules"]
    assert '"<yes>"' in incident.message and (incident.step == 0) == ("form" not in settings)


@pytest.mark.parametrize(
    "settings",
    [
        {"used": False},
        {"wrap": lambda model: model},
        {"modules_to_save": ["embed_tokens", "lm_head"]},
        {"trainable_token_indices": [64, 65]},
        {"target_modules": ["q_proj", "embed_tokens", "lm_head"]},
    ],
)
def test_added_tokens_that_are_trained_or_unused_are_quiet(settings):
    assert warnings("tokens_untrainable", with_new_tokens(**settings)) == []


def test_the_remedies_for_frozen_tokens_train_their_rows_and_no_other_layer():
    (incident,) = warnings("tokens_untrainable", before := with_new_tokens())
    layers = ast.literal_eval(re.search(r"modules_to_save=(\[.*?\])", incident.message)[1])
    after = with_new_tokens(modules_to_save=layers)
    assert kit.alarms(after) == [code for code in kit.alarms(before) if code != "tokens_untrainable"]
    added = trained_names(after) - trained_names(before)
    assert sorted(name.split(".")[-4] for name in added) == ["embed_tokens", "lm_head"]
    head = after.model.get_output_embeddings()
    assert (head.modules_to_save["default"].weight[64:] != head.original_module.weight[64:]).any(1).all()

    def frozen(model, but=()):
        for name, weight in model.named_parameters():
            weight.requires_grad = "layers" in name or name.split(".")[-2] in but
        return model

    (incident,) = warnings("tokens_untrainable", with_new_tokens(frozen))
    assert "Unfreeze those layers" in incident.message
    assert kit.incidents(with_new_tokens(frozen, but=incident.details["modules"]), "tokens_untrainable") == []


def trained_names(trainer):
    return {name for name, weight in trainer.model.named_parameters() if weight.requires_grad}


@pytest.mark.parametrize("row", ["trained", "zero", "a copy"])
def test_an_end_of_turn_token_that_pretraining_never_met(row):
    model = kit.causal_lm()
    for table in (model.model.embed_tokens.weight.data, model.lm_head.weight.data):
        table[kit.EOS] = {"trained": table[kit.EOS], "zero": 0, "a copy": table[kit.UNK] + 1e-5}[row]
    model.save_pretrained("base")
    found = announced("tokens_untrainable", model=adapted(transformers.AutoModelForCausalLM.from_pretrained("base")))
    assert [each.details["tokens"] for each in found] == [[kit.EOS]] * (row != "trained")
    sign = {"zero": "are nearly zero", "a copy": "hardly differ from other rows"}.get(row)
    assert all(sign in each.message for each in found)
