"""What a model implies about its tokens, read through PEFT's and torch's wrappers."""

from typing import Any, Literal

import torch
from peft import PeftModel
from torch import nn
from transformers import PreTrainedModel
from transformers.loss.loss_utils import LOSS_MAPPING
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from .. import unsloth, user_code

# Heads that transformers lists as causal, but whose labels are not the inputs, to be shifted by the loss.
_OTHER_OBJECTIVES = frozenset({"xlnet", "xlm", "cpmant", "prophetnet"})
Target = Literal["next token", "sequence", "masked token", "class", "class of each token"]
_HEADS: dict[str, Target] = {
    "ForMaskedLM": "masked token",
    "ForSequenceClassification": "class",
    "ForImageClassification": "class",
    "ForAudioClassification": "class",
    "ForTokenClassification": "class of each token",
}
_MODALITIES = ("vision", "visual", "image", "img", "audio", "speech", "video", "codebook")
_PROMPT_NETWORKS = ("mlp_head", "lstm_head", "transform")  # the parts of a prompt encoder besides its table
_SHARDING_MARKS = ("ds_id", "device_mesh", "_fsdp_flattened")  # attributes of a weight under ZeRO-3, FSDP2 and FSDP


def without_wrappers(model: Any) -> Any:
    """`model` without `torch.compile` and data-parallel wrappers. Its adapters stay."""
    while True:
        if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
            model = model.module
        elif inner := {"_orig_mod", "_fsdp_wrapped_module"} & getattr(model, "_modules", {}).keys():
            model = model._modules[inner.pop()]
        else:
            return model


def base_model(model: Any) -> Any:
    """`model` without its wrappers and its `PeftModel`. The adapters within its layers stay."""
    model = without_wrappers(model)
    return model.get_base_model() if isinstance(model, PeftModel) else model


def is_causal(model: Any) -> bool:
    """Whether `model` predicts each token from those before it."""
    base = base_model(model)
    config = getattr(base, "config", None)
    if config is None or getattr(config, "is_encoder_decoder", True) or config.model_type in _OTHER_OBJECTIVES:
        return False
    if hasattr(config, "decoder_layers"):  # the decoder half of a seq2seq model, whose loss does not shift
        return False
    names = {cls.__name__ for cls in type(base).__mro__}
    listed = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
    return any(name.endswith("ForCausalLM") for name in names) or not names.isdisjoint(listed)


def is_decoder(model: Any) -> bool:
    """Whether `model` writes a text on from its start, with or without images. Its loss need not shift the labels."""
    base = base_model(model)
    if is_causal(base):
        return True
    return isinstance(base, PreTrainedModel) and base.can_generate() and not base.config.is_encoder_decoder


def is_seq2seq(model: Any) -> bool:
    """Whether `model` has an encoder, and a decoder that writes tokens."""
    config = getattr(base_model(model), "config", None)
    return bool(getattr(config, "is_encoder_decoder", False)) and output_layer(model) is not None


def target(model: Any) -> Target | None:
    """What the labels of one of transformers' heads are."""
    if is_causal(model):
        return "next token"
    if is_seq2seq(model):
        return "sequence"
    names = [cls.__name__ for cls in type(base_model(model)).__mro__ if cls.__module__.startswith("transformers.")]
    for ending, kind in _HEADS.items():
        if any(name.endswith(ending) for name in names):
            return kind
    return None


def label_count(model: Any) -> int | None:
    """How many classes a classifier chooses one of. A script that replaces the head may update either number."""
    base = base_model(model)
    count = max(getattr(base, "num_labels", 0), base.config.num_labels)
    if count > 1 and base.config.problem_type in (None, "single_label_classification"):
        return int(count)
    return None


def has_upstream_forward(model: Any) -> bool:
    """Whether the batch reaches transformers' own forward pass, or the stand-in of Liger or Unsloth, as it is."""
    base = base_model(model)
    forward = getattr(type(base), "forward", None)
    module = str(getattr(forward, "__module__", ""))
    known = module.startswith(("transformers.", "liger_kernel.")) or unsloth.owns(module)
    return known and not is_intercepted(model, base)


def is_intercepted(model: Any, module: nn.Module | None) -> bool:
    """Whether a user's code stands on the way to `module`. It may give ids and labels any meaning."""
    paths = (name.split(".") for name, candidate in model.named_modules() if candidate is module and name)
    path: list[str] = next(paths, [])
    on_the_way = [model.get_submodule(".".join(path[:depth])) for depth in range(len(path) + 1)]
    return user_code.intercepts_passes(on_the_way) or any(user_code.is_users(type(part).forward) for part in on_the_way)


