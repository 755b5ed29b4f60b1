"""What tests and benchmarks share: tiny models, a tokenizer, data, and one way to make a stock or guarded trainer."""

import random

import torch
import transformers
import trl
from datasets import Dataset
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import robust_trainer

KINDS = ["Trainer", "SFTTrainer", "GRPOTrainer", "RLOOTrainer"]
RL_KINDS = KINDS[2:]
PAD, BOS, EOS, UNK = range(4)
WORDS = [f"w{i}" for i in range(4, 64)]  # the word "w17" is the token 17


def tokenizer():
    vocab = {token: i for i, token in enumerate(["<pad>", "<s>", "</s>", "<unk>", *WORDS])}
    core = Tokenizer(models.WordLevel(vocab, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    core.decoder = decoders.WordPiece()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        unk_token="<unk>",
        model_input_names=["input_ids", "attention_mask"],
    )


def causal_lm(family="llama", seed=0, **overrides):
    """A two-layer causal LM of a Llama-like `family`, the same for the same seed."""
    transformers.set_seed(seed)
    sizes = {
        "vocab_size": 64,
        "hidden_size": 16,
        "intermediate_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "max_position_embeddings": 256,
        "pad_token_id": PAD,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
    }
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **sizes | overrides))


def sentences(rows, seed=0, shortest=4, longest=12):
    """Random text without the last word, which tests keep for marking a row."""
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS[:-1], k=rng.randint(shortest, longest))) for _ in range(rows)]


def dataset(kind, rows=32, seed=0):
    if kind == "Trainer":
        ids = [[*row, EOS] for row in tokenizer()(sentences(rows, seed, 8, 8) or [""])["input_ids"][:rows]]
        return Dataset.from_dict({"input_ids": ids, "labels": ids})
    return Dataset.from_dict({"text" if kind == "SFTTrainer" else "prompt": sentences(rows, seed)})


def varied_reward(completions, **_):
    return [sum(map(ord, text)) % 7 / 7 for text in completions]


def arguments(kind, output_dir="out", **overrides):
    settings = {
        "output_dir": str(output_dir),
        "use_cpu": True,
        "bf16": False,
        "max_steps": 4,
        "per_device_train_batch_size": 4,
        "learning_rate": 1e-2,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
    }
    if not {"activation_checkpointing", "gradient_checkpointing"} & overrides.keys():
        settings |= checkpointing(False)
    if kind in RL_KINDS:
        settings |= {"num_generations": 2, "max_completion_length": 6, "beta": 0.0}
    config = transformers.TrainingArguments if kind == "Trainer" else getattr(trl, kind.replace("Trainer", "Config"))
    return config(**settings | overrides)


def checkpointing(on):
    is_renamed = "activation_checkpointing" in transformers.TrainingArguments.__dataclass_fields__
    return {"activation_checkpointing" if is_renamed else "gradient_checkpointing": on}


def trainer_class(kind, stock=False):
    return getattr((transformers if kind == "Trainer" else trl) if stock else robust_trainer, kind)


def make(kind="Trainer", *, stock=False, cls=None, model=None, data=None, init=None, guard=None, checks=(), **args):
    """A trainer of `kind`. `init` goes to its constructor, `guard` to `GuardConfig` and the rest to its arguments."""
    keywords = {
        "model": causal_lm() if model is None else model,
        "args": arguments(kind, **args),
        "train_dataset": dataset(kind) if data is None else data,
        "processing_class": tokenizer(),
    }
    if kind in RL_KINDS:
        keywords["reward_funcs"] = varied_reward
    if guard is not None:
        keywords["guard"] = robust_trainer.GuardConfig(**guard)
    trainer = (cls or trainer_class(kind, stock))(**keywords | (init or {}))
    for check in checks:
        trainer.add_check(check)
    return trainer


def weights(trainer):
    return {name: tensor.detach().clone() for name, tensor in trainer.model.state_dict().items()}


def same(left, right):
    """Whether two nests of tensors and plain values are equal bit for bit."""
    if isinstance(left, dict):
        return left.keys() == right.keys() and all(same(left[key], right[key]) for key in left)
    if isinstance(left, list | tuple):
        return len(left) == len(right) and all(map(same, left, right))
    return torch.equal(left, right) if isinstance(left, torch.Tensor) else left == right


def incidents(trainer, code):
    return [incident for incident in trainer.incidents if incident.code == code]


def alarms(trainer):
    """The codes of the warnings and errors, in order."""
    return [incident.code for incident in trainer.incidents if incident.severity != "info"]


def said(source):
    """A trainer's incidents, or those of a list, without the notes that a healthy run has too."""
    return [each for each in getattr(source, "incidents", source) if each.code not in ("data_summary", "scores")]
