"""The files of a checkpoint, and whether they were written to the end. Imports no torch.

Upstream writes `trainer_state.json` last, so a folder whose copy parses was complete once. The other tests catch
what happened later, such as an interrupted upload or rotation. What is not understood is never held against a folder.
"""

import json
import os
import pickletools
import re
import zipfile
from itertools import pairwise
from pathlib import Path
from typing import Any

from ...runtime.files import with_retry

TRAINER_STATE = "trainer_state.json"
OPTIMIZER = "optimizer.pt"
SCHEDULER = "scheduler.pt"
ADAPTER_CONFIG = "adapter_config.json"
_ARGUMENTS = "training_args.bin"
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_ADAPTERS = ("adapter_model.safetensors", "adapter_model.bin")
_NOT_WEIGHTS = re.compile(
    r"(optimizer|scheduler|scaler)\.pt|rng_state.*|training_args\.bin|.*\.(json|txt|md|jinja|model)"
)
_NOT_BINARY = re.compile(r".*\.(py|jsonl|log|csv|ya?ml)|events\.out\..*")
_ZIP_MAGIC = b"PK\x03\x04"
_ZIP_END = b"PK\x05\x06"
_LONGEST_ZIP_END = 22 + 65535  # bytes
NO_CHECKPOINT = "Can't find a valid checkpoint at"  # upstream's words, for which scripts look

# The files that upstream writes. Any other is the user's, and is never judged, moved or removed.
_RANDOM_STATE = r"rng_state(_\d+)?\.pth"
_ENGINES = r"(optimizer|pytorch_model_fsdp)\.bin"
_TRAINING_STATE = re.compile(rf"(optimizer|scheduler|scaler)\.pt|{_RANDOM_STATE}|{_ENGINES}")
_SHARDS = re.compile(
    r"global_step\d+/\w+_states\.pt|rank\d+-of-\d+-optimizer\.pt"
    r"|(pytorch_model_fsdp|optimizer)_\d+/(__\d+_\d+\.distcp|\.metadata)"
)
_MODEL = re.compile(
    r"model(-\d+-of-\d+)?\.safetensors|pytorch_model(-\d+-of-\d+)?\.bin|(\w[^/]*/)?adapter_model\.(safetensors|bin)"
)
_SETTINGS = re.compile(r"(trainer_state|config|adapter_config|(model\.safetensors|pytorch_model\.bin)\.index)\.json")
_NOT_LOADED = re.compile(
    r"training_args\.bin|latest|chat_template\.jinja|(generation_config|tokenizer|tokenizer_config)\.json"
)
_RANK = re.compile(r"(?:rng_state_|zero_pp_rank_|/__|^rank)(\d+)")

LARGEST_JSON = 512 << 20  # bytes; the log of a million steps takes half of that
_LARGEST_INDEX = 100 << 20  # also safetensors' own limit for its header


def read_json(file: Path, limit: int = LARGEST_JSON) -> Any:
    """Parses a file. Raises `ValueError` for anything but JSON of at most `limit` bytes."""
    try:
        return json.loads(read_bounded(file, limit))
    except RecursionError as error:
        raise ValueError(error) from None


def read_bounded(file: Path, limit: int = LARGEST_JSON) -> bytes:
    """A file's bytes. Raises `ValueError` if there are more than `limit`."""
    size = file.stat().st_size  # 0 for a pipe
    with file.open("rb") as stream:
        if size > limit or len(data := stream.read(size or limit + 1)) > limit:
            raise ValueError(f"it is larger than {limit >> 20} MB")
    return data


def holds_tensors(name: str) -> bool:
    """Whether this file of a checkpoint has weights or training state."""
    return any(kind.fullmatch(name) for kind in (_MODEL, _TRAINING_STATE, _SHARDS))


def is_known(name: str) -> bool:
    """Whether upstream writes a file of this name, which is relative to the checkpoint."""
    return holds_tensors(name) or bool(_SETTINGS.fullmatch(name) or _NOT_LOADED.fullmatch(name))


def is_random_state(name: str) -> bool:
    """Whether this file has a rank's random generators."""
    return re.fullmatch(_RANDOM_STATE, name) is not None


def is_fsdp_file(name: str) -> bool:
    """Whether FSDP has written this file, with objects that only its own loader knows."""
    return re.fullmatch(_ENGINES, name) is not None


def rank_of(name: str) -> int | None:
    """The rank that writes this file, if each has its own."""
    return int(match[1]) if (match := _RANK.search(name)) else None


