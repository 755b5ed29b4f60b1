"""`run --check`. Real processes show how it stops a script; the report's variants are made in this one."""

from pathlib import Path

import pytest
import transformers
import trl
from datasets import Dataset

import kit
import robust_trainer
from robust_trainer.launch import check_only
from tests.launch.processes import RUN, call, torchrun, write


def assert_nothing_was_saved():
    assert [path.name for path in Path("out").rglob("*")] == []
    assert not Path("ran-exit-handler").exists()


def vet(trainer, capsys):
    capsys.readouterr()
    return check_only.vet(trainer), "".join(capsys.readouterr())


@pytest.mark.stackless
class TestProcess:
    def test_a_sound_job_passes_and_goes_no_further(self, job):
        result = call(*RUN, "--check", job, "nothing")
        assert result.returncode == 0, result.stderr
        data, batch, loss, findings, verdict = result.stdout.partition("\nData\n")[2].split("\n\n")
        assert loss.startswith("First loss\n") and "(ln 64)" in loss
        assert data.startswith("the training set: 16 rows, ")
        assert batch.count("w20 [[w21 w22 w23 </s>]]") == 2
        assert (findings, verdict) == ("Findings\nNone.", "Check passed.\n")
        assert_nothing_was_saved()

    @pytest.mark.distributed
    def test_what_one_rank_finds_is_printed_once_and_fails_the_job(self, job):
        result = call(*torchrun(), "--check", job, "bad weight")
        assert result.returncode == 1
        assert result.stdout.count("First batch") == result.stdout.count("[non_finite_weights]") == 1
        assert result.stdout.endswith("Check failed: non_finite_weights.\n")
        assert_nothing_was_saved()

    @pytest.mark.parametrize(
        "start",
        [
            "trainer.train = lambda: transformers.Trainer.train(trainer); trainer.train()",
            "transformers.Trainer.train(trainer)",
            "trainer.create_optimizer().step()",
        ],
    )
    def test_no_way_into_training_takes_a_step(self, start):
        source = f"""
            import transformers, kit
            trainer = kit.make(stock=True, save_strategy="steps", save_steps=1)
            {start}
            trainer.save_model()
        """
        result = call(*RUN, "--check", write("job.py", source))
        assert result.returncode == 0 and result.stdout.endswith("Check passed.\n"), result.stderr
        assert_nothing_was_saved()

    def test_a_fault_raised_before_train_is_a_finding(self):
        source = """
            from robust_trainer.incidents import fault, finding
            raise fault(finding("packing_corrupt", "packing lost 3 documents."))
        """
        result = call(*RUN, "--check", write("job.py", source))
        assert (result.returncode, result.stderr) == (1, "")
        assert result.stdout.endswith(
            "packing lost 3 documents.\n"
            "  More: robust-trainer explain packing_corrupt\n\n"
            "Check failed: packing_corrupt.\n"
        )

    @pytest.mark.parametrize("source", ["pass", "raise SystemExit(0)"])
    def test_a_script_that_never_trains_does_not_pass(self, source):
        result = call(*RUN, "--check", write("job.py", source))
        assert result.returncode == 1
        [line] = result.stderr.splitlines()
        assert "without calling train(), so nothing was checked" in line

    def test_a_script_that_fails_by_itself_keeps_its_exit_code(self):
        result = call(*RUN, "--check", write("job.py", "raise SystemExit(3)"))
        assert (result.returncode, result.stderr) == (3, "")


def test_a_warning_fails_the_check(capsys):
    code, text = vet(kit.make("SFTTrainer", max_length=4), capsys)
    assert code == 1
    assert "Data\nthe training set, before and after preparation: 32 -> 32 rows" in text
    assert "robust_trainer [data_truncated]" in text
    assert "Check failed: data_truncated" in text


def test_an_error_fails_the_check_and_the_batch_shows_why(capsys):
    data = kit.dataset("Trainer").map(lambda row: {"labels": [-100] * len(row["labels"])})
    code, text = vet(kit.make(data=data), capsys)
    assert code == 1
    assert "row 0 (0 of 9 tokens supervised)" in text
    assert "Check failed: no_supervised_tokens" in text


def test_too_few_rows_for_a_batch_fail_the_check(capsys):
    code, text = vet(kit.make(data=kit.dataset("Trainer", rows=3), dataloader_drop_last=True), capsys)
    assert code == 1
    assert "Check failed: no_training_steps" in text


def test_a_collator_that_crashes_fails_the_check(capsys):
    code, text = vet(kit.make(init={"data_collator": lambda rows: rows[0]["pixel_values"]}), capsys)
    assert code == 1
    assert "KeyError: 'pixel_values'" in text
    assert "Check failed: the dataloader raised" in text


@pytest.mark.parametrize("kind", kit.RL_KINDS)
def test_an_rl_batch_is_shown_as_its_prompts(kind, capsys):
    code, text = vet(kit.make(kind, data=Dataset.from_dict({"prompt": ["w5 \x1b[2J w6"] * 8})), capsys)
    assert code == 0
    assert text.count("prompt: w5 \\x1b[2J w6\n") == 1


@pytest.mark.parametrize(
    ("kind", "columns"),
    [
        ("DPO", {"chosen": [" w7"] * 4, "rejected": [" w8"] * 4}),
        ("KTO", {"completion": [" w7", " w8"] * 2, "label": [True, False] * 2}),
    ],
)
def test_a_preference_batch_has_its_completions_marked(kind, columns, capsys):
    data = Dataset.from_dict({"prompt": ["w5 w6"] * 4} | columns)
    args = getattr(trl, f"{kind}Config")("out", use_cpu=True, bf16=False, report_to="none")
    trainer = getattr(robust_trainer, f"{kind}Trainer")(
        kit.causal_lm(), kit.causal_lm(), args=args, train_dataset=data, processing_class=kit.tokenizer()
    )
    code, text = vet(trainer, capsys)
    assert code == 0
    assert "w5 w6 [[w7 </s>]]" in text
    assert "w5 w6 [[w8 </s>]]" in text


def test_a_batch_without_token_labels_is_not_taken_for_unsupervised(capsys):
    model = transformers.AutoModelForSequenceClassification.from_config(kit.causal_lm().config)
    data = Dataset.from_dict({"input_ids": [[5, 6, 7]] * 8, "label": [0, 1] * 4})
    code, text = vet(kit.make(model=model, data=data), capsys)
    assert code == 0
    assert "w5 w6 w7 -> [[0]]" in text and "w5 w6 w7 -> [[1]]" in text


def test_a_guard_that_is_off_does_not_pass(capsys):
    code, text = vet(kit.make(guard={"enabled": False}), capsys)
    assert code == 1
    assert "the guard is off, so nothing was checked" in text
