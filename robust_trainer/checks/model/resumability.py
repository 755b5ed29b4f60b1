"""Says at the start what would make a later resume impossible."""

from collections.abc import Iterator

from ...incidents import NAMED, Incident, defaults, finding
from ...upstream.transformers import language_model, saving
from ..base import Check, Run


class Resumability(Check):
    name = "The search for weights that checkpoints cannot restore"
    codes = defaults("resume_incomplete")

    def before_training(self, run: Run) -> Iterator[Incident]:
        if run.args.save_strategy == "no" or run.resumed or saving.has_own_reader(run.trainer):
            return
        if names := language_model.prompt_encoder_weights(run.model):
            message = (
                "PEFT saves a prompt encoder's output, not the encoder. This run's checkpoints serve for inference, "
                "but neither a resume nor load_best_model_at_end can restore what it has learned.\nLoad a checkpoint "
                "with PeftModel.from_pretrained, or use prompt tuning, or prefix tuning without a projection."
            )
            yield finding("resume_incomplete", message, checkpoint=None, tensors=names[:NAMED])