def known_files(path: Path) -> list[str]:
    """The names of upstream's files in a checkpoint. Beside a full model, an adapter in a subfolder is the user's."""
    full = any((path / f"{name}{suffix}").is_file() for name in _WEIGHTS for suffix in ("", ".index.json"))
    names = (file.relative_to(path).as_posix() for file in (*path.glob("*"), *path.glob("*/*")) if file.is_file())
    return sorted(name for name in names if is_known(name) and not (full and "/adapter_model." in name))


def loadable_files(path: Path) -> list[str]:
    """The names of the files that a resume loads with safetensors or plain torch."""
    weights = [*weight_files(path), *adapter_files(path).values()]
    return [name for name in known_files(path) if path / name in weights or _TRAINING_STATE.fullmatch(name)]


def step_of(path: Path) -> int | None:
    """The step in a checkpoint folder's name."""
    match = re.fullmatch(r"checkpoint-(\d+)", path.name)
    return int(match[1]) if match else None


def checkpoint_at(output_dir: Path, step: int) -> Path:
    """The folder in which upstream saves this step."""
    return output_dir / f"checkpoint-{step}"


def checkpoints(output_dir: Path) -> list[Path]:
    """The checkpoint folders of a run, newest first."""
    try:
        entries = with_retry(lambda: [each.name for each in os.scandir(output_dir) if each.is_dir()])
    except (FileNotFoundError, NotADirectoryError):
        return []
    found = [output_dir / name for name in entries if step_of(Path(name)) is not None]
    return sorted(found, key=lambda path: step_of(path) or 0, reverse=True)


def weight_files(path: Path) -> list[Path]:
    """The files that hold a full model's weights, in the format that upstream prefers. Shards may not exist."""
    for name in _WEIGHTS:
        if (path / name).is_file():
            return [path / name]
    for name in _WEIGHTS:
        if (index := path / f"{name}.index.json").is_file():
            return [path / shard for shard in _shards(index)]
    return []


def pretrained_files(path: Path) -> list[Path]:
    """Like `weight_files`, in the order of preference that `from_pretrained` has."""
    for name in _WEIGHTS:
        if (path / name).is_file():
            return [path / name]
        if (index := path / f"{name}.index.json").is_file():
            return [path / shard for shard in _shards(index)]
    return []


def adapter_file(path: Path) -> list[Path]:
    """The file that PEFT loads from this very folder, if there is one."""
    return [path / name for name in _ADAPTERS if (path / name).is_file()][:1]


def has_model(path: Path, is_adapter: bool) -> bool:
    """Whether the folder has the weights or the configuration of this kind of model, under upstream's names."""
    names = (*_ADAPTERS, ADAPTER_CONFIG) if is_adapter else (*_WEIGHTS, "config.json")
    return any(any(path.glob(f"{name}*")) for name in names)


def has_config(path: Path) -> bool:
    """Whether the folder has the configuration of a model or of an adapter."""
    return (path / "config.json").is_file() or (path / ADAPTER_CONFIG).is_file()


def has_engine_shards(path: Path) -> bool:
    """Whether DeepSpeed or FSDP has saved weights here in its own layout."""
    return any(path.glob("global_step*/*")) or any(path.glob("pytorch_model_fsdp*"))


def is_model_file(name: str) -> bool:
    """Whether a load of the saved model reads this file."""
    return bool(_MODEL.fullmatch(name) or (_SETTINGS.fullmatch(name) and name != TRAINER_STATE))


def may_be_users_weights(name: str, is_adapter: bool) -> bool:
    """Whether a file is neither text nor what upstream writes for this kind of model."""
    file = Path(name).name
    if _MODEL.fullmatch(name):
        return is_adapter and file not in _ADAPTERS
    return not (is_known(name) or _NOT_WEIGHTS.fullmatch(file) or _NOT_BINARY.fullmatch(file))


def _shards(index: Path) -> list[str]:
    try:
        return sorted({Path(shard).name for shard in read_json(index, _LARGEST_INDEX)["weight_map"].values()})
    except (KeyError, TypeError, AttributeError, ValueError):
        raise ValueError(f"{index.name} is cut off or malformed") from None


def adapter_files(path: Path) -> dict[str, Path]:
    """Each PEFT adapter's weights, by adapter name."""
    files = [Path(name) for name in known_files(path) if Path(name).name in _ADAPTERS]  # safetensors sorts last
    return {file.parent.name or "default": path / file for file in files}


