"""What the name of a metric or of a reward function says about it: which way is better, and what it measures.

The last word with a known direction decides, and a word such as `neg` or `reduction` makes it unknown. A reward
function is a penalty, a reward for form, or else one for the task. Only the last can show that a run improves.
"""

import re

from .guard_keys import is_guard_key
from .log import Log

_LOWER_IS_BETTER = re.compile(
    r"loss|nll|ppl|perplexity|bp[bc]|[wctep]er|wil|r?ms[l]?e|mae|s?mape|err|errors?|distance|ece|brier|fid|logloss"
)
_HIGHER_IS_BETTER = re.compile(
    r"acc|accurac(y|ies)|f1|f1score|precision|recall|(sacre)?bleu\d*|rouge.*|meteor|chrf|auc|auroc|m?iou|dice|ndcg|mrr"
    r"|em|exact|mcc|matthews|pearsonr?|spearmanr?|r2|reward"
)
_MAY_INVERT = re.compile(r"neg|negative|negated|inv|inverse|minus|1|reduction|gain|improvement|drop|gap|diff|std|var")
_ERROR = re.compile(r"loss|nll|ppl|perplexity|bp[bc]|[wct]er|wil|r?msl?e|mae|s?mape|err|errors?|ece|brier|fid|logloss")
_AFTER_ERROR = re.compile(r"rate|mean|avg|average|total|ortho|orthographic|norm|normali[sz]ed|raw|pct|percent|\d*")
_MAY_BE_WANTED = re.compile(
    r"100|one|no|not|non|without|within|under|below|delta|change|rel|relative|complement|reciprocal|ratio|score|best"
    r"|forget|forgotten|unlearn\w*|adv|adversarial|attack\w*|harmful|toxic|ood"
)
_ORDER_OF_ONE = re.compile(r"(top|at|rouge|bleu|pass)[^a-z]*1")  # unlike the 1 of "1 - accuracy"
_BOOKKEEPING = re.compile(r".*_(runtime|per_second|time|num_tokens)")
_NO_TASK_METRIC = re.compile(r"loss|perplexity|ppl|nll|rewards/(?!acc)|(min|max|mean)_reward")  # a reward model's scale
_PENALTY = re.compile(r"penal|punish")
_FORM = re.compile(r"format|length|(^|_)len($|_)|brev|concis|cosine|repet|(^|_)tags?($|_)|xml|style|structure")


def direction(metric: str) -> int:
    """1 if more is better, -1 if less is, and 0 if the name does not tell. Its last telling word decides."""
    words = re.split(r"[^a-z0-9]+", _ORDER_OF_ONE.sub(r"\1", metric.lower()))
    if any(_MAY_INVERT.fullmatch(word) for word in words):
        return 0
    for word in reversed(words):
        if _HIGHER_IS_BETTER.fullmatch(word):
            return 1
        if _LOWER_IS_BETTER.fullmatch(word):
            return -1
    return 0


def is_error(metric: str) -> bool:
    """Whether the name leaves no doubt that less is better. It may begin with that of any evaluation set."""
    if direction(metric) >= 0 or re.search(r"(^|_)-", metric):
        return False
    words = re.split(r"[^a-z0-9]+", metric.lower())
    if any(_HIGHER_IS_BETTER.fullmatch(word) or _MAY_BE_WANTED.fullmatch(word) for word in words):
        return False
    telling = [word for word in words if not _AFTER_ERROR.fullmatch(word)]
    return bool(_ERROR.fullmatch(telling[-1]))


def is_perfect(metric: str, value: float) -> bool:
    """Whether the name says that no value can be better."""
    if direction(metric) > 0:
        return value in (1, 100)
    return direction(metric) < 0 and value == 0


def is_measure(key: str) -> bool:
    """Whether this key of an evaluation says something about the model."""
    return key != "epoch" and not is_guard_key(key) and not _BOOKKEEPING.fullmatch(key)


def evaluation_measures(log: Log) -> list[str]:
    """The keys of all that the evaluations say about the model."""
    return list(filter(is_measure, log.keys("eval_.*")))


def evaluation_losses(log: Log) -> list[str]:
    """The keys of the losses of all evaluation sets."""
    return list(filter(is_measure, log.keys("eval_(.*_)?loss")))


def task_metrics(log: Log) -> list[str]:
    """The metrics other than losses of which the name says which way is better."""
    return [key for key in evaluation_measures(log) if direction(key) and not _NO_TASK_METRIC.search(key)]


def is_penalty(function: str) -> bool:
    """Whether 0 is the best that this reward function can give."""
    return bool(_PENALTY.search(function.lower()))


def is_about_form(function: str) -> bool:
    """Whether this reward function judges how an answer is written, and not whether it is right."""
    return is_penalty(function) or bool(_FORM.search(function.lower()))
