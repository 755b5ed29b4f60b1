"""Whether dataloader workers, or ranks, deliver the same batches. Upstream's own sampler never lets them."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
from xxhash import xxh3_64

from ...data.expectations import is_stream
from ...incidents import Incident, defaults, finding
from ...upstream import user_code
from ...upstream.kinds import is_rl
from ...upstream.transformers import training_loop
from ...upstream.transformers.seams import Seams
from ..base import Check, Part, Run

_ROUNDS = 2  # of the workers
_Digests = list[int]


class Repeats(Check):
    name = "The search for repeated batches"
    codes = defaults("duplicate_data")

    def on_start(self, run: Run, seams: Seams) -> None:
        trainer, workers = run.trainer, run.args.dataloader_num_workers
        has_own_loader = user_code.overrides(trainer, "get_train_dataloader", "_get_dataloader")
        is_own = has_own_loader or is_stream(trainer.train_dataset)
        self.follows_steps = is_own and not is_rl(trainer) and (workers > 1 or run.world_size > 1)
        self._wanted, self._digests = _ROUNDS * max(workers, 2), list[int]()

    def on_batch(self, run: Run, batch: Any) -> Iterator[Part]:
        tensors = [each for each in batch.values() if torch.is_tensor(each)] if isinstance(batch, Mapping) else []
        digest = xxh3_64()
        for each in tensors:
            digest.update(each.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data)
        self._digests += [digest.intdigest()] * bool(tensors)
        if not tensors or len(self._digests) == self._wanted:
            yield from self.on_end(run)

    def on_end(self, run: Run) -> Iterator[Part]:
        if self.follows_steps:
            self.follows_steps = False
            yield Part(self.name, self._digests, partial(_conclude, run))


def _conclude(run: Run, everyones: list[_Digests]) -> Iterator[Incident]:
    """Every batch must have come twice, so chance is no explanation, and not all alike, so the data is none."""
    replicas, workers = training_loop.data_parallel_size(run.trainer), run.args.dataloader_num_workers
    steps = list(zip(*everyones, strict=False))
    if len({digest for each in everyones for digest in each}) < 2:
        return
    own = everyones[0]
    rounds = [own[at : at + workers] for at in range(0, len(own) - 1, workers)] if workers > 1 else []
    by_workers = bool(rounds) and all(len(set(each)) < len(each) for each in rounds)
    by_ranks = len(everyones) == run.world_size and len(steps) > 1 and all(len(set(each)) < replicas for each in steps)
    advice = []
    if by_workers or (by_ranks and workers > 1 and is_stream(run.trainer.train_dataset)):
        advice.append(
            "Have each worker yield only its own part, by torch.utils.data.get_worker_info(), or set "
            "dataloader_num_workers=1."
        )
    if by_ranks:
        advice.append("Give each rank its own part: pass a loader of your own through trainer.accelerator.prepare().")
    if advice:
        who = f"the {workers} dataloader workers" if by_workers else "the ranks"
        message = f"{who} deliver the same batches, so each row is trained on twice or more, and less data is seen."
        yield finding("duplicate_data", f"{message}\n{' '.join(advice)}", cause="workers" if by_workers else "ranks")
