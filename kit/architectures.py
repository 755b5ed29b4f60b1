"""Every architecture that transformers lists for a task, shrunk to a toy with no dropout, and rows to train it on."""

import copy
import re

import torch
import transformers
from datasets import Dataset
from transformers.models.auto import modeling_auto

from robust_trainer.upstream.versions import TRANSFORMERS_5

from . import BOS, EOS, PAD

TASKS = {
    "causal": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "masked": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "seq2seq": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "classification": modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
}
VOCABULARY, MASK, LENGTH, PADDING = 128, 63, 12, 4
PICTURE = 32
MOST_WEIGHTS = 20_000_000

# The value for each setting whose whole name matches. The first match counts.
SIZES = {
    r".*(dropout|pdrop|layerdrop|jitter|drop_path).*": 0.0,
    r".*vocab_size(_per_layer_input)?|n_words": VOCABULARY,
    r"hidden_size|d_model|n_embd|dim|emb_dim|d_embed|embed_dim|word_embed_proj_dim|(in|out)put_embedding_size": 32,
    r"embedding_(size|dim)|(true|pooler|attention|cross_attention)_hidden_size|intra_bottleneck_size|lru_width": 32,
    r".*(intermediate_size|ffn_dim|ffn_hidden_size|intermediate_dim).*|d_ff|n_inner|d_inner|dff|dim_ff|hidden_dim": 64,
    r"feed_forward_size|mlp_dim|(expert_)?ffn_hidden_size|output_channels": 64,
    r"(num_)?(en|de)coder_attention_heads|num_(attention_|key_value_|kv_)?heads|n_heads?|attention_heads": 2,
    r".*(global|swa)_(key_value|attention)_heads|swa_num_.*heads|linear_num_.*_heads|mamba_(n|num)_heads": 2,
    r"(global_|swa_|attention_|v_|linear_key_|linear_value_)?head_dim|d_kv|d_head|dim_head|kv_channels": 16,
    r"qk_head_dim|attention_head_size|(q|kv|o)_lora_rank|hidden_size_per_layer_input": 16,
    r"qk_(rope|nope)_head_dim|rotary_dim|mamba_d_state|(ssm_)?state_size|(mamba_)?chunk_size": 8,
    r"mamba_(d_head|head_dim)": 32,
    r"mamba_d_ssm": 64,
    r"num_(local_)?experts|n_routed_experts|moe_num_experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_(k|topk)|top_k_experts": 2,
    r"n_groups?|topk_group|num_expert_group|mamba_n_groups|first_k_dense_replace": 1,
    r"hidden_size_global|audio_hidden_size|(ext_pw|depthwise_sep[ae]rable)_out_channel|nemo_conv_channels": 32,
    r"out_hidden_size|output_dim|downsample_hidden_size": 32,
    r"num_kv_shared_layers": 0,
}
NEEDED = {"num_key_value_heads", "head_dim", "num_experts_per_tok", "n_routed_experts"}  # even if they default to None
LAYERS = r"num_(hidden_|encoder_|decoder_)?layers|n_layers?|(en|de)coder_layers|depth"
TOKENS = {"pad_token_id": PAD, "bos_token_id": BOS, "eos_token_id": EOS, "decoder_start_token_id": BOS}
TOKENS |= {"pad_index": PAD, "bos_index": BOS, "eos_index": EOS, "sep_token_id": EOS}

# What the rules above cannot know of an architecture.
HYBRID = ["linear_attention", "full_attention"] if TRANSFORMERS_5 else ["mamba", "attention"]
ZAMBA = {"num_hidden_layers": 3, "attention_hidden_size": 64, "attention_head_dim": 32}
ZAMBA["layers_block_type"] = [HYBRID[0], "hybrid", "hybrid"]  # two, since they share their attention
SPECIAL = {
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"use_cache": False, "encoder_hash_byte_group_vocab": 64},
    "codegen": {"n_head": 4, "rotary_dim": 4},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}}
    },
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "dory": {"num_hidden_layers": 3, "n_input_layers": 1, "n_output_layers": 1, "layer_types": ["full_attention"] * 3},
    "dots1": {"n_shared_experts": 1},
    "dots3_note_text": {"layer_types": ["indexed_attention"] * 2},
    "esm": {"vocab_size": VOCABULARY, "pad_token_id": PAD, "mask_token_id": MASK},
    "funnel": {"block_sizes": [1, 1], "block_repeats": [1, 1]},
    "git_vision_model": {"image_size": PICTURE},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {"layer_types": HYBRID},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"index_num_heads": 1, "kv_source_layers": [0, 1], "mlp_only_layers": [0]},
    "layoutlmv3": {"visual_embed": False, "coordinate_size": 4, "shape_size": 8},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "lilt": {"hidden_size": 48},
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "mistral4": {"head_dim": 16},
    "nemotron_h": {"layers_block_type": [*HYBRID, "moe"]} if TRANSFORMERS_5 else {},
    "omniasr_audio": {"conv_dim": [8] * 7},
    "perceiver": {"d_latents": 32, "num_latents": 8, "num_self_attends_per_block": 1, "max_position_embeddings": 16},
    "phi4_multimodal_audio": {"num_blocks": 1},
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 16,
        "indexer_compress_ratio": 2,
    },
    "recurrent_gemma": {"num_hidden_layers": 3},
    "reformer": {"attn_layers": ["local"] * 2, "axial_pos_shape": [4, 4], "axial_pos_embds_dim": [16, 16]},
    "squeezebert": {"intermediate_size": 64},
    "vibevoice_acoustic_tokenizer_encoder": {"num_filters": 2, "downsampling_ratios": [2], "depths": [1, 1]},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128},
    "xmod": {"default_language": "en_XX"},
    "zamba": ZAMBA,
    "zamba2": ZAMBA | {"hybrid_layer_ids": [1, 2]},
    "zaya": {"num_experts_per_tok": 1},
}
SPECIAL_FOR_TASK = {("causal", "reformer"): {"is_decoder": True}}


