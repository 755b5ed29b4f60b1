"""Says at the start what would make a later resume impossible."""

from collections.abc import Iterator

from ...incidents import Incident, defaults
from ...messages.resume import encoder_will_not_be_saved
from ...upstream.transformers import language_model, saving
from ..base import Check, Run


class Resumability(Check):
    """Looks for a PEFT prompt encoder whose trained weights no checkpoint holds."""

    name = "The search for weights that checkpoints cannot restore"
    codes = defaults("resume_incomplete")

    def before_training(self, run: Run) -> Iterator[Incident]:
        if run.args.save_strategy == "no" or run.resumed or saving.has_own_reader(run.trainer):
            return
        if names := language_model.prompt_encoder_weights(run.model):
            yield run.finding_from(encoder_will_not_be_saved(names))
