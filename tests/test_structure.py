"""What the package promises of its own shape."""

import ast
import re
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import robust_trainer
from robust_trainer.checks.runner import built_in
from robust_trainer.incidents import DEFAULT_SEVERITY

pytestmark = pytest.mark.stackless
ROOT = Path(__file__).parents[1]
SOURCE = [file for file in (ROOT / "robust_trainer").rglob("*.py") if file.stem != "__init__"]


def repeated(names):
    return [name for name, count in Counter(names).items() if count > 1]


# From the bottom up. A module may import its own layer and those below it.
LAYERS = [
    ["runtime.text"],
    ["incidents", "config"],
    ["runtime.files", "runtime.job", "runtime.randomness", "messages"],
    ["upstream"],
    ["runtime"],
    ["curves", "data", "probes", "scores", "weights", "hardware"],
    ["guard.privacy", "guard.journal", "guard.news"],
    ["checks"],
    ["guard.context"],
    ["mends"],
    ["step"],
    ["checkpoints"],
    ["monitor", "preflight"],
    ["requeue"],
    ["guard"],
    ["trainers", "report", "explain"],
    ["launch"],
    ["cli", "__main__"],
]


def module_name(file):
    return ".".join(file.relative_to(ROOT / "robust_trainer").with_suffix("").parts)


MODULES = {module_name(file): file for file in SOURCE}


def imports_of(module):
    """The package's modules that this one imports, also within a function or for the type checker."""
    found = set()
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = module.split(".")[: -node.level] + (node.module.split(".") if node.module else [])
            found |= {".".join(base), *(".".join([*base, each.name]) for each in node.names)}
    return found & MODULES.keys()


def layer_of(module):
    return next(number for number, names in enumerate(LAYERS) for name in names if f"{module}.".startswith(f"{name}."))


def test_no_module_imports_from_a_higher_layer():
    pairs = [(module, imported) for module in MODULES for imported in imports_of(module)]
    assert len(pairs) > len(MODULES)
    assert [pair for pair in pairs if layer_of(pair[1]) > layer_of(pair[0])] == []


def test_no_imports_go_round_in_a_circle():
    TopologicalSorter({module: imports_of(module) for module in MODULES}).prepare()  # raises CycleError
    assert imports_of("guard.loop") >= {"step.step", "guard.stop"}


def test_each_file_in_a_folder_of_checks_has_checks_with_built_in_codes():
    files = sorted(file.stem for file in SOURCE if file.parent.parent.name == "checks")
    assert sorted({check.__module__.rpartition(".")[2] for check in built_in()}) == files
    assert all(check.codes and check.codes.items() <= DEFAULT_SEVERITY.items() for check in built_in())
    assert repeated(check.name for check in built_in()) == []


def test_each_seam_is_attached_in_one_place():
    attached = [name for file in SOURCE for name in re.findall(r"around\(Seam\.(\w+)", file.read_text())]
    assert repeated(attached) == []


@pytest.mark.parametrize(
    ("folder", "other"), [("tests", "benchmarks"), ("benchmarks", "tests"), ("kit", "tests|benchmarks")]
)
def test_tests_and_benchmarks_share_only_the_kit(folder, other):
    pattern = re.compile(rf"^\s*(from|import) ({other})\b", re.MULTILINE)
    assert [file for file in (ROOT / folder).rglob("*.py") if pattern.search(file.read_text())] == []


def test_every_exported_name_exists():
    released = {"GRPOTrainer", "GuardConfig", "GuardMixin", "Incident", "RLOOTrainer", "SFTTrainer", "Trainer"}
    assert {*released, "TrainingFault", "audit_packing", "Check", "UnsupportedRelease"} <= set(robust_trainer.__all__)
    assert all(getattr(robust_trainer, name).__name__ == name for name in robust_trainer.__all__)


def codes_built_in(file):
    """The codes for which this file makes an incident, with `finding`, `run.finding` or `replace`."""
    calls = [node for node in ast.walk(ast.parse(file.read_text())) if isinstance(node, ast.Call)]
    first_arguments = [call.args[0] for call in calls if ast.unparse(call.func).endswith("finding") and call.args]
    keywords = [each.value for call in calls for each in call.keywords if each.arg == "code"]
    constants = (node for each in first_arguments + keywords for node in ast.walk(each))
    return {node.value for node in constants if isinstance(node, ast.Constant)} & DEFAULT_SEVERITY.keys()


def test_each_code_is_built_in_one_file():
    built = {module: codes_built_in(file) for module, file in MODULES.items()}
    places = {code: [module for module in built if code in built[module]] for code in DEFAULT_SEVERITY}
    assert {code: modules for code, modules in places.items() if len(modules) != 1} == {}