def shrunk_settings(config):
    """The keywords that make a toy of this configuration, and of those within it."""
    settings = {}
    values = {name: value for name, value in vars(config).items() if not name.startswith("_")}
    depths = {value for name, value in values.items() if re.fullmatch(LAYERS, name) and isinstance(value, int)}
    for name, value in values.items():
        size = next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, name)), None)
        if isinstance(value, transformers.PretrainedConfig):
            settings[name] = {"model_type": value.model_type} | shrunk_settings(value)
        elif isinstance(value, list | tuple) and len(value) in depths and len(value) > 2:
            settings[name] = [value[0], next((kind for kind in value if kind != value[0]), value[0])]
        elif re.fullmatch(LAYERS, name) and isinstance(value, int):
            settings[name] = 2
        elif size == 0 and value == 0:
            continue  # a field may be typed as an int or as a float
        elif size is not None and (type(value) in (int, float) or (value is None and name in NEEDED)):
            settings[name] = size
        elif name.endswith(("_token_id", "_token_index")) and isinstance(value, int) and value >= VOCABULARY:
            settings[name] = VOCABULARY - 1
    if "qk_rope_head_dim" in settings and "head_dim" in settings:
        settings["head_dim"] = settings["qk_rope_head_dim"]
    if values.get("vocab_size") or values.get("tgt_vocab_size"):
        settings |= {name: token for name, token in TOKENS.items() if name in values or name == "pad_token_id"}
    if values.get("is_encoder_decoder") or getattr(config, "is_encoder_decoder", False):
        settings["decoder_start_token_id"] = BOS
    return settings | SPECIAL.get(config.model_type, {})


def configuration(task, model_type, cls, more):
    if model_type == "encoder-decoder":
        halves = [transformers.BertConfig(**shrunk_settings(transformers.BertConfig())) for _ in range(2)]
        return cls.from_encoder_decoder_configs(*halves, pad_token_id=PAD, decoder_start_token_id=BOS, **more)
    settings = shrunk_settings(cls()) | SPECIAL_FOR_TASK.get((task, model_type), {})
    return cls(**copy.deepcopy(settings) | more)


def toy(task, model_type, **more):
    """The architecture with random weights. It raises if these rules cannot shrink it."""
    name = TASKS[task][model_type]
    cls = getattr(transformers, name if isinstance(name, str) else name[0])
    config = configuration(task, model_type, cls.config_class, more)
    with torch.device("meta"):
        weights = sum(weight.numel() for weight in cls(copy.deepcopy(config)).parameters())
    if weights > MOST_WEIGHTS:
        raise ValueError(f"it still has {weights:,} weights")
    torch.manual_seed(0)
    return cls(config)


def rows(task, count):
    """Padded rows of noise. All have the same number of labels, so a mean of means is the mean."""
    generator = torch.Generator().manual_seed(0)

    def texts():
        words = torch.randint(4, MASK, (count, LENGTH - 1), generator=generator)
        return torch.cat([words, torch.full((count, 1), EOS), torch.full((count, PADDING), PAD)], 1)

    ids = texts()
    labels = ids.masked_fill(ids == PAD, -100)
    if task == "masked":
        is_hidden = (torch.arange(LENGTH + PADDING) % 3 == 1) & (ids != PAD)
        labels = ids.masked_fill(~is_hidden, -100)
        ids = ids.masked_fill(is_hidden, MASK)
    elif task == "seq2seq":
        labels = texts()[:, :LENGTH]
    elif task == "classification":
        labels = torch.arange(count) % 2
    return Dataset.from_dict({"input_ids": ids, "attention_mask": ids.ne(PAD).long(), "labels": labels})


def real_task(task, model):
    """The models of speech that are listed under seq2seq are decoders."""
    if task == "seq2seq" and not model.config.is_encoder_decoder:
        return "causal"
    return task


def rows_for(task, model, count):
    """`rows`, with what else this architecture cannot train without."""
    data = rows(task, count)
    if model.config.model_type == "fsmt":
        return data.map(lambda row: {"decoder_input_ids": [BOS, *row["labels"][:-1]]})
    if model.config.model_type == "git":
        pictures = torch.randn(count, 3, PICTURE, PICTURE, generator=torch.Generator().manual_seed(0))
        return data.add_column("pixel_values", pictures.tolist())
    return data
