"""Each code has tests that apply its remedies, or a reason why no test can."""

import re
from pathlib import Path

import pytest

from robust_trainer.incidents import DEFAULT_SEVERITY

pytestmark = pytest.mark.stackless
TESTS = Path(__file__).parents[1]

# For each file, the tests that apply a remedy of a code and see the fault go.
APPLIED = {
    "remedies/test_worded_remedies.py": {
        "already_finished": ["test_a_run_that_had_finished"],
        "checkpoint_unusable": ["test_a_damaged_checkpoint"],
        "completions_truncated": ["test_completions_that_are_cut_off"],
        "disk_space_low": ["test_a_disk_that_is_too_small"],
        "diverged": ["test_a_rate_that_rises_too_high"],
        "eval_overlap": ["test_copies_on_both_sides_of_a_split"],
        "malformed_row": ["test_more_classes_than_the_head_has", "test_rows_without_a_class", "test_an_added_token"],
        "no_training_steps": ["test_a_dropped_batch", "test_too_few_prompts"],
        "non_finite_eval": ["test_an_evaluation_row_without_labels"],
        "non_finite_reward": ["test_an_infinite_reward"],
        "non_finite_weights": ["test_fp16_weights_under_adam", "test_weights_that_broke"],
        "out_of_memory": ["test_a_batch_that_does_not_fit"],
        "overfitting": ["test_overfitting"],
        "packing_corrupt": ["test_a_packer_that_loses_rows"],
        "packing_dropped_input": ["test_rows_that_are_packed_already", "test_labels_that_packing_drops"],
        "resume_incomplete": ["test_a_rate_that_a_resume_ignores", "test_a_stream_that_a_resume_loses_its_place_in"],
        "resume_mismatch": ["test_a_checkpoint_of_other_data"],
        "run_crashed": ["test_a_first_batch_that_does_not_fit"],
        "skip_limit": ["test_a_stretch_of_bad_steps"],
        "steps_missing": ["test_a_stream_that_runs_out"],
        "weights_unchanged": ["test_updates_that_are_rounded_away", "test_a_rate_of_zero"],
        "weights_without_gradient": ["test_adapters_behind_reentrant_checkpointing"],
    },
    "checkpoints/test_rescue.py": {
        "earlier_attempt": ["test_a_forgotten_resume_keeps_the_earlier_attempt_and_says_so"]
    },
    "checks/data/test_duplicates.py": {"duplicate_data": ["test_workers_that_each_read_the_whole_stream"]},
    "checks/data/test_remedies.py": {
        "data_truncated": ["test_the_advised_max_length", "test_the_advised_max_length_for_preferences"],
        "double_bos": ["test_a_second_start_token"],
        "eos_not_supervised": ["test_an_end_token_that_the_collator_would_mask", "test_a_template_that_ends_no_reply"],
        "no_supervised_tokens": ["test_the_advised_max_length"],
        "nothing_to_learn": ["test_pairs_that_differ_only_past_max_length"],
        "padding_supervised": ["test_padding_that_is_masked_by_position_keeps_the_end_token"],
        "stop_token_mismatch": ["test_the_advised_stop_token"],
        "template_mismatch": ["test_markers_that_are_added_as_advised"],
        "tool_calls_padded": ["test_nulls_in_tools_are_named_exactly_where_the_model_gets_them"],
    },
    "checks/data/test_isolation.py": {"packing_leak": ["test_each_remedy_ends_the_leak"]},
    "checks/data/test_seq2seq.py": {
        "generations_truncated": ["test_generations_that_are_cut_off_until_the_limit_is_raised"]
    },
    "checks/data/test_templates.py": {"template_drops_content": ["test_a_role_that_the_template_does_not_know"]},
    "checks/training/test_replies.py": {
        "replies_degenerate": [
            "test_empty_answers_that_silence_the_model_and_filtering_them",
            "test_an_adapter_that_cannot_teach_the_stop_token_and_training_the_head",
        ]
    },
    "checks/model/test_remedies.py": {
        "adapter_misconfigured": [
            "test_the_suggested_spelling_adapts_just_that_module",
            "test_untying_keeps_the_head_and_lets_the_adapter_be_merged",
        ],
        "nothing_trainable": [
            "test_an_adapter_that_is_loaded_as_trainable_goes_on_from_where_it_was",
            "test_an_optimizer_that_is_built_from_the_trainers_model",
        ],
        "weights_not_saved": ["test_modules_to_save_trains_the_same_weights_and_saves_them"],
    },
    "checks/model/test_adapters.py": {
        "tokens_untrainable": ["test_the_remedies_for_frozen_tokens_train_their_rows_and_no_other_layer"]
    },
    "checks/model/test_first_loss.py": {
        "answers_unrelated": ["test_columns_that_were_shuffled_apart"],
        "labels_mismatch": ["test_labels_that_are_not_the_inputs_and_labels_that_are"],
        "tokenizer_mismatch": [
            "test_another_models_tokenizer_is_named_in_the_place_of_untrainable_tokens_and_its_own_mends_it"
        ],
        "weights_not_loaded": ["test_weights_that_did_not_load_and_a_checkpoint_that_is_saved_again"],
    },
    "checks/model/test_padding.py": {
        "padding_changes_result": [
            "test_padding_that_changes_the_result_is_named_with_what_helps",
            "test_the_pad_token_that_the_message_names_works",
        ]
    },
    "checks/training/test_first_step.py": {
        "attention_leak": ["test_an_encoder_with_a_causal_head_sees_them_until_it_is_made_a_decoder"],
        "labels_shifted": ["test_a_decoder_whose_loss_does_not_shift_is_named_and_its_remedy_works"],
        "loss_mismatch": ["test_a_fused_head_that_leaves_out_a_part_of_the_model_and_its_remedy"],
    },
    "checks/training/test_learning.py": {"evaluation_empty": ["test_an_evaluation_that_measures_nothing"]},
    "checks/training/test_loss_scale.py": {"loss_misscaled": ["test_the_remedy_in_the_message_works"]},
    "checks/training/test_rl_start.py": {
        "completions_identical": ["test_check_names_greedy_sampling_and_the_remedy_gives_rewards_that_differ"],
        "reference_mismatch": ["test_the_base_without_the_trained_adapter_and_the_merge_that_mends_it"],
    },
    "checks/training/test_scores.py": {
        "forgetting": ["test_forgetting_and_the_lower_rate_that_spares_the_model"],
        "not_learning": [
            "test_a_classifier_is_judged_against_its_labels",
            "test_a_language_model_is_judged_against_its_start",
        ],
    },
    "checks/training/test_settings.py": {
        "setting_ineffective": [
            "test_the_remedy_gives_a_warm_up_that_reaches_the_rate",
            "test_the_remedy_gives_a_best_model_and_the_same_steps",
        ]
    },
    "monitor/test_summary.py": {"best_model_wrong": ["test_a_tie_that_ships_an_early_model"]},
    "mends/test_best_direction.py": {"best_model_wrong": ["test_without_the_mend_it_is_a_warning_whose_remedy_works"]},
    "monitor/test_signals.py": {"interrupted": ["test_ctrl_c_saves_the_step_and_raises"]},
    "preflight/test_gaming.py": {
        "reward_gameable": [
            "test_junk_that_earns_the_most_is_named_until_it_gets_the_lowest_reward",
            "test_a_penalty_that_swamps_the_reward_is_named_until_its_weight_is_lower",
            "test_a_lenient_matcher_is_named_until_it_reads_one_answer",
        ]
    },
    "preflight/test_round_trip.py": {"saved_model_differs": ["test_the_remedies_work"]},
    "requeue/test_automatic.py": {"resumed": ["test_it_can_be_turned_off"]},
    "step/test_nan_source.py": {"step_skipped": ["test_the_report_lists_the_rows_ready_to_paste"]},
}

