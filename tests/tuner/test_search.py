"""The search, told made-up times."""

import json
import math
import re
import zlib

import optuna
import pytest

from loopwright_compiler import translate_schedule
from loopwright_tuner import default_schedule, write_schedule
from loopwright_tuner.draft import Knob
from loopwright_tuner.experience import Experience, Observation
from loopwright_tuner.sampler import VALUES, GuidedSampler
from loopwright_tuner.search import Search
from loopwright_tuner.settings import SAMPLERS, Settings
from loopwright_tuner.space import Space
from tests.compiler.support import AVX2, example, problem_of

SIZES = {"M": 96, "N": 200, "K": 300}
MATMUL = problem_of(example("matmul.op"), SIZES)


def arbitrary(candidate):
    return 1 + zlib.crc32(repr(candidate.knobs).encode()) % 7 / 10


def search(problem=MATMUL, sampler="guided", seed=0, **experience):
    return Search(problem, AVX2, Settings(sampler, seed), Experience(**experience))


def run(search, count, cost=arbitrary):
    """The candidates that it proposes, with their costs."""
    trials = []
    while len(trials) < count and (candidate := search.propose()):
        trials.append((candidate, cost(candidate)))
        search.tell(*trials[-1])
    return trials


def schedules(trials):
    return [candidate.schedule for candidate, _ in trials]


def stored(trials):
    return [Observation(json.loads(json.dumps(candidate.knobs)), cost) for candidate, cost in trials]


def space_of(problem):
    return Space(lambda chooser: write_schedule(problem, AVX2, chooser))


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_it_starts_with_the_default_and_never_repeats_itself_even_when_resumed(sampler):
    earlier = run(search(sampler=sampler), 14, lambda candidate: len(candidate.schedule) % 5 or None)
    later = run(search(sampler=sampler, own=stored(earlier)), 8)
    assert schedules(earlier)[0] == default_schedule(MATMUL, AVX2)
    assert (len(set(schedules(earlier))), len(set(schedules(later)))) == (14, 8)
    assert len({str(candidate.knobs) for candidate, _ in earlier + later}) == 22


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_the_seed_decides_the_order(sampler):
    first, again, other = [schedules(run(search(sampler=sampler, seed=seed), 10)) for seed in (1, 1, 2)]
    assert first == again != other


def test_it_goes_on_when_candidates_fail_or_are_still_out():
    searching = search()
    waiting = [searching.propose() for _ in range(5)]
    failed = run(searching, 6, lambda _: None)
    for candidate in reversed(waiting):
        searching.tell(candidate, 1.0)
    assert len({*[candidate.schedule for candidate in waiting], *schedules(failed + run(searching, 2))}) == 13


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("length", [0, 1, 3])
def test_a_tiny_space_comes_to_an_end_and_stays_there(sampler, length):
    problem = problem_of("def double(X: f32[N]) -> f32[N]:\n Y[i] = 2 * X[i]\n return Y", {"N": length})
    searching = search(problem, sampler)
    trials = run(searching, 100)
    assert 1 <= len(trials) == len(set(schedules(trials))) < 100
    assert searching.propose() is None
    assert set(schedules(run(search(problem, sampler, own=stored(trials)), 100))) <= set(schedules(trials))


def test_history_from_another_release_does_no_harm():
    knobs = search().propose().knobs
    stale = [
        {"gone": "3"},
        dict.fromkeys(knobs, "999999"),
        dict.fromkeys(knobs, "= what=ever"),
        dict.fromkeys(knobs, ""),
    ]
    trials = [Observation(values, cost) for values, cost in zip(stale, (0.5, 0.1, None, 0.2), strict=True)]
    assert len(set(schedules(run(search(own=trials, nearby=trials, relatives=stale, strangers=stale), 10)))) == 10


