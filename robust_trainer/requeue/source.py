"""The command that started this process, and the source files that are the script's own."""

import functools
import os
import re
import site
import sys
import sysconfig
from pathlib import Path
from types import ModuleType

import xxhash

from ..upstream.torch.distributed import GENERATED_MODULES
from .digests import Unknown

# Arguments that name a launch or say where it reports. None of them reaches the weights.
NAMES_OF_A_LAUNCH = frozenset(
    {
        "hub_model_id",
        "hub_revision",
        "hub_token",
        "local_rank",
        "logging_dir",
        "project",
        "push_to_hub_token",
        "resume_from_checkpoint",
        "run_name",
        "trackio_bucket_id",
        "trackio_space_id",
        "trackio_static_space_id",
        "vllm_group_port",
        "vllm_server_base_url",
        "vllm_server_host",
        "vllm_server_port",
    }
)
_OPTION = re.compile(r"[-+]*(?:[\w.]+\.)?(?P<name>[\w-]+)(?P<value>=.*)?", re.DOTALL)  # as argparse and Hydra write it


def command_line() -> list[str]:
    """The script's arguments, without the options that only name this launch."""
    words = []
    is_value_of_name = False
    for word in sys.argv[1:]:
        option = _OPTION.fullmatch(word)
        is_name = option is not None and option["name"].replace("-", "_") in NAMES_OF_A_LAUNCH
        if not is_name and not (is_value_of_name and not word.startswith("-")):
            words.append(word)
        is_value_of_name = is_name and "=" not in word
    return words


def own_modules() -> dict[str, str]:
    """A digest of the main script and of each imported module that is not an installed library, by its name."""
    modules = {name: module for name, module in sys.modules.copy().items() if is_own_module(module)}
    modules.pop("__mp_main__", None)  # the main script again, once `multiprocessing` is imported
    files = {name: Path(_file_of(module)) for name, module in modules.items()}
    digests = {name: xxhash.xxh3_64_hexdigest(file.read_bytes()) for name, file in files.items() if file.is_file()}
    if "__main__" in digests:
        return digests
    if "-c" not in sys.orig_argv:
        raise Unknown("the script is not a file, so its source cannot be compared")
    program = sys.orig_argv[sys.orig_argv.index("-c") + 1]
    return digests | {"__main__": xxhash.xxh3_64_hexdigest(program.encode(errors="replace"))}


def is_own_module(module: object) -> bool:
    """Whether it is the main script, or a source file outside Python, its installed packages and this one."""
    file = _file_of(module)
    if not file or module is sys.modules.get("__main__"):
        return bool(file)
    is_installed = file.startswith(_library_folders()) or "site-packages" in file or "dist-packages" in file
    is_generated = os.path.basename(file).startswith(GENERATED_MODULES)
    return file.endswith(".py") and not is_installed and not is_generated


def _file_of(module: object) -> str:
    """A lazy module imports on any other access."""
    if not issubclass(type(module), ModuleType):
        return ""
    return str(object.__getattribute__(module, "__dict__").get("__file__") or "")


@functools.cache
def _library_folders() -> tuple[str, ...]:
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), Path(__file__).parents[1]]
    return tuple(f"{folder}{os.sep}" for folder in folders)
