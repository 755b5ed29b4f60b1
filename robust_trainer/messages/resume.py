"""The incidents about earlier attempts: whether a run goes on from one, and how it then differs from it."""

from pathlib import Path

from ..incidents import NAMED, Incident, finding
from ..runtime.text import listed

RESUMES_EXACTLY = "the run goes on as it would have without the break. Nothing to do."


def resumed_by_itself(checkpoint: Path, step: int, fate: str) -> Incident:
    """A plain `train()` goes on from an attempt at the same job."""
    message = (
        f"the last attempt at this job {fate}, so the run goes on from {checkpoint}.\n"
        "To start over instead, call train(resume_from_checkpoint=False), or set ROBUST_TRAINER_AUTO_RESUME=0."
    )
    return finding("resumed", message, step=step, checkpoint=str(checkpoint))


def nothing_to_resume(folder: Path) -> Incident:
    """`resume_from_checkpoint=True` has found no checkpoint."""
    message = (
        f"resume_from_checkpoint=True, but {folder} has no checkpoint yet, so the run starts at step 0.\n"
        "If you expected one, stop the run and check output_dir."
    )
    return finding("resumed", message, checkpoint=None)


def earlier_attempt(checkpoint: Path, *, step: int, why: str, has_limit: bool) -> Incident:
    """The folder holds a good checkpoint beyond the step at which the run starts."""
    fate = "It stays, unless this run saves the same step."
    if has_limit:
        fate = "It is kept until this run has passed it or has finished."
    because = f", because {why}" if why else ""
    message = (
        f"{checkpoint} is there from an earlier attempt, and this run starts at step {step:,}{because}.\n"
        f"{fate} To go on from it instead, pass resume_from_checkpoint={str(checkpoint)!r} to train()."
    )
    return finding("earlier_attempt", message, step=step, checkpoint=str(checkpoint), reason=why or None)


def attempt_is_alive(folder: Path, fate: str) -> Incident:
    """Another process is training into the same folder."""
    message = (
        f"an earlier attempt in {folder} {fate}. This run starts at step 0, and the two will write over each "
        "other's checkpoints.\nEnd one of them, or give this one another output_dir."
    )
    return finding("earlier_attempt", message, severity="warning", checkpoint=None, reason=fate)


def upstream_resumes_inexactly(checkpoint: Path, faults: list[str]) -> Incident:
    """Upstream's resume forgets something. Each of the `faults` can follow "would"."""
    message = (
        f"in a resume from {checkpoint}, upstream would {', and '.join(faults)}.\n"
        "Set mend=True to have the run go on as it would have without the break."
    )
    return finding("resume_incomplete", message, checkpoint=str(checkpoint), affected=["continuation"])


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


def resume_is_inexact(checkpoint: Path, reason: str) -> Incident:
    """The run goes on soundly, but not with the very numbers of an unbroken one."""
    message = f"{checkpoint} is not continued bit for bit, because {reason}."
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
