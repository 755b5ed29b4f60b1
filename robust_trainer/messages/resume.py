"""The incidents that say how a resumed run differs from the one that was saved."""

from pathlib import Path

from ..incidents import NAMED, Incident, finding
from ..runtime.text import listed


def weights_did_not_arrive(checkpoint: Path, names: list[str]) -> Incident:
    """The model has no place for some of the saved weights."""
    remedy = "Build the model as the run that saved it did, or load it from that folder with from_pretrained"
    if "prompt_embeddings" in names:
        remedy = "PEFT saves a prompt encoder's output, not the encoder. Load it with PeftModel.from_pretrained"
    message = f"weights saved in {checkpoint} did not arrive in the model, and cannot be restored: {listed(names)}."
    return finding("resume_incomplete", f"{message}\n{remedy}.", checkpoint=str(checkpoint), tensors=names[:NAMED])


def weights_were_not_saved(checkpoint: Path, names: list[str]) -> Incident:
    """An adapter's checkpoint leaves out base weights that are trained."""
    message = (
        f"{checkpoint} holds only adapters, so what these weights had learned is lost: {listed(names)}.\n"
        "Name their modules in the PEFT config's modules_to_save."
    )
    return finding("resume_incomplete", message, checkpoint=str(checkpoint), tensors=names[:NAMED])


def encoder_will_not_be_saved(names: list[str]) -> Incident:
    """The model has a prompt encoder, which no checkpoint of this run will hold."""
    message = (
        "PEFT saves a prompt encoder's output, not the encoder. This run's checkpoints serve for inference, "
        "but neither a resume nor load_best_model_at_end can restore what it has learned.\nLoad a checkpoint "
        "with PeftModel.from_pretrained, or use prompt tuning, or prefix tuning without a projection."
    )
    return finding("resume_incomplete", message, checkpoint=None, tensors=names[:NAMED])


def not_continued_exactly(checkpoint: Path, differences: dict[str, str]) -> Incident:
    """Some state or setting is lost or ignored. `differences` has a line for each, under its name."""
    lines = [f"resuming from {checkpoint} does not continue that run exactly.", *differences.values()]
    return finding("resume_incomplete", "\n".join(lines), checkpoint=str(checkpoint), affected=list(differences))


def rescue_is_inexact(checkpoint: Path, reason: str) -> Incident:
    """The rescue had said that it would not be exact."""
    message = f"{checkpoint} was rescued, and is not continued bit for bit, because {reason}."
    return finding("resume_incomplete", message, severity="info", checkpoint=str(checkpoint), affected=["rescue"])


def files_have_changed(checkpoint: Path, names: list[str]) -> Incident:
    """Some files differ from their digests, but are sound."""
    message = (
        f"{checkpoint} has changed since it was saved: {listed(names)}. It loads and is finite, so the run goes on "
        "from it.\nIf you did not edit it, the disk or a copy damaged it: resume from an earlier checkpoint."
    )
    return finding("resume_mismatch", message, checkpoint=str(checkpoint), files=names)


def belongs_to_another_run(checkpoint: Path, differences: dict[str, str], had_finished: bool) -> Incident:
    """The data or a seed is not the checkpoint's. `differences` has a phrase for each, under its name."""
    effect = "Some rows will be skipped, and others repeated."
    if had_finished:
        effect = "That run had finished, so nothing is trained on this data."
    message = (
        f"{checkpoint} belongs to another run: {'; '.join(differences.values())}. {effect}\nTo go on with "
        "that run, restore its data and seed. To start a new one, use another output_dir "
        "and no resume_from_checkpoint."
    )
    return finding("resume_mismatch", message, checkpoint=str(checkpoint), changed=list(differences))
