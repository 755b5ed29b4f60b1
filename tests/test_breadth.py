"""A healthy run of any kind of model and trainer is stock's, bit for bit, and the guard says nothing."""

import functools
import json
import random
from pathlib import Path

import huggingface_hub
import pytest
import torch
import transformers
import trl
from datasets import Dataset

import kit
import robust_trainer

TIMINGS = ("runtime", "per_second", "step_time")
ENCODER = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
# Four steps of two micro-batches cross the end of an epoch, and twice pass an evaluation and a checkpoint.
SCHEDULE = {
    "gradient_accumulation_steps": 2,
    "eval_strategy": "steps",
    "eval_steps": 2,
    "save_strategy": "steps",
    "save_steps": 2,
}
ROWS = 32  # 8 of them are held out


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


def arguments(config=transformers.TrainingArguments, **overrides):
    basic = kit.arguments("Trainer").to_dict()
    shared = ["output_dir", "use_cpu", "bf16", "max_steps", "per_device_train_batch_size", "learning_rate"]
    shared += ["logging_steps", "disable_tqdm", "dataloader_pin_memory"]
    return config(**{name: basic[name] for name in shared} | {"report_to": "none"} | SCHEDULE | overrides)


def splits(data):
    return {"train_dataset": data.select(range(8, len(data))), "eval_dataset": data.select(range(8))}


def token_rows(seed=0):
    return kit.tokenizer()(kit.sentences(ROWS, seed))["input_ids"]


def bert(model_class):
    return model_class(transformers.BertConfig(vocab_size=64, pad_token_id=kit.PAD, **ENCODER))


def with_its_loss_divided(build):
    """These models take `num_items_in_batch` and ignore it, so that newer releases add up the micro-batches' means."""

    @functools.wraps(build)
    def mended(guard):
        trainer = build(guard)
        trainer.loss_is_scaled_for_ga = False
        return trainer

    return mended


@with_its_loss_divided
def bert_classification(guard):
    rows = token_rows()
    return guard(transformers.Trainer)(
        bert(transformers.BertForSequenceClassification),
        arguments(load_best_model_at_end=True),
        processing_class=kit.tokenizer(),
        compute_metrics=lambda result: {"accuracy": (result.predictions.argmax(-1) == result.label_ids).mean()},
        **splits(Dataset.from_dict({"input_ids": rows, "label": [row[0] % 2 for row in rows]})),
    )


@with_its_loss_divided
def masked_lm(guard):
    """Its collator draws from the global generator, so a check that collates a batch must put that back."""
    tokenizer = kit.tokenizer()
    tokenizer.mask_token = "<unk>"
    return guard(transformers.Trainer)(
        bert(transformers.BertForMaskedLM),
        arguments(),
        data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.4),
        processing_class=tokenizer,
        **splits(Dataset.from_dict({"input_ids": token_rows()})),
    )


@with_its_loss_divided
def t5(guard):
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2}
    tokens = {"vocab_size": 64, "pad_token_id": kit.PAD, "eos_token_id": kit.EOS, "decoder_start_token_id": kit.PAD}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, **tokens))
    return guard(transformers.Seq2SeqTrainer)(
        model,
        arguments(transformers.Seq2SeqTrainingArguments, predict_with_generate=True, generation_max_length=14),
        data_collator=transformers.DataCollatorForSeq2Seq(kit.tokenizer(), model),
        processing_class=kit.tokenizer(),
        compute_metrics=lambda result: {"generated": int(result.predictions.sum())},
        **splits(Dataset.from_dict({"input_ids": token_rows(), "labels": [[*r, kit.EOS] for r in token_rows(1)]})),
    )