def has_own_loss(model: Any) -> bool:
    """Whether a user has replaced the model's `loss_function`. Reading that property may print a warning."""
    base = base_model(model)
    named = [getattr(value, "fget", value) for value in user_code.definitions(base, "loss_function")]
    registered = LOSS_MAPPING.get(getattr(base, "loss_type", None) or "ForCausalLM")
    return hasattr(base, "_loss_function") or any(map(user_code.is_users, (registered, *named)))


def prompt_encoder_weights(model: Any) -> list[str]:
    """The trained weights of a PEFT prompt encoder that is more than a table."""
    encoders = getattr(without_wrappers(model), "prompt_encoder", None)
    if not isinstance(encoders, nn.ModuleDict):
        return []
    trained = [name for name, weight in encoders.named_parameters() if weight.requires_grad]
    return [name for name in trained if name.split(".")[1] in _PROMPT_NETWORKS]


def is_text_only(model: Any) -> bool:
    """Whether the configuration shows a transformers model that takes nothing but text."""
    config = getattr(base_model(model), "config", None)
    if config is None or not hasattr(config, "get_text_config"):
        return False
    settings = [name for name, value in vars(config).items() if value is not None]
    has_parts = any(getattr(config, name, None) is not None for name in config.sub_configs if name != "attn_config")
    if has_parts and config.get_text_config() is not config and not config.is_encoder_decoder:
        return False
    return not any(word in _MODALITIES for name in settings for word in name.split("_"))


def embedding(model: Any) -> nn.Module | None:
    """The module that looks up token ids."""
    return _layer(model, "get_input_embeddings")


def token_tables(model: Any) -> set[nn.Module]:
    """The modules that look up the ids at whose positions the logits stand. A seq2seq decoder may have its own."""
    tables = {embedding(model)}
    if is_seq2seq(model):
        decoder = _layer(model, "get_decoder")
        tables |= {embedding(decoder), getattr(decoder, "embed_tokens", None)}
    return {table for table in tables if isinstance(table, nn.Module)}


def output_layer(model: Any) -> nn.Module | None:
    """The module that scores the next token."""
    return _layer(model, "get_output_embeddings")


def _layer(model: Any, getter: str) -> nn.Module | None:
    try:
        found = getattr(base_model(model), getter)()
    except (AttributeError, NotImplementedError):
        return None
    return found if isinstance(found, nn.Module) else None


def vocabulary(model: Any) -> int | None:
    """How many token ids the model can look up, if a plain table does it. ZeRO-3 leaves the weight itself empty."""
    table = _plain_layer(embedding(model), nn.Embedding)
    if table is None or is_intercepted(model, table):
        return None
    return max(int(table.num_embeddings), len(table.weight))


def classes(model: Any) -> int | None:
    """How many tokens a language model's head can predict."""
    head = _plain_layer(output_layer(model), nn.Linear)
    if head is None or is_intercepted(model, head):
        return None
    return max(int(head.out_features), len(head.weight))


def _plain_layer(module: Any, kind: type[nn.Module]) -> Any:
    """The layer of this `kind` that `module` is, or that PEFT wrapped in it."""
    if module is None:
        return None
    if type(module).__module__.startswith("peft."):
        module = next((inner for inner in module.modules() if isinstance(inner, kind)), None)
    is_known = type(module).__module__.startswith(("torch.", "transformers.", "bitsandbytes."))
    if not isinstance(module, kind) or not is_known or any(isinstance(child, kind) for child in module.children()):
        return None
    return module


def attention(model: Any) -> str:
    """The name of the attention implementation."""
    return str(getattr(base_model(model).config, "_attn_implementation", None) or "eager")


def has_own_attention(model: Any) -> bool:
    """Whether the model uses an attention function that the script has registered."""
    is_pretrained = isinstance(base_model(model), PreTrainedModel)
    return is_pretrained and user_code.is_users(ALL_ATTENTION_FUNCTIONS.get(attention(model)))


def why_not_runnable(model: Any, device: torch.device) -> str | None:
    """Why one rank cannot run a forward pass of `model` by itself."""
    parameters = list(model.parameters())
    if unsloth.runs_forward(model):
        return "Unsloth compiles its kernels for the first pass that they meet, which must be one of training"
    if any(weight.is_meta or nn.parameter.is_lazy(weight) for weight in parameters):
        return "the model's weights are not loaded yet"
    if any(hasattr(weight, mark) for weight in parameters for mark in _SHARDING_MARKS):
        return "the model's weights are partitioned over the ranks"
    if not any(weight.device.type == device.type for weight in parameters):
        return f"the model is not on the {device.type} device yet"
    return None
