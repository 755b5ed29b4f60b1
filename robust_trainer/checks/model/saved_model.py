"""Reports what reading a saved model back has shown."""

from collections.abc import Iterator

from torch import nn

from ...incidents import NAMED, Incident, defaults, finding
from ...messages.check_skipped import check_skipped
from ...runtime.text import listed, quoted, shorten
from ...upstream import engines, peft
from ...upstream.transformers import saving
from ...weights.proof import Proof
from ..base import Check, Run
from .unsaved import HOW_TO_PUBLISH_BASE, HOW_TO_REBUILD, how_to_save, what_changed_base

_LONGEST_DEFECT = 200  # characters
_MOST_MISFITS = 2  # in a message


class SavedModel(Check):
    """Turns a proof that has failed, or could not be made, into a finding."""

    name = engines.PROOF
    codes = defaults("saved_model_differs")

    def on_model_saved(self, run: Run, proof: Proof) -> Iterator[Incident]:
        if proof.skipped:
            yield check_skipped(self.name, proof.error or proof.skipped)
        elif proof.has_failed:
            yield run.finding(
                "saved_model_differs",
                _message(run, proof),
                folder=str(proof.folder),
                defect=proof.defect or None,
                missing=proof.missing[:NAMED],
                altered=proof.altered[:NAMED],
                unexpected=proof.strays[:NAMED],
                misfits=list(proof.misfits)[:NAMED],
                extra_file=str(proof.kept_in) if proof.kept_in else None,
            )
        if proof.changed_base:
            yield _changed_base(run, proof)


def _changed_base(run: Run, proof: Proof) -> Incident:
    names = proof.changed_base
    inits = set(peft.rewritten_weights(run.model).values())
    remedy = "Call save_model again with GuardConfig(mend=True), on a disk that has room for those weights."
    if run.config.mend and run.engine.sharded:
        remedy = HOW_TO_PUBLISH_BASE
    finding = run.finding(
        "saved_model_differs",
        f"{proof.folder} holds only the adapter, and {what_changed_base(inits)} has changed the base under it: "
        f"{listed([*map(peft.short_name, names)])}.\n{remedy}",
        cause="base",
        folder=str(proof.folder),
        missing=names[:NAMED],
        altered=[],
        extra_file=str(proof.kept_in) if proof.keeps_base else None,
    )
    if not proof.keeps_base:
        return finding
    folder = repr(str(proof.folder))
    steps = [f"model = peft.PeftModel.from_pretrained(base, {folder})"]
    if inits:  # PEFT would run the initialisation again, and some fail without their data
        steps = [
            f"config = peft.PeftConfig.from_pretrained({folder})",
            "config.init_lora_weights = True",
            f"model = peft.PeftModel.from_pretrained(base, {folder}, config=config)",
        ]
    how = "those weights are kept in an extra file. To get the trained model back, load the base and run:"
    return finding.as_mended("\n".join([how, *steps, _load_extra_file(proof)]))


def _load_extra_file(proof: Proof) -> str:
    return f"model.load_state_dict(safetensors.torch.load_file({str(proof.kept_in)!r}), strict=False)"


def _message(run: Run, proof: Proof) -> str:
    lines = [f"loading {proof.folder} will not give the model that was trained: {'; '.join(_evidence(proof))}."]
    if proof.kept_in:
        lines.append(
            f"Those weights are kept in an extra file. After loading the model, call {_load_extra_file(proof)}."
        )
    if proof.is_checkpoint:
        lines.append("It does not count as a good checkpoint.")
    lines.append(_remedy(run, proof))
    return "\n".join(lines)


def _evidence(proof: Proof) -> Iterator[str]:
    if proof.defect:
        yield shorten(proof.defect, _LONGEST_DEFECT)
    elif proof.missing:
        yield f"its files lack {listed([*map(peft.short_name, proof.missing)])}"
        if proof.strays:
            yield f"they have {len(proof.strays)} under names that a load ignores, such as {quoted(proof.strays[0])}"
    if proof.altered:
        yield f"its files have other values or shapes for {listed([*map(peft.short_name, proof.altered)])}"
    for name, how in list(proof.misfits.items())[:_MOST_MISFITS]:
        yield f"from_pretrained builds a model from config.json, and {name} {how}"


def _remedy(run: Run, proof: Proof) -> str:
    if proof.misfits and not (proof.defect or proof.missing or proof.altered):
        return HOW_TO_REBUILD
    if proof.defect and run.engine.sharded and not saving.has_own_writer(run.trainer):
        return f"{saving.how_to_gather(run.trainer)}."
    if proof.defect:
        return "Save to an empty folder on a disk that has room, and look for code of your own that changes the files."
    if peft.configs(run.model) and not proof.altered and not proof.strays:
        return how_to_save(run.model, proof.missing)
    return "Look for a wrapper, such as torch.compile or a second PeftModel, and for code of your own that saves."


def outputs_differ(model: nn.Module, share: float, weights: list[str], settings: list[str]) -> Incident:
    """The finding of a rehearsal whose saved and loaded model computes something else than the live one."""
    problem = f"saved and loaded again, the model gives other outputs than the live one, by {share:.2%} of their size."
    if weights:
        problem += f" It has other values for {listed([*map(peft.short_name, weights)])}."
    if settings:
        problem += f" Its configuration differs in {listed(settings)}."
    remedy = "Make the script's changes in the configuration that from_pretrained builds the model from"
    if peft.configs(model):
        remedy = "Save the changed base model with save_pretrained, and add the adapter to a model loaded from there"
    return finding(
        "saved_model_differs",
        f"{problem}\n{remedy}. What a save cannot hold, such as a changed buffer, must be changed again after loading.",
        output_difference=share,
        altered=weights[:NAMED],
        settings=settings[:NAMED],
    )
