"""The public surface, one promise to a line. To accept additions: python -m tests.release.surface"""

import inspect
from pathlib import Path

import loopwright as lw
from loopwright_service import create_app
from tests.client.support import commands

PROMISED = Path(__file__).with_name("surface.txt")


def parameters(name, function):
    yield f"{name}()"
    listed = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    for place, each in enumerate(listed):
        stars = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "")
        default = "" if each.default is each.empty else f"={each.default!r}"
        position = f" at {place}" if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD) else ""
        yield f"{name}({stars}{each.name}{default}){position}"


def python():
    from loopwright import torch as lw_torch  # Only this needs PyTorch.

    for module in lw, lw_torch:
        for short in module.__all__:
            name, thing = f"{module.__name__}.{short}", getattr(module, short)
            if inspect.isfunction(thing):
                yield from parameters(name, thing)
            elif inspect.isclass(thing):
                yield from members(name, thing)
            else:
                yield name


def members(name, kind):
    yield name
    yield from (f"{name} is a {base.__name__}" for base in kind.__mro__[1:] if issubclass(base, Exception))
    if kind is lw.Client:  # Users make none of the others.
        yield from parameters(name, kind)
    own = {*dir(kind), *getattr(kind, "__dataclass_fields__", ())} - {*dir(Exception)}
    for member in [each for each in own if not each.startswith("_")]:
        thing = getattr(kind, member, None)
        yield from parameters(f"{name}.{member}", thing) if inspect.isfunction(thing) else [f"{name}.{member}"]


def flags():
    for name, command in commands().items():
        yield f"loopwright {name}"
        spellings = [each for flag in command.params for each in (*flag.opts, *flag.secondary_opts)]
        yield from (f"loopwright {name} {each}" for each in spellings if each.startswith("-"))


def routes():
    schema = create_app(None).openapi()
    for path, methods in schema["paths"].items():
        for method, route in methods.items():
            yield f"{method.upper()} {path}"
            named = [each for each in route.get("parameters", ()) if each["in"] != "path"]
            yield from (f"{method.upper()} {path} {each['in']} {each['name']}" for each in named)
    for name, body in schema["components"]["schemas"].items():
        yield from (f"JSON {name}.{field}" for field in body.get("properties", ()))


def surface():
    return {*python(), *flags(), *routes()}


if __name__ == "__main__":
    kept = PROMISED.read_text().splitlines() if PROMISED.exists() else []
    PROMISED.write_text("".join(f"{line}\n" for line in sorted({*kept, *surface()})))