NOTHING_TO_DO = "it is a note, and asks for no change"
OWN_CODE = "it says where to look in the user's own code or data, and names no change"
HARDWARE = "it sends the user to `doctor` and to another device"
NOT_APPLIED = {
    "check_skipped": NOTHING_TO_DO,
    "data_summary": NOTHING_TO_DO,
    "device_mismatch": HARDWARE,
    "no_reward_signal": OWN_CODE,
    "non_finite_loss": NOTHING_TO_DO,
    "policy_collapsed": "a lower rate, a higher beta and other weights are directions to try, with no certain result",
    "rehearsal": NOTHING_TO_DO,
    "rehearsal_failed": OWN_CODE,
    "replicas_diverged": OWN_CODE,
    "reward_function_dead": OWN_CODE,
    "rolled_back": "its remedy is that of the incident before it",
    "rollout_mismatch": "its setting acts only with vLLM, which needs a GPU",
    "scores": NOTHING_TO_DO,
    "spike": NOTHING_TO_DO,
    "stalled": "a test of a higher stall_seconds would be a race against the clock",
    "step_retried": HARDWARE,
}


def test_each_code_has_a_test_of_its_remedy_or_a_reason():
    applied = {code for codes in APPLIED.values() for code in codes}
    assert sorted(DEFAULT_SEVERITY.keys() ^ (applied | NOT_APPLIED.keys())) == []
    assert applied.isdisjoint(NOT_APPLIED)


@pytest.mark.parametrize("file", APPLIED)
def test_the_named_tests_exist(file):
    defined = re.findall(r"def (test_\w+)\(", (TESTS / file).read_text())
    assert [name for names in APPLIED[file].values() for name in names if name not in defined] == []