@with_its_loss_divided
def vision(guard):
    """A ResNet: any extra forward pass would move its BatchNorm statistics, and any extra read its augmentation."""

    def augment(batch):
        flip = random.random() < 0.5
        images = torch.tensor(batch["image"]) + 0.1 * torch.randn(3, 16, 16)
        return {"pixel_values": images.flip(-1) if flip else images, "labels": batch["label"]}

    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic")
    data = Dataset.from_dict({"image": torch.rand(ROWS, 3, 16, 16).tolist(), "label": [0, 1] * (ROWS // 2)})
    return guard(transformers.Trainer)(
        transformers.ResNetForImageClassification(config),
        arguments(remove_unused_columns=False),
        **splits(data.with_transform(augment)),
    )


class Regressor(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.2), torch.nn.Linear(8, 1))

    def forward(self, features, labels):
        prediction = self.layers(features).squeeze(-1)
        return torch.nn.functional.mse_loss(prediction, labels), prediction


def plain_module(guard):
    rows = [{"features": features, "labels": features.sum().item()} for features in torch.randn(ROWS, 4)]
    return guard(transformers.Trainer)(Regressor(), arguments(), train_dataset=rows[8:], eval_dataset=rows[:8])


def preferences():
    columns = enumerate(["prompt", "chosen", "rejected"])
    return Dataset.from_dict({name: [f" {text}" for text in kit.sentences(ROWS, seed)] for seed, name in columns})


def preference_trainer(guard, name, data):
    return guard(getattr(trl, f"{name}Trainer"))(
        kit.causal_lm(),
        ref_model=kit.causal_lm(),
        args=arguments(getattr(trl, f"{name}Config"), max_length=64, remove_unused_columns=False),
        processing_class=kit.tokenizer(),
        **splits(data),
    )


def dpo(guard):
    return preference_trainer(guard, "DPO", preferences())


def kto(guard):
    data = preferences().rename_column("chosen", "completion").remove_columns("rejected")
    return preference_trainer(guard, "KTO", data.add_column("label", [True, False] * (ROWS // 2)))


def reward(guard):
    model = transformers.AutoModelForSequenceClassification.from_config(kit.causal_lm(num_labels=1).config)
    return guard(trl.RewardTrainer)(
        model, arguments(trl.RewardConfig), processing_class=kit.tokenizer(), **splits(preferences())
    )


def causal_lm_trainer(guard, kind, **overrides):
    return guard(kit.trainer_class(kind, stock=True))(
        kit.causal_lm(attention_dropout=0.1),
        kit.arguments(kind, **SCHEDULE | overrides),
        processing_class=kit.tokenizer(),
        **splits(kit.dataset(kind, ROWS)),
    )


def activation_checkpointing(guard):
    return causal_lm_trainer(guard, "SFTTrainer", **kit.checkpointing(True))


def compiled(guard):
    torch.compiler.reset()
    return causal_lm_trainer(guard, "Trainer", torch_compile=True, torch_compile_backend="aot_eager")


def sentence_transformer(guard):
    import sentence_transformers as st
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    bert(transformers.BertModel).save_pretrained("encoder")
    kit.tokenizer().save_pretrained("encoder")
    model = st.SentenceTransformer("encoder", device="cpu", local_files_only=True)
    return guard(st.SentenceTransformerTrainer)(
        model,
        arguments(st.SentenceTransformerTrainingArguments),
        loss=MultipleNegativesRankingLoss(model),
        **splits(Dataset.from_dict({"anchor": kit.sentences(ROWS), "positive": kit.sentences(ROWS, 1)})),
    )


def as_stock(cls):
    return cls


def as_guarded(cls):
    """What a user would write: our class of the same name, or the mixin for a trainer of another library."""
    if cls.__module__.startswith(("transformers.", "trl.")):
        return getattr(robust_trainer, cls.__name__)

    class Mine(robust_trainer.GuardMixin, cls):
        pass

    return Mine


def train(build, guard, monkeypatch):
    """Trains in a folder of its own, and gives the trainer and all that must not depend on the guard."""
    folder = Path(guard.__name__)
    folder.mkdir()
    with monkeypatch.context() as patch:
        patch.chdir(folder)
        transformers.set_seed(0)
        trainer = build(guard)
        start = kit.weights(trainer)
        trainer.train()
    assert not kit.same(start, kit.weights(trainer))
    return trainer, {
        "weights": kit.weights(trainer),
        "optimizer": trainer.optimizer.state_dict()["state"],
        "generators": [torch.get_rng_state(), random.getstate()],
    }


def logs(trainer, like):
    """The logged values under the keys that `like` logged, as text so that a NaN equals itself."""
    pairs = zip(trainer.state.log_history, like.state.log_history, strict=True)
    return json.dumps([{key: ours[key] for key in theirs if not key.endswith(TIMINGS)} for ours, theirs in pairs])


def assert_same_and_quiet(build, monkeypatch, capfd, caplog):
    stock, expected = train(build, as_stock, monkeypatch)
    guarded, found = train(build, as_guarded, monkeypatch)

    assert [name for name in expected if not kit.same(expected[name], found[name])] == []
    assert logs(guarded, like=stock) == logs(stock, like=stock)

    training_logs = [log for log in guarded.state.log_history if "loss" in log]
    assert [(log["frac_non_finite_loss"], log["frac_non_finite_grad"]) for log in training_logs] == [(0, 0)] * 4
    assert [log["eval_frac_non_finite_loss"] for log in guarded.state.log_history if "eval_loss" in log] == [0, 0]
    assert [str(incident) for incident in guarded.incidents if incident.severity != "info"] == []
    assert "robust_trainer [" not in "".join([*capfd.readouterr(), caplog.text])


@pytest.mark.parametrize(
    "build",
    [
        bert_classification,
        masked_lm,
        t5,
        vision,
        plain_module,
        dpo,
        kto,
        reward,
        activation_checkpointing,
        sentence_transformer,
    ],
)
def test_a_healthy_run_is_stocks_and_quiet(build, monkeypatch, capfd, caplog):
    assert_same_and_quiet(build, monkeypatch, capfd, caplog)


def test_a_compiled_run_is_stocks_and_quiet_and_compiles_no_more_graphs(monkeypatch, capfd, caplog):
    graphs = torch._dynamo.utils.counters["stats"]
    before = []

    def build(guard):
        before.append(graphs["unique_graphs"])
        return compiled(guard)

    assert_same_and_quiet(build, monkeypatch, capfd, caplog)
    assert graphs["unique_graphs"] - before[1] == before[1] - before[0] > 0
