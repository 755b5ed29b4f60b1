"""Lists every private name of upstream that the package uses, with the file that defines it and its releases.

`tests/upstream/test_contract.py` holds this list against the package's source and against the installed libraries, so
a release that drops a name fails that test. At run time, `contract.py` checks only those that the guard cannot run
without. The others belong to one engine or one check, or are read with a default.
"""

from dataclasses import dataclass

TORCH_EXTENSION = "torch/_C"  # compiled, so its names are looked for on live objects


@dataclass(frozen=True, kw_only=True)
class PrivateNames:
    """Names that one part of a library defines.

    Attributes:
        path: A source file, from the library's folder on. A library that is not installed is not checked.
        releases: A version specifier for the library's releases that have them; empty for all that are supported.
            Where the release that brought or dropped a name is not known, it covers the tested ones that have it.
    """

    path: str
    names: tuple[str, ...]
    releases: str = ""


def _in(path: str, names: str, releases: str = "") -> PrivateNames:
    return PrivateNames(path=path, names=tuple(names.split()), releases=releases)


PRIVATE_NAMES = (
    _in(
        "transformers/trainer.py",
        """
        _created_lr_scheduler _determine_best_metric _eval_dataloaders _evaluate
        _get_collator_with_removed_columns _get_dataloader _get_eval_sampler _get_output_dir _get_train_sampler
        _inner_training_loop _load_best_model _load_from_checkpoint _load_optimizer_and_scheduler _load_rng_state
        _load_scaler _maybe_log_save_evaluate _prepare_input _prepare_inputs _push_from_checkpoint
        _remove_unused_columns _save _save_checkpoint _save_optimizer_and_scheduler _set_signature_columns_if_needed
        _signature_columns _train_batch_size
        """,
    ),
    _in("transformers/trainer.py", "_wrap_model"),
    _in("transformers/trainer.py", "_align_special_tokens", "<5"),
    _in("transformers/trainer.py", "_rotate_checkpoints _sorted_checkpoints", "<5.2"),
    _in("transformers/trainer.py", "_clip_grad_norm _get_grad_norm", ">=5.3"),
    _in("transformers/trainer.py", "_loss_shifts_labels", ">=5.17"),
    _in("transformers/trainer_seq2seq.py", "_gen_kwargs"),
    _in("transformers/configuration_utils.py", "_attn_implementation _commit_hash"),
    _in(
        "transformers/modeling_utils.py",
        "_hf_peft_config_loaded _is_hf_initialized _keys_to_ignore_on_save _loss_function",
    ),
    _in("transformers/modeling_utils.py", "_checkpoint_conversion_mapping _fix_state_dict_key_on_load", "<5"),
    _in("transformers/core_model_loading.py", "_weight_conversions", ">=5"),
    _in("trl/trainer/sft_trainer.py", "_metrics _prepare_dataset _total_train_tokens"),
    _in(
        "trl/trainer/grpo_trainer.py",
        """
        _buffered_inputs _calculate_rewards _compute_loss _generate_and_score_completions
        _get_per_token_logps_and_entropies _last_loaded_step _step
        """,
    ),
    _in("trl/trainer/grpo_trainer.py", "_entropy_bonus_enabled _entropy_window_stats _last_world_entropy", ">=1.15"),
    _in("trl/trainer/dpo_trainer.py", "_stored_metrics", "==0.24.*"),
    _in("accelerate/accelerator.py", "_optimizers"),
    _in("accelerate/data_loader.py", "_stop_iteration"),
    _in("accelerate/optimizer.py", "_is_overflow"),
    _in("accelerate/utils/deepspeed.py", "__has_overflow__"),
    _in("datasets/arrow_dataset.py", "_fingerprint _indices"),
    _in("deepspeed/runtime/engine.py", "_take_model_step"),
    _in(
        "torch/nn/modules/module.py",
        """
        _backward_hooks _backward_pre_hooks _buffers _compiled_call_impl _forward_hooks _forward_pre_hooks
        _global_forward_hooks _global_forward_pre_hooks
        _load_from_state_dict _load_state_dict_post_hooks _load_state_dict_pre_hooks _modules
        _non_persistent_buffers_set _parameters _save_to_state_dict _state_dict_hooks _state_dict_pre_hooks
        """,
    ),
    _in("torch/nn/modules/batchnorm.py", "_BatchNorm"),
    _in("torch/nn/parallel/distributed.py", "_ddp_params_and_buffers_to_ignore _run_ddp_forward"),
    _in("torch/_tensor.py", "_post_accumulate_grad_hooks"),
    _in("torch/_C/__init__.pyi", "_version"),
    _in("torch/_C/_VariableFunctions.pyi", "_foreach_copy_ _foreach_norm"),
    _in("torch/_dynamo/eval_frame.py", "_orig_mod"),
    _in("torch/amp/grad_scaler.py", "_per_optimizer_states"),
    _in("torch/distributed/algorithms/_checkpoint/checkpoint_wrapper.py", "_checkpoint_wrapped_module"),
    _in("torch/distributed/distributed_c10d.py", "_get_default_store"),
    _in("torch/distributed/fsdp/_common_utils.py", "_fsdp_flattened _fsdp_wrapped_module"),
    _in("torch/distributed/fsdp/fully_sharded_data_parallel.py", "_flat_param"),
    _in("torch/distributed/nn/jit/instantiator.py", "_remote_module_"),
    _in(TORCH_EXTENSION, "_get_sequence_number_for_group"),
)
