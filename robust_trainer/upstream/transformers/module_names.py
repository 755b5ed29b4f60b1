"""The names that architectures give their modules, by which a name for another model is told from a misspelt one.

They are a public fact, since they are the keys of published checkpoints. A name that is missing here draws a warning in
place of a note, and only where it nearly matches a module of the model that is trained.
"""

from peft.utils import constants

_ATTENTION = """
    attention attn self_attn self_attention SelfAttention cross_attn crossattention encoder_attn q_attn c_attn
    q_proj k_proj v_proj o_proj out_proj qkv_proj kv_proj qkv query_key_value query key value query_proj key_proj
    value_proj pos_proj q_a_proj q_b_proj kv_a_proj_with_mqa kv_b_proj q_gate_proj q_lin k_lin v_lin out_lin
"""
_FEED_FORWARD = """
    mlp feed_forward gate gate_proj up_proj down_proj gate_up_proj experts shared_expert shared_experts router
    fc fc1 fc2 fc_in fc_out c_fc c_proj w1 w2 w3 wi wi_0 wi_1 wo Wi Wo linear linear1 linear2 linear_1 linear_2
    dense dense1 dense2 dense_0 dense_1 dense_h_to_4h dense_4h_to_h intermediate intermediate_dense output output_dense
    proj projection in_proj output_proj x_proj dt_proj b_proj g_proj
"""
_NORMS = """
    norm norm1 norm2 norm3 norm_1 norm_2 norm_f ln_1 ln_2 ln_f input_norm q_norm k_norm v_norm o_norm qk_norm
    LayerNorm layernorm layer_norm layer_norm1 layer_norm2 layer_norm3 final_layernorm final_layer_norm
    input_layernorm pre_layernorm post_layernorm post_attention_layernorm pre_feedforward_layernorm
    post_feedforward_layernorm layernorm_before layernorm_after self_attn_layer_norm encoder_attn_layer_norm
    output_layer_norm q_layernorm k_layernorm q_a_layernorm kv_a_layernorm
"""
_EMBEDDINGS_AND_HEADS = """
    embedding embeddings embed_tokens embed_positions embed_in embed_out tok_embeddings token_embedding word_embeddings
    position_embedding position_embeddings token_type_embeddings rel_embeddings shared wte wpe
    head lm_head lm_heads proj_out cls predictions classifier pre_classifier score qa_outputs pooler
"""
_CONTAINERS = "model transformer encoder decoder language_model text_model vision_model layer layers block blocks"
_COMMON = frozenset(f"{_ATTENTION} {_FEED_FORWARD} {_NORMS} {_EMBEDDINGS_AND_HEADS} {_CONTAINERS}".split())


def is_in_use(name: str) -> bool:
    """Whether several architectures have a module of this name, or PEFT adapts one by default."""
    tables = [table for key, table in vars(constants).items() if key.endswith("_TARGET_MODULES_MAPPING")]
    return name in _COMMON or any(name in targets for table in tables for targets in table.values())
