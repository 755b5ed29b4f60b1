"""The record of a job's first results, which a run keeps and its checkpoints store."""

from dataclasses import dataclass, field


@dataclass(kw_only=True)
class FirstResults:
    """What a job's own code gave at its first step.

    Attributes:
        batch: A digest of the first micro-batch.
        values: Its loss or the first rewards, where the script's code computes them. `None` is not finite.
        num_items: The count that the loss was given.
        max_steps: The length of the run, which a loss may read.
        random: The generators before the batch was fetched, if they had moved since `train()` began.
    """

    batch: str = ""
    values: list[float | None] = field(default_factory=list)
    num_items: int | None = None
    max_steps: int = 0
    random: str = ""
