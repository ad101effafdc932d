"""What the database holds that could help a job's search."""

from collections.abc import Iterable, Mapping
from math import log2
from typing import Final

from loopwright_compiler import COMPILER_VERSION
from loopwright_store import Job, Key, Precedent, Store, Trial
from loopwright_store.key import bounds
from loopwright_tuner.experience import Experience, Observation
from loopwright_tuner.space import Values

_OWN_TRIALS: Final = 2000
_NEARBY_TRIALS: Final = 600
_WINNERS_READ: Final = 200
_RELATIVES: Final = 3
_STRANGERS: Final = 60


def recall(store: Store, job: Job) -> Experience:
    """`job` is as it was when claimed. Another compiler made other code, so its trials only count as nearby ones."""
    trials = store.trials.history(job.key, _OWN_TRIALS)
    earlier = [trial for trial in trials if trial.job != job.id or trial.number <= job.trials]
    own = _observations(trial for trial in earlier if trial.result.compiler_version == COMPILER_VERSION)
    relatives = [
        precedent
        for precedent in store.winners.precedents(job.key, same_operator=True, limit=_WINNERS_READ)
        if not (own and precedent.key == job.key and precedent.key.chip == job.key.chip)
    ]
    relatives = sorted(relatives, key=lambda precedent: _distance(precedent.key, job.key))[:_RELATIVES]
    histories = (_observations(store.trials.history(relative.key, _NEARBY_TRIALS)) for relative in relatives)
    strangers = store.winners.precedents(job.key, same_operator=False, limit=_STRANGERS)
    return Experience(own, next(filter(None, histories), []), _winners(relatives), _winners(strangers))


def _distance(other: Key, key: Key) -> float:
    """In doublings of the largest sizes and the threads. Another chip, or other constants, count as one."""
    pairs = [(other.threads or 1, key.threads or 1)]
    pairs += [(bounds(other.sizes[name])[1], bounds(size)[1]) for name, size in key.sizes.items()]
    doublings = sum(abs(log2(max(theirs, 1) / max(ours, 1))) for theirs, ours in pairs)
    return doublings + (other.chip != key.chip) + (other.constant != key.constant)


def _observations(trials: Iterable[Trial]) -> list[Observation]:
    results = [trial.result for trial in trials]
    return [Observation(values, result.relative_time) for result in results if (values := _values(result.knobs))]


def _winners(precedents: Iterable[Precedent]) -> list[Values]:
    return [values for precedent in precedents if (values := _values(precedent.knobs))]


def _values(knobs: Mapping[str, int | str]) -> Values:
    """A number is a rank in the order of some earlier hardware model, and means nothing now."""
    return {name: value for name, value in knobs.items() if isinstance(value, str)}
