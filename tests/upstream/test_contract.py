import ast
import inspect
import re
import tomllib
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import transformers
import trl
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

import kit
from kit.faults import trained
from robust_trainer.upstream import contract, releases
from robust_trainer.upstream.private_names import PRIVATE_NAMES, TORCH_EXTENSION
from robust_trainer.upstream.transformers import seams
from robust_trainer.upstream.trl import rl

ON_THE_CLASS = [name for name in contract.TRAINER_NAMES if name.startswith("_") and name in vars(transformers.Trainer)]
PACKAGE = Path(contract.__file__).parents[1]
LISTED = {name for group in PRIVATE_NAMES for name in group.names}
PRIVATE = re.compile(r"_[A-Za-z]\w*")
# Python's own, the attributes that the guard puts on a trainer, and endings of other names.
NOT_UPSTREAMS = re.compile(
    r"_replace|_asdict|_exit|_current_frames|_run_module_as_main|_guard_\w+|_robust_trainer_\w+"
    r"|_loss|_runtime|_samples_per_second|_TARGET_MODULES_MAPPING"
)
UPSTREAMS = re.compile(r"trainer|accelerator|model|module|optimizer|dataset")  # objects whose fields are never ours
SUBCLASSES_UPSTREAM = {"guard/mixin.py", "trainers.py"}  # there `self` is upstream's trainer


def names_in(node):
    """The names that one node of a syntax tree mentions, also in a string such as "accelerator._optimizers"."""
    match node:
        case ast.Attribute(attr=name) | ast.keyword(arg=str(name)):
            return [name]
        case ast.Import(names=aliases):
            return [part for alias in aliases for part in alias.name.split(".")]
        case ast.ImportFrom(module=module, names=aliases, level=0):
            return [*module.split("."), *(alias.name for alias in aliases)]
        case ast.Constant(value=str(text)) if re.fullmatch(r"[\w.]+", text):
            return text.split(".")
    return []


def is_on_self(node):
    return isinstance(node, ast.Attribute) and ast.unparse(node.value) in ("self", "cls")


def private_names_in(source, is_subclass=False):
    """The private names that a module takes from elsewhere."""
    nodes = list(ast.walk(ast.parse(source)))
    fields = {node.attr for node in nodes if is_on_self(node) and not is_subclass}
    variables = {node.id for node in nodes if isinstance(node, ast.Name)}
    own = {id(part) for node in nodes if isinstance(node, ast.JoinedStr) for part in node.values}  # parts of a text
    for node in nodes:
        match node:
            case ast.Attribute(attr=name, value=owner) if name in fields and not UPSTREAMS.search(ast.unparse(owner)):
                own.add(id(node))
            case ast.Call(args=[ast.Name("setattr"), ast.Name("self"), name, *_]):  # a callback that resets a field
                own.add(id(name))
            case ast.Constant(value=str(name)) if name in variables:  # a type in quotes
                own.add(id(node))
    found = {name for node in nodes if id(node) not in own for name in names_in(node)}
    return {name for name in found if PRIVATE.fullmatch(name) and not NOT_UPSTREAMS.fullmatch(name)}


@pytest.fixture(scope="module")
def used():
    """The private names of upstream in each file of the package."""
    files = {file.relative_to(PACKAGE).as_posix(): file for file in PACKAGE.rglob("*.py")}
    del files["upstream/private_names.py"]
    return {name: private_names_in(file.read_text(), name in SUBCLASSES_UPSTREAM) for name, file in files.items()}


def test_each_way_to_use_a_private_name_is_found():
    source = """
import a._module
from b._package import _function
c._attribute(_keyword=getattr(self._own, "_string"), path="d._part", text=f"{e}_ending", dunder=f.__name__)
"""
    assert private_names_in(source) == {
        "_module",
        "_package",
        "_function",
        "_attribute",
        "_keyword",
        "_string",
        "_part",
    }


def test_the_private_names_that_are_used_are_those_that_are_listed(used):
    assert {file: names - LISTED for file, names in used.items() if names - LISTED} == {}
    assert set(filter(PRIVATE.fullmatch, LISTED)) - set().union(*used.values()) == set()


