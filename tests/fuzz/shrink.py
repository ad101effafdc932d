"""Makes a failing case smaller for as long as it fails for the same cause."""

import ast
import re
import time
from dataclasses import replace
from itertools import islice

_WORD = re.compile(r"[A-Za-z_]\w*")


def shrink(outcome, check, seconds=40):
    """The outcome of the smallest such case found in the time."""
    deadline, tried = time.monotonic() + seconds, set()
    while True:
        before = outcome
        for candidates in (_plainer, _fewer_steps, _fewer_results, _fewer_terms, _smaller_sizes, _smaller_factors):
            place = 0
            while case := next(islice(candidates(outcome.case), place, None), None):
                if time.monotonic() > deadline:
                    return outcome
                if (key := str(case)) not in tried:
                    tried.add(key)
                    other = check(case)
                    if other.failure and other.failure.cause == outcome.failure.cause:
                        outcome = other
                        continue
                place += 1
        if outcome is before:
            return outcome


def _plainer(case):
    if case.tuner_seed is not None:
        yield replace(case, tuner_seed=None)
    if case.emulated:
        yield replace(case, emulated=False)
    elif case.gpu:
        yield replace(case, gpu=False, isa="cpu")
    for name in case.spans:
        yield replace(case, spans={other: span for other, span in case.spans.items() if other != name})
    for field in ("symbolic", "constant"):
        for name in getattr(case, field):
            yield replace(case, **{field: tuple(other for other in getattr(case, field) if other != name)})


def without_steps(lines, names):
    """The steps that use none of these names, nor any that such a step gives."""
    names, kept = set(names), []
    for line in lines:
        given, _, call = line.rpartition(" = ")
        if any(word in names or word.rpartition("_")[0] in names for word in _WORD.findall(call)):
            names.update(_WORD.findall(given))
        else:
            kept.append(line)
    return kept


def _fewer_steps(case):
    lines = case.schedule.splitlines(keepends=True) if case.tuner_seed is None else []
    if lines:
        yield replace(case, schedule="")
    for place in reversed(range(len(lines))):
        given, _, call = lines[place].rpartition(" = ")
        names, later = _WORD.findall(given), lines[place + 1 :]
        yield replace(case, schedule="".join(lines[:place] + without_steps(later, names)))
        # Or later steps use what this one started from: the stage, or a loop.
        stage, _, *arguments = _WORD.findall(call)
        for name in names:
            for original in [stage, *arguments[:2]]:
                renamed = [re.sub(rf"\b{name}\b", original, line) for line in later]
                yield replace(case, schedule="".join(lines[:place] + without_steps(renamed, names)))


def _smaller_factors(case):
    for match in re.finditer(r"\b\d+\b", case.schedule if case.tuner_seed is None else ""):
        for number in _below(int(match[0]), 2):
            yield replace(case, schedule=f"{case.schedule[: match.start()]}{number}{case.schedule[match.end() :]}")


def _smaller_sizes(case):
    for name, size in case.sizes.items():
        for number in _below(size, 1):
            yield replace(case, sizes={**case.sizes, name: number})


def _below(number, least):
    return sorted(smaller for smaller in {least, 2, number // 2, number - 1} if least <= smaller < number)


def _fewer_results(case):
    function = ast.parse(case.operator).body[0]
    count = len(function.returns.elts) if isinstance(function.returns, ast.Tuple) else 0
    for place in range(count):
        function = ast.parse(case.operator).body[0]
        results = function.body[-1]
        del function.returns.elts[place], results.value.elts[place]
        if count == 2:
            function.returns, results.value = function.returns.elts[0], results.value.elts[0]
        yield _pruned(case, function)


def _fewer_terms(case):
    """Each expression in turn, the last stage's first, gives way to one of its operands or to 1."""
    function = ast.parse(case.operator).body[0]
    for statement in reversed(function.body[:-1]):
        for holder, key, node in _places(statement, ["value"]):
            for smaller in _replacements(node):
                holder[key] = smaller
                candidate = _pruned(case, function)
                holder[key] = node
                yield candidate


def _places(node, fields):
    """Each part of a tree, outermost first, as `holder[key]`."""
    for field in fields:
        value = getattr(node, field)
        places = [(value, place) for place in range(len(value))] if isinstance(value, list) else [(vars(node), field)]
        for holder, key in places:
            if isinstance(child := holder[key], ast.expr | ast.comprehension | ast.keyword):
                yield holder, key, child
                if not isinstance(child, ast.Lambda):
                    yield from _places(child, child._fields)


def _replacements(node):
    one = ast.Constant(1)
    match node:
        case ast.BinOp(left, _, right) | ast.IfExp(_, left, right) | ast.BoolOp(_, [left, *_, right]):
            return [one, left, right]
        case ast.UnaryOp(_, operand):
            return [operand]
        case ast.Call(ast.Name("range"), [_, stop, *_]):
            return [ast.Call(node.func, [stop], [])]
        case ast.Call(ast.Name("range")):
            return []
        case ast.Call(ast.Name("reduce"), [_, _, generator]):
            return [one, ast.Call(ast.Name("sum"), [generator], [])] + [ast.Call(node.func, node.args, [])] * len(
                node.keywords
            )
        case ast.Call(_, arguments):
            return [one, *[argument for argument in arguments if not isinstance(argument, ast.GeneratorExp)]]
        case ast.comprehension(target, iterable, [_, *_]):
            return [ast.comprehension(target, iterable, [], 0)]
        case ast.GeneratorExp(term, clauses) if len(clauses) > 1:
            return [ast.GeneratorExp(term, clauses[:n] + clauses[n + 1 :]) for n in range(len(clauses))]
        case ast.Subscript():
            return [one]
    return []


def _names(*nodes):
    return {part.id for node in nodes for part in ast.walk(node) if isinstance(part, ast.Name)}


def _pruned(case, function):
    """The case with this operator, less the stages, parameters and steps that nothing needs any more."""
    body = [function.body[-1]]
    needed, gone = _names(body[0], function.returns), set()
    for statement in reversed(function.body[:-1]):
        target = statement.targets[0]
        values = target.elts if isinstance(target, ast.Tuple) else [target]
        defined = _names(*[value.value if isinstance(value, ast.Subscript) else value for value in values])
        if needed & defined:
            body.insert(0, statement)
            needed |= _names(statement.value)
        else:
            gone |= defined
    needed |= _names(*[parameter.annotation for parameter in function.args.args if parameter.arg in needed])
    gone |= {parameter.arg for parameter in function.args.args} - needed
    parameters = ", ".join(ast.unparse(parameter) for parameter in function.args.args if parameter.arg in needed)
    lines = [f"def {function.name}({parameters}) -> {ast.unparse(function.returns)}:", *map(ast.unparse, body)]
    return replace(
        case,
        operator="\n    ".join(lines) + "\n",
        schedule="".join(without_steps(case.schedule.splitlines(keepends=True), gone)),
        sizes={name: size for name, size in case.sizes.items() if name in needed},
        ranges={name: span for name, span in case.ranges.items() if name in needed},
        symbolic=tuple(name for name in case.symbolic if name in needed),
        spans={name: span for name, span in case.spans.items() if name in needed},
        constant=tuple(name for name in case.constant if name in needed),
    )
