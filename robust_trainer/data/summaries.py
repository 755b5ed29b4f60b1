"""Puts a dataset's counts into words: `data_summary`, and `data_truncated` where `max_length` has taken too much."""

from ..incidents import TRAINING_SET, Incident, finding
from ..runtime.text import quoted
from ..upstream.trl.preferences import Pairing
from ..upstream.trl.preparing import Preparation
from ..upstream.unsloth import UnseenCut
from . import origins
from .counts import Counts, PairCounts, distinct_rows, length_that_keeps_most
from .delivered import Delivered
from .uncut import UncutSample

TOLERATED_LOSS = 0.05  # of the supervised tokens, or of the rows
_TOLERATED_SHORTENED = 0.2  # of the rows; a prompt that has lost its beginning may still make sense
_TOLERATED_FILLED = 0.25  # if so many rows lose a fifth of their tokens, the set loses about what is tolerated
_DIGITS = 12  # a share is rounded, so that one of exactly the tolerated size is tolerated
_WORDS = {"rows": "rows", "tokens": "tokens", "supervised_tokens": "supervised", "eos_tokens": "end-of-sequence"}
_CLASSES_SHOWN = 10
_CUT_AT_ALL = "were cut in part or in whole"


def summary(
    name: str, record: Preparation, *, before: Counts, after: Counts, is_prepared: bool, knows_labels: bool
) -> Incident:
    """The `data_summary` of a dataset of rows with labels. If TRL has prepared it, it gives both counts.

    Unless it `knows_labels`, the collator decides what is supervised, and the rows' own count is left out.
    """
    counts_before = before.summary()
    counts_after = after.summary()
    if not knows_labels:
        del counts_before["supervised_tokens"], counts_after["supervised_tokens"]
    if is_prepared:
        message = f"{name}, before and after preparation: {_changes(counts_before, counts_after)}."
    else:
        counts = (f"{count:,} {_WORDS[key]}" for key, count in counts_after.items() if count or key == "rows")
        message = f"{name}: {', '.join(counts)}."
    if not knows_labels:
        message += " Only the collator's batches show what is supervised."
    efficiency = None
    if record.strategy and record.max_length and after.rows:
        efficiency = after.tokens / (after.rows * record.max_length)
        message += f" Packing with {record.strategy!r} fills {efficiency:.1%} of max_length={record.max_length}."
    classes = dict(sorted(after.classes.most_common(_CLASSES_SHOWN)))
    if classes:
        shown = ", ".join(f"{label}: {rows:,}" for label, rows in classes.items())
        message += f" Rows by label, of {len(after.classes):,} in all: {quoted(shown, 400)}."
    return finding(
        "data_summary",
        message,
        dataset=name,
        before={"supervised_tokens": None} | counts_before,
        after={"supervised_tokens": None} | counts_after,
        strategy=record.strategy,
        max_length=record.max_length,
        packing_efficiency=efficiency,
        classes=classes or None,
    )


def joined_summaries(summaries: list[Incident]) -> Incident:
    """One `data_summary` for several datasets. The details of all but the first are under `others`."""
    first, *others = summaries
    message = "\n".join(part.message for part in summaries)
    return finding("data_summary", message, **first.details, others=[other.details for other in others])


def summary_of_batches(counts: Delivered) -> Incident:
    """The `data_summary` of the training batches, where only they show what is supervised."""
    message = (
        f"the collator has delivered {counts.rows:,} rows with {counts.tokens:,} tokens, not counting padding. "
        f"{counts.supervised_rows:,} of the rows have {counts.supervised_tokens:,} supervised tokens."
    )
    delivered = {name: getattr(counts, name) for name in ("rows", "tokens", "supervised_rows", "supervised_tokens")}
    return finding("data_summary", message, dataset=TRAINING_SET, delivered=delivered)


def unsupervised_in_batches(counts: Delivered) -> Incident:
    """The `data_truncated` of training batches in which too many rows have no label."""
    unsupervised = counts.rows - counts.supervised_rows
    share = unsupervised / counts.rows
    message = (
        f"{unsupervised:,} of the {counts.rows:,} rows ({share:.0%}) that the collator has delivered have no "
        "supervised token: all their labels are -100, so the model learns nothing from them.\n"
        "If the collator looks for a response template, check that each row holds it as the same tokens, which can "
        "depend on the text before it. Check also that truncation leaves the answer."
    )
    return finding("data_truncated", message, cause="batches", dataset=TRAINING_SET, rows_share_lost=share)


