"""`loopwright library`."""

import json

from loopwright._cli.failures import UsageError
from loopwright_runtime import library
from loopwright_runtime.errors import OperatorError


def list_all(*, as_json: bool) -> None:
    if as_json:
        print(json.dumps({"items": [_describe(name) for name in library.names()]}, indent=2))
        return
    width = max(map(len, library.names()))
    for name in library.names():
        print(f"{library.PREFIX}{name:<{width}}  {library.summary(name)}")


def show(given: str, *, as_json: bool) -> None:
    name = library.name_in(given) or given.strip()
    try:
        source = library.source(name)
    except OperatorError as error:
        raise UsageError(error.cause) from None
    print(json.dumps(_describe(name), indent=2) if as_json else source.rstrip())


def _describe(name: str) -> dict[str, str]:
    return {"name": name, "summary": library.summary(name), "source": library.source(name)}