def has_optimizer(path: Path) -> bool:
    """Whether optimizer state was saved, in the layout of any engine."""
    return any(path.glob("optimizer*")) or any(path.glob("*-optimizer.pt")) or any(path.glob("global_step*"))


def unfinished(path: Path) -> str | None:
    """Why the save did not get to its end, or `None`."""
    if not path.is_dir():
        return "the folder does not exist"
    if not (path / TRAINER_STATE).is_file():
        return f"{TRAINER_STATE} is missing"
    return None if _is_whole(path / TRAINER_STATE) else f"{TRAINER_STATE} is cut off"


def defect(path: Path) -> str | None:
    """Why the checkpoint is incomplete, or `None`. Raises `OSError` if that cannot be told."""
    try:
        if reason := unfinished(path):
            return reason
        others = (name for name in known_files(path) if _SETTINGS.fullmatch(name) or _SHARDS.fullmatch(name))
        for name in (*loadable_files(path), *others):
            if name != TRAINER_STATE and not _is_whole(path / name):
                return f"{name} is cut off"
        if missing := [shard.name for shard in weight_files(path) if not shard.is_file()]:
            return f"{missing[0]} is missing"
        if not weight_files(path) and any(path.glob("model-*-of-*.safetensors")):
            return "the index of its weight shards is missing"
        if all(_NOT_WEIGHTS.fullmatch(file.name) for file in path.iterdir()):
            return "its weights are missing"
    except FileNotFoundError as error:
        return f"{Path(error.filename).name} is missing"
    except ValueError as error:
        return str(error)
    return None


def rank_defect(path: Path, rank: int, world: int) -> str | None:
    """Why the checkpoint lacks something that only `rank` would load, or `None`."""
    if world == 1 or saved_arguments(path).get("num_processes") != world:
        return None
    if has_optimizer(path) and not (path / f"rng_state_{rank}.pth").is_file():
        return f"rng_state_{rank}.pth is missing"
    shards = "global_step*/*zero_pp_rank_"
    if any(path.glob(f"{shards}*")) and not any(path.glob(f"{shards}{rank}_*optim*")):
        return f"the ZeRO shard of rank {rank} is missing"
    return None


def saved_arguments(path: Path) -> dict[str, float]:
    """The numeric training arguments of a checkpoint. The pickle is read as data, because loading one runs code."""
    try:
        with zipfile.ZipFile(path / _ARGUMENTS) as archive:
            data = archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl")))
        items = [(op.name, value) for op, value, _ in pickletools.genops(data) if "PUT" not in op.name]
    except (OSError, ValueError, StopIteration, zipfile.BadZipFile):
        return {}
    return {
        key: value
        for (_, key), (op, value) in pairwise(items)
        if isinstance(key, str) and isinstance(value, int | float) and op.startswith(("BININT", "BINFLOAT"))
    }


def saved_batch_size(path: Path) -> int | None:
    """The rows of a micro-batch in the run that saved a checkpoint."""
    size: int | None = read_json(path / TRAINER_STATE).get("train_batch_size")
    return size


def _is_whole(file: Path) -> bool:
    """Whether a file was written to its end, as far as its format shows that."""
    size = file.stat().st_size
    try:
        if file.suffix == ".json":
            return size > LARGEST_JSON or isinstance(read_json(file), dict)
        if file.suffix == ".safetensors":
            start, entries = _safetensors_header(file)
            return max((each["data_offsets"][1] for each in entries.values()), default=0) + start <= size
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return False
    if file.suffix not in (".pt", ".pth", ".bin"):
        return True
    with file.open("rb") as stream:
        head = stream.read(4)  # a crash of the machine can leave a file of the right size, full of zeros
        stream.seek(max(size - _LONGEST_ZIP_END, 0))
        # `zipfile` would take a read that fails for a file that is cut off.
        return any(head) and (not _ZIP_MAGIC.startswith(head) or _ZIP_END in stream.read())


def is_zip(file: Path) -> bool:
    """Whether torch has written this file in its present format."""
    with file.open("rb") as stream:
        return stream.read(4) == _ZIP_MAGIC


def _safetensors_header(file: Path) -> tuple[int, dict[str, Any]]:
    """Where the tensors' bytes begin, and the entry of each tensor."""
    with file.open("rb") as stream:
        if (start := 8 + int.from_bytes(stream.read(8), "little")) > min(file.stat().st_size, _LARGEST_INDEX):
            raise ValueError("the header is cut off")
        header = json.loads(stream.read(start - 8))
    return start, {name: entry for name, entry in header.items() if name != "__metadata__"}