def summary_of_pairs(name: str, layout: Pairing, counts: PairCounts, rows_left: int) -> Incident:
    """The `data_summary` of a dataset of preferences."""
    before = {"rows": counts.rows, "tokens": counts.tokens, "supervised_tokens": counts.supervised}
    after = {"rows": rows_left, "tokens": counts.kept_tokens, "supervised_tokens": counts.kept}
    message = f"{name}, before and after max_length: {_changes(before, after)}."
    return finding("data_summary", message, dataset=name, before=before, after=after, max_length=layout.limit)


def _changes(before: dict[str, int], after: dict[str, int]) -> str:
    return ", ".join(f"{before[key]:,} -> {after[key]:,} {_WORDS[key]}" for key in after)


def truncation(name: str, record: Preparation, *, before: Counts, after: Counts) -> list[Incident]:
    """The `data_truncated` of a dataset of rows with labels, if it has lost more than is tolerated."""
    rows = before.rows - before.lengths[0]
    supervised = before.supervised_tokens or 1
    unsupervised_before = rows - before.supervised_documents
    unsupervised = unsupervised_before
    cut = orphaned = 0.0
    if record.strategy in (None, "bfd"):
        cut = (before.supervised_tokens - after.supervised_tokens) / supervised
        unsupervised = rows - after.supervised_documents
    elif record.strategy == "bfd_split":
        orphaned = before.orphaned_tokens / supervised
    lost = max(cut, orphaned)
    if round(lost, _DIGITS) <= TOLERATED_LOSS and unsupervised <= TOLERATED_LOSS * rows:
        return []

    enough = length_that_keeps_most(before.lengths)
    lines = []
    if cut > 0:
        lines.append(f"max_length={record.max_length} cut off {cut:.1%} of the supervised tokens of {name}.")
    if orphaned:
        lines.append(
            f'packing_strategy="bfd_split" has cut {orphaned:.1%} of the supervised tokens of {name} off from their '
            f"prompts at max_length={record.max_length}, so the model learns those answers without the question."
        )
    if unsupervised:
        lines.append(
            f"{unsupervised:,} of {rows:,} rows ({unsupervised / rows:.1%}) of {name} were dropped or left with "
            "nothing supervised."
        )
    if lost > 0 and enough > (record.max_length or 0):
        lines.append(f"max_length={enough} would keep 99% of the rows whole.")
    elif lost > 0:
        lines.append(f"A few very long rows (up to {max(before.lengths):,} tokens) hold that much: split them.")
    if unsupervised_before:
        cause = "and that your tokenization leaves room for the answer" if record.source is None else "and loss masks"
        lines.append(f"{unsupervised_before:,} had no label even before the trainer's cut: check the labels {cause}.")
    found = finding(
        "data_truncated",
        "\n".join(lines),
        supervised_share_lost=lost,
        rows_share_lost=unsupervised / rows,
        max_length=record.max_length,
        suggested_max_length=enough if record.max_length else None,
    )
    concerned = list(before.unsupervised_rows)
    if lost:
        concerned += before.long_rows
    listed = distinct_rows(concerned)
    which = _CUT_AT_ALL if len(listed) > unsupervised else ""
    return [origins.with_rows(found, name, origins.of_source(record, listed), which=which)]