def test_knobs_do_not_depend_on_names():
    names = {"S": "Y_", "Z": "S", "Y": "Packed", "i": "j", "j": "i", "k": "io"}
    source = example("dense_gelu.op")
    renamed = re.sub(r"\w+", lambda word: names.get(word[0], word[0]), source)
    problems = [problem_of(text, SIZES, ["W"]) for text in (source, renamed)]
    ours, theirs = [run(search(problem, "random"), 10) for problem in problems]
    assert stored(ours) == stored(theirs)
    for one, other in zip(schedules(ours), schedules(theirs), strict=True):
        carried = translate_schedule(one, problems[0].operator, problems[1].operator)
        assert re.findall(r"\.\w+|\b\d+", carried) == re.findall(r"\.\w+|\b\d+", other)


def test_stored_values_give_their_schedule_again():
    space = space_of(MATMUL)
    trials = run(search(sampler="random"), 10)
    assert [space.nearest(trial.values).schedule for trial in stored(trials)] == schedules(trials)


def unlikely_tile(problem):
    """The knob that matters most, and an option for it that the model ranks last among those of MATMUL too."""
    ours, theirs = [max(space_of(p).nearest({}).knobs, key=lambda knob: knob.weight) for p in (problem, MATMUL)]
    option = [option for option in ours.options[3:] if option in theirs.options[3:]][-1]
    return {ours.name: option}, {theirs.name: option}


@pytest.mark.parametrize(
    ("kind", "problem"),
    [
        ("relatives", problem_of(example("matmul.op"), {"M": 131, "N": 333, "K": 257})),
        ("strangers", problem_of(example("dense_gelu.op"), SIZES)),
    ],
)
def test_the_second_candidate_has_the_values_of_a_similar_winner(kind, problem):
    wanted, won = unlikely_tile(problem)
    _, (second, _) = run(search(problem, **{kind: [space_of(MATMUL).nearest(won).values]}), 2)
    assert wanted.items() <= second.knobs.items()


def test_the_winner_of_an_unlike_operator_is_passed_over():
    softmax = space_of(problem_of(example("softmax.op"), {"M": 64, "N": 500}))
    winner = softmax.walk(lambda knob: knob.count - 1).values
    assert schedules(run(search(strangers=[winner]), 4)) == schedules(run(search(), 4))


# A space of 6**8 points that knows nothing of kernels, on a study as any user of Optuna would run it.
KNOBS = [Knob(f"stage0.size{number}", ("8", "16", "4", "32", "2", "64"), 1.0) for number in range(8)]
GOAL = dict(zip([knob.name for knob in KNOBS], [32, 8, 2, 8, 16, 8, 8, 64], strict=True))


def distance(values):
    return 1 + sum(abs(math.log2(int(value) / GOAL[name])) for name, value in values.items()) / 10


def optimize(cost, count, **experience):
    space = Space(lambda chooser: str([chooser(knob) for knob in KNOBS]))

    def objective(trial):
        values = space.walk(lambda knob: int(trial.suggest_float(knob.name, 0, 1) * knob.count)).values
        trial.set_user_attr(VALUES, values)
        return cost(values)

    study = optuna.create_study(sampler=GuidedSampler(space, Experience(**experience), seed=0))
    study.optimize(objective, count)
    return [Observation(trial.user_attrs[VALUES], trial.value) for trial in study.trials]


def test_it_finds_the_optimum_in_fewer_trials_than_trying_every_neighbour_twice_and_sooner_with_nearby_trials():
    cold = optimize(distance, 70)
    assert min(trial.cost for trial in cold) == 1
    elsewhere = [Observation(trial.values, 3 * trial.cost) for trial in cold if trial.cost > 1]
    assert min(trial.cost for trial in optimize(distance, 10, nearby=elsewhere)) == 1


def test_failures_teach_it_what_to_avoid():
    def cost(values):
        return math.inf if values["stage0.size1"] != "8" else distance(values)

    assert sum(trial.cost == math.inf for trial in optimize(cost, 60)) <= 8


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"sampler": "TPE"}, ValueError, "choose one of guided, tpe, random"),
        ({"seed": -1}, ValueError, "between 0 and"),
        ({"seed": 2**32}, ValueError, "between 0 and"),
        ({"seed": True}, TypeError, "must be an int"),
        ({"stop_early": "no"}, TypeError, "True or False"),
    ],
)
def test_bad_settings_are_refused(changes, error, message):
    with pytest.raises(error, match=message):
        Settings(**changes)
