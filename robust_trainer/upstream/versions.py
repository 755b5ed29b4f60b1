"""Which upstream releases are installed. Reads package metadata only, so it imports no torch."""

from importlib.metadata import version

from packaging.version import Version


def at_least(package: str, release: str) -> bool:
    """Whether the installed `package` is `release` or later; a development build counts as its release."""
    return Version(version(package)).release >= Version(release).release


TRANSFORMERS_5 = at_least("transformers", "5")
HAS_NORM_METHOD = at_least("transformers", "5.3")  # earlier, only a run that clips computes a gradient norm
ROTATES_BY_FUNCTION = at_least("transformers", "5.2")  # earlier, rotation is a method of the trainer
HONOURS_SYNC_EACH_BATCH = at_least("transformers", "5.2")  # earlier, the loop ignores that setting of accelerate
RESUMES_WITH_OWN_BATCH_SIZE = at_least("transformers", "5.2")  # earlier, the checkpoint's batch size wins
STEPS_ON_SHORT_WINDOW = at_least("transformers", "5.27.1")  # earlier, a stream's short last window takes no step
LOADS_SHARDED_OPTIMIZER = at_least("accelerate", "1.13")  # earlier, the load silently matches no key
EVALUATES_LAST_STEP = TRANSFORMERS_5  # earlier, only if it is a multiple of eval_steps
RESUMES_IN_OWN_ORDER = TRANSFORMERS_5  # earlier, a resume within any epoch goes on in the order of the first
RESTORES_RANDOM_STATE_AT_END = TRANSFORMERS_5  # earlier, only at a batch of the pass in which a run resumes