def truncation_of_pairs(name: str, record: Preparation | None, layout: Pairing, counts: PairCounts) -> list[Incident]:
    """The `data_truncated` of a dataset of preferences, if it has lost more than is tolerated."""
    limit = f"max_length={layout.limit}"
    of_all = f"of {counts.rows:,} rows of {name}"
    lines = []
    concerned = []
    remedies = []

    lost = distinct_rows(counts.answer_lost)
    share = 1 - counts.kept / (counts.supervised or 1)
    if len(lost) > TOLERATED_LOSS * counts.rows or (counts.supervised and round(share, _DIGITS) > TOLERATED_LOSS):
        if len(lost):
            lines.append(f"{limit} has dropped, or left without an answer, {len(lost):,} {of_all}.")
        lines.append(f"{limit} takes away {share:.1%} of the answers' tokens in {name}.")
        concerned += [lost, *counts.answer_cut]

    prompt_cut = distinct_rows(counts.prompt_cut)
    if len(prompt_cut) > _TOLERATED_SHORTENED * counts.rows:
        lines.append(f"{limit} cuts off the beginning of the prompt in {len(prompt_cut):,} {of_all}.")
        concerned.append(prompt_cut)

    enough = length_that_keeps_most(counts.lengths)
    if lines:
        remedies.append(f"max_length={enough} would keep 99% of the rows whole.")

    for argument in dict.fromkeys(argument for argument, _ in counts.capped):
        capped = distinct_rows([rows for cause, rows in counts.capped if cause == argument])
        if len(capped) > _TOLERATED_SHORTENED * counts.rows:
            lines.append(f"{len(capped):,} {of_all} are as long as {argument} allows, so it has cut them.")
            concerned.append(capped)
            remedies.append(f"Raise {argument}.")

    if not lines:
        return []
    found = finding(
        "data_truncated",
        "\n".join([*lines, " ".join(remedies)]),
        supervised_share_lost=share,
        rows_share_lost=len(lost) / counts.rows,
        max_length=layout.limit,
        suggested_max_length=enough,
    )
    listed = distinct_rows(concerned)
    which = _CUT_AT_ALL if len(listed) > len(lost) else ""
    return [origins.with_rows(found, name, origins.of_source(record, listed), which=which)]


def unsloth_cut_lines(name: str, cut: UnseenCut) -> list[str]:
    """The little that is known of a truncation by Unsloth, a sentence for each fact."""
    lines = []
    if cut.filled:
        lines.append(f"{cut.filled:,} of the {cut.rows:,} rows of {name} reach max_length={cut.limit}, and end there.")
    if cut.dropped:
        lines.append(f"{cut.dropped:,} of {cut.rows:,} rows of {name} had nothing supervised, and were dropped.")
    return lines


def sampled_truncation(name: str, cut: UnseenCut, sample: UncutSample) -> list[Incident]:
    """The `data_truncated` of a dataset that Unsloth has cut, if a sample of its rows has lost too much."""
    share = sample.share_lost()
    if round(share, _DIGITS) <= TOLERATED_LOSS and cut.dropped <= TOLERATED_LOSS * cut.rows:
        return []
    enough = length_that_keeps_most(sample.lengths)
    lines = [
        f"max_length={cut.limit} cut off {share:.1%} of the supervised tokens in {sample.lengths.total():,} sampled "
        f"rows of {name}.",
        *unsloth_cut_lines(name, cut),
    ]
    if enough > cut.limit:
        lines.append(f"max_length={enough}, with that max_seq_length for the model, would keep 99% of them whole.")
    elif share:
        lines.append(f"A few very long rows (up to {max(sample.lengths):,} tokens) hold that much: split them.")
    else:
        lines.append("Check the labels and the loss masks.")
    found = finding(
        "data_truncated",
        "\n".join(lines),
        dataset=name,
        supervised_share_lost=share,
        rows_share_lost=cut.dropped / cut.rows,
        max_length=cut.limit,
        suggested_max_length=enough,
    )
    return [found]


def truncation_by_unsloth(name: str, cut: UnseenCut) -> list[Incident]:
    """The `data_truncated` of a dataset whose lost tokens cannot be counted, if too many rows are concerned."""
    if cut.filled <= _TOLERATED_FILLED * cut.rows and cut.dropped <= TOLERATED_LOSS * cut.rows:
        return []
    remedy = "Raise max_length and the model's max_seq_length until the answers fit, or shorten the rows."
    found = finding(
        "data_truncated",
        "\n".join([*unsloth_cut_lines(name, cut), remedy]),
        dataset=name,
        supervised_share_lost=None,
        rows_share_lost=cut.dropped / cut.rows,
        max_length=cut.limit,
        suggested_max_length=None,
    )
    return [found]