def test_private_names_are_used_only_under_upstream_and_to_override_them(used):
    outside = {file: names for file, names in used.items() if names and not file.startswith("upstream/")}
    assert {file: names for file, names in outside.items() if file not in SUBCLASSES_UPSTREAM} == {}


def defined_by(group):
    """The names in a library's file. It is read and not imported, since most are set on instances."""
    if group.path == TORCH_EXTENSION:
        loss = torch.nn.functional.cross_entropy(torch.zeros(1, 2, requires_grad=True), torch.tensor([0]))
        return {*dir(loss.grad_fn), *dir(torch.distributed.ProcessGroup)}
    library, _, path = group.path.partition("/")
    nodes = list(ast.walk(ast.parse((Path(find_spec(library).origin).parent / path).read_text())))
    definitions = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    variables = {node.id for node in nodes if isinstance(node, ast.Name)}
    parameters = {node.arg for node in nodes if isinstance(node, ast.arg)}
    return definitions | variables | parameters | {name for node in nodes for name in names_in(node)}


@pytest.mark.parametrize("group", PRIVATE_NAMES, ids=lambda group: f"{group.path}:{group.names[0]}")
def test_each_listed_name_exists_where_it_applies(group):
    library = group.path.partition("/")[0]
    if find_spec(library) is None or Version(version(library)).base_version not in SpecifierSet(group.releases):
        pytest.skip(f"it needs {library}{group.releases}")
    assert set(group.names) - defined_by(group) == set()


def test_the_private_names_that_the_guard_relies_on():
    version_specific = {"_get_grad_norm", "_clip_grad_norm", "_rotate_checkpoints", "_sorted_checkpoints"}
    assert set(ON_THE_CLASS) - version_specific == {
        "_determine_best_metric",
        "_evaluate",
        "_get_collator_with_removed_columns",
        "_get_dataloader",
        "_get_output_dir",
        "_inner_training_loop",
        "_load_best_model",
        "_load_from_checkpoint",
        "_load_optimizer_and_scheduler",
        "_load_rng_state",
        "_load_scaler",
        "_maybe_log_save_evaluate",
        "_prepare_inputs",
        "_push_from_checkpoint",
        "_save",
        "_save_checkpoint",
        "_set_signature_columns_if_needed",
    }
    trainer = trained("SFTTrainer")
    assert "_total_train_tokens" in rl.running_values(trainer)
    assert "_is_overflow" in inspect.getsource(type(trainer.optimizer).step_was_skipped.fget)


@pytest.mark.parametrize(
    ("kind", "owner", "name"),
    [
        *(("Trainer", transformers.Trainer, name) for name in ON_THE_CLASS),
        *(("GRPOTrainer", trl.GRPOTrainer, seam.value) for seam in seams.RL_SEAMS),
    ],
)
def test_a_release_without_one_is_refused_at_once(kind, owner, name, monkeypatch):
    monkeypatch.delattr(owner, name)
    with pytest.raises(
        contract.UnsupportedRelease, match=rf"transformers \d.*{name} not found.*ROBUST_TRAINER_ENABLED=0"
    ):
        kit.make(kind)
    assert kit.make(kind, guard={"enabled": False}).incidents == []


def test_a_loop_that_bypasses_the_seams_is_not_guarded_in_silence():
    class Bypassing(kit.trainer_class("Trainer")):
        def get_batch_samples(self, *args):
            vars(self).pop("training_step", None)
            return super().get_batch_samples(*args)

    assert "unguarded" in kit.said(trained(cls=Bypassing))[0].message


@pytest.mark.parametrize(("release", "lines"), [("1.20.9", 0), ("1.9.0", 0), ("1.21.0.dev0", 1), ("2.0.0", 1)])
def test_a_newer_release_is_accepted_and_said_once_to_be_untested(release, lines, monkeypatch, caplog):
    monkeypatch.setattr(releases, "installed", lambda: releases.TESTED_STACKS[0] | {"trl": release})
    contract.say_if_untested.cache_clear()
    assert [kit.said(trained()) for _ in range(2)] == [[], []]
    assert caplog.text.count(f"untested, because it has trl {release}") == lines


def test_no_dependency_has_an_upper_bound():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert {each.operator for line in project["dependencies"] for each in Requirement(line).specifier} == {">="}
