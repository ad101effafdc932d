"""The search, told made-up times."""

import json
import re

from loopwright_compiler import translate_schedule
from loopwright_tuner import default_schedule
from loopwright_tuner.schedules import write_schedule
from loopwright_tuner.search import Search
from loopwright_tuner.space import Space
from tests.compiler.support import AVX2, example, problem_of

SIZES = {"M": 96, "N": 200, "K": 300}
MATMUL = problem_of(example("matmul.op"), SIZES)


def run(search, count, cost=lambda candidate: 1 + len(candidate.schedule) % 7):
    """The candidates that it proposes, with their costs."""
    trials = []
    while len(trials) < count and (candidate := search.propose()):
        trials.append((candidate, cost(candidate)))
        search.tell(*trials[-1])
    return trials


def schedules(trials):
    return [candidate.schedule for candidate, _ in trials]


def history(trials):
    return json.loads(json.dumps([(candidate.knobs, seconds) for candidate, seconds in trials]))


def test_it_starts_with_the_default_and_never_repeats_itself():
    proposed = schedules(run(Search(MATMUL, AVX2), 40))
    assert proposed[0] == default_schedule(MATMUL, AVX2)
    assert len(set(proposed)) == 40


def test_the_seed_decides_the_order():
    first, again, other = [schedules(run(Search(MATMUL, AVX2, seed), 8)) for seed in (1, 1, 2)]
    assert first == again != other


def test_it_goes_on_when_candidates_fail_or_are_still_out():
    search = Search(MATMUL, AVX2)
    waiting = [search.propose() for _ in range(4)]
    failed = run(search, 6, lambda _: None)
    for candidate in reversed(waiting):
        search.tell(candidate, 1.0)
    assert len({*[candidate.schedule for candidate in waiting], *schedules(failed + run(search, 2))}) == 12


def test_a_tiny_space_comes_to_an_end():
    source = "def double(X: f32[N]) -> f32[N]:\n Y[i] = 2 * X[i]\n return Y"
    for length in (0, 1, 3):
        search = Search(problem_of(source, {"N": length}), AVX2)
        proposed = schedules(run(search, 100))
        assert 1 <= len(proposed) == len(set(proposed)) < 100
        assert search.propose() is None


def test_a_resumed_search_repeats_nothing_from_its_history():
    earlier = run(Search(MATMUL, AVX2), 25, lambda candidate: len(candidate.schedule) % 5 or None)
    later = schedules(run(Search(MATMUL, AVX2, history=history(earlier)), 25))
    assert len(later) == 25
    assert set(later).isdisjoint(schedules(earlier))


def test_a_resumed_search_of_a_spent_space_proposes_nothing():
    problem = problem_of(example("matmul.op"), {"M": 1, "N": 2, "K": 2})
    earlier = run(Search(problem, AVX2), 300)
    assert len(earlier) < 300
    assert set(schedules(run(Search(problem, AVX2, history=history(earlier)), 20))).isdisjoint(schedules(earlier))


def test_history_from_another_release_does_no_harm():
    knobs = Search(MATMUL, AVX2).propose().knobs
    stale = [({"gone": 3, "layout": "rows"}, 0.5), (dict.fromkeys(knobs, 999), 0.1), (dict.fromkeys(knobs, -1), None)]
    assert len(set(schedules(run(Search(MATMUL, AVX2, history=stale), 5)))) == 5


def test_it_finds_the_optimum_of_a_made_up_cost():
    space = Space(lambda chooser: write_schedule(MATMUL, AVX2, chooser))
    goal = {}
    for knob in sorted(space.point({}).knobs, key=lambda knob: -knob.weight):
        wanted = goal | {knob.name: 1}
        if len(goal) < 3 and wanted.items() <= space.point(wanted).ranks.items():
            goal = wanted
    assert len(goal) == 3

    def cost(candidate):
        wrong = sum(candidate.knobs.get(name) != rank for name, rank in goal.items())
        return 1 + wrong + sum(rank > 0 for name, rank in candidate.knobs.items() if name not in goal) / 100

    assert min(seconds for _, seconds in run(Search(MATMUL, AVX2), 120, cost)) < 2


def test_knobs_do_not_depend_on_names():
    names = {"S": "Y_", "Z": "S", "Y": "Packed", "i": "j", "j": "i", "k": "io"}
    source = example("dense_gelu.op")
    renamed = re.sub(r"\w+", lambda word: names.get(word[0], word[0]), source)
    problems = [problem_of(text, SIZES, ["W"]) for text in (source, renamed)]
    ours, theirs = [run(Search(problem, AVX2), 10, lambda c: 1 + sum(c.knobs.values()) % 3) for problem in problems]
    assert history(ours) == history(theirs)
    for one, other in zip(schedules(ours), schedules(theirs), strict=True):
        carried = translate_schedule(one, problems[0].operator, problems[1].operator)
        assert re.findall(r"\.\w+|\b\d+", carried) == re.findall(r"\.\w+|\b\d+", other)
