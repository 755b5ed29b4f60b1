"""The proof of a whole model, against faults of the disk."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import kit
from kit.faults import trained

FILE = Path("final/model.safetensors")
UP, GATE = (f"model.layers.1.mlp.{each}_proj.weight" for each in ("up", "gate"))


def verdicts_after(damage, model=None):
    """The tokenizer is saved after the weights and before the proof, so it can stand in for a fault of the disk."""
    trainer = trained(model=model)
    trainer.processing_class.save_pretrained = lambda *_: damage()
    trainer.save_model("final")
    return [each for each in kit.said(trainer) if each.code in ("saved_model_differs", "check_skipped")]


def rewrite(edit):
    tensors = {name: each.clone() for name, each in load_file(FILE).items()}
    save_file(tensors | edit(tensors), FILE, {"format": "pt"})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("is_tied", [False, True])
def test_an_intact_model_is_proved(dtype, is_tied):
    assert verdicts_after(lambda: None, kit.causal_lm(tie_word_embeddings=is_tied).to(dtype)) == []


def test_a_model_in_several_files_is_proved():
    model = kit.causal_lm()
    model.save_pretrained = partial(model.save_pretrained, max_shard_size="6KB")
    assert verdicts_after(lambda: None, model) == []
    assert len([*FILE.parent.glob("*.safetensors")]) > 2


def test_the_proof_leaves_the_storage_of_the_weights_resizable():
    model = kit.causal_lm()
    assert verdicts_after(lambda: None, model) == []
    assert all(each.untyped_storage().resizable() for each in model.parameters())


EDITS = {
    "one bit": (
        lambda tensors: {UP: tensors[UP].nextafter(torch.ones(())).where(is_last(tensors[UP]), tensors[UP])},
        [UP],
    ),
    "two tensors change places": (lambda tensors: {UP: tensors[GATE], GATE: tensors[UP]}, [GATE, UP]),
    "the same values in another order": (lambda tensors: {UP: tensors[UP].flip(0)}, [UP]),
    "the same bytes in another shape": (lambda tensors: {UP: tensors[UP].view(tensors[UP].T.shape)}, [UP]),
    "the same bytes as another type": (lambda tensors: {UP: tensors[UP].view(torch.int32)}, [UP]),
    "a cast": (lambda tensors: {UP: tensors[UP].bfloat16()}, []),
}


def is_last(tensor):
    return torch.arange(tensor.numel()).view_as(tensor) == tensor.numel() - 1


@pytest.mark.parametrize(("edit", "altered"), EDITS.values(), ids=EDITS)
def test_a_tensor_that_differs_is_named(edit, altered):
    found = verdicts_after(lambda: rewrite(edit))
    assert [sorted(each.details["altered"]) for each in found] == [altered] * bool(altered)


@pytest.mark.parametrize(
    "edit",
    [lambda data: b"", lambda data: data[:-100], lambda data: b"\xff" * 8 + data[8:]],
    ids=["empty", "cut", "header"],
)
def test_a_damaged_file_is_named(edit):
    (incident,) = verdicts_after(lambda: FILE.write_bytes(edit(FILE.read_bytes())))
    assert incident.code == "saved_model_differs" and "model.safetensors does not load" in incident.message


AT_EXIT = """
import atexit, kit
trainer = kit.make()
trainer.train()
atexit.register(lambda: print("incidents:", kit.said(trainer)))
atexit.register(trainer.save_model, "final")
"""


def test_a_save_at_exit_is_proved_although_no_thread_can_start():
    done = subprocess.run(
        [sys.executable, "-c", AT_EXIT],
        capture_output=True,
        text=True,
        check=True,
        env=os.environ | {"PYTHONPATH": str(Path(kit.__file__).parents[1])},
    )
    assert "incidents: []" in done.stdout and "Traceback" not in done.stderr and UP in load_file(FILE)
