"""Keeping one kernel, and all that are bound from it, on the best artifacts known."""

import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Final

from loopwright._client.builder import Builder
from loopwright._client.connection import RequestError
from loopwright._client.feed import Feed
from loopwright._client.key import Key
from loopwright._client.process import log, warn
from loopwright._client.request import Body, Request
from loopwright._client.supply import Supply
from loopwright._client.traffic import MOST_HOT, Shape, Traffic
from loopwright_runtime.artifact import Artifact
from loopwright_runtime.errors import Error, TargetError
from loopwright_runtime.kernel import Family, Kernel, family_of, load
from loopwright_runtime.repertoire import Specialist

GLANCE_SECONDS: Final = 1.0
"""How long a caller waits for the service's answer, rather than build a kernel."""
SHORT_GLANCE_SECONDS: Final = 0.15
"""The same, when the cache has one that was built before."""


class Subscription:
    """It holds its kernels weakly, and ends with the last of them."""

    def __init__(
        self, supply: Supply, builder: Builder | None, request: Request, job: Body, *, upgrade: bool, hot_shapes: bool
    ) -> None:
        self.request = request
        self._supply = supply
        self._job = job
        self._upgrade = upgrade
        self._builder = builder
        # A server may ask for a kernel for each size that it meets. The service makes a few ranges of those.
        self._main = None if request.symbolic else Feed(supply, request, job, is_exact=not request.has_one_shape)
        self._hot: dict[Shape, Feed] = {}
        self._traffic = Traffic(time.monotonic()) if hot_shapes or request.has_one_shape else None
        self._hot_subject = "hot shapes", request.key.to_json()
        self._family: Callable[[], Family | None] = lambda: None
        self._swapped_to: object = None
        self._irreplaceable: str | None = None
        self._swapping = threading.Lock()

    def start(self, wait_seconds: float | None) -> Kernel:
        """The best kernel that can be had at once, or within the wait."""
        kernel = load(self._first_artifact(wait_seconds), self.request.key.spans)
        self._family = weakref.ref(family_of(kernel))
        self._note_running(kernel.artifact, [])
        if self._traffic and not self.request.has_one_shape:
            self._recall_hot_shapes()
            self._swap()
        return kernel

    @property
    def is_alive(self) -> bool:
        return self._family() is not None

    @property
    def hot_feeds(self) -> list[Feed]:
        return list(self._hot.values())

    @property
    def special_feeds(self) -> list[Feed]:
        """The hot ones with a winner of their own. One that covers all the sizes is for the main feed to choose."""
        return [
            feed
            for feed in self.hot_feeds
            if (artifact := feed.artifact) and not Key.of(artifact.manifest).covers(self.request.key)
        ]

    def update(self, *, retry: bool = False) -> tuple[bool, dict[Feed, Error]]:
        """Ask the service, and swap. Says if anything changed, and which feeds had trouble."""
        has_changed, troubles = self._choose_hot_shapes(), {}
        for feed in filter(None, (self._main, *self.hot_feeds)):
            try:
                feed.poll(retry=retry)
            except Error as error:
                troubles[feed] = error
                if isinstance(error, RequestError) and error.may_pass:
                    break  # The others would only wait as long.
        stand_in = self._stand_in_for_revoked()
        return (self._upgrade and self._swap(stand_in)) or has_changed, troubles

    def end(self) -> None:
        """Returns once no swap is under way. None follows."""
        with self._swapping:
            self._family = lambda: None

    def after_fork(self) -> None:
        self._swapping = threading.Lock()

    def _first_artifact(self, wait_seconds: float | None) -> Artifact:
        feed, builder = self._main, self._builder
        if feed is None:
            if builder is None:
                names = self.request.symbolic
                raise TargetError(
                    f"only a local build can leave {', '.join(names)} symbolic, and local builds are off; give a range,"
                    f" as in sizes={{{names[0]!r}: (1, 512)}}, or pass local_builds=True to lw.Client"
                )
            return builder.built_before(self.request) or builder.build(self.request)
        feed.recall()
        if feed.artifact:
            return feed.artifact
        built = builder.built_before(self.request) if builder else None
        if built is None:
            self.request.problem()  # A mistake is the caller's to hear of, whatever the service does.
        if builder is None:
            feed.wait(self._supply.connection.timeout if wait_seconds is None else wait_seconds)
            assert feed.artifact
            return feed.artifact
        if wait_seconds:
            feed.glance(GLANCE_SECONDS, wait_seconds)
        elif wait_seconds is None:
            feed.glance(SHORT_GLANCE_SECONDS if built else GLANCE_SECONDS)
        return feed.artifact or built or builder.build(self.request)

    def _recall_hot_shapes(self) -> None:
        note = self._supply.cache.note(self._hot_subject)
        for sizes in note[:MOST_HOT] if isinstance(note, list) else ():
            with suppress(TypeError, ValueError):
                shape = tuple(sorted((name, int(size)) for name, size in dict(sizes).items()))
                if self.request.key.covers(self.request.key.at(dict(shape))):
                    self._hot[shape] = self._feed_for(shape)

    def _choose_hot_shapes(self) -> bool:
        family, before = self._family(), self._hot
        if family is None or self._traffic is None:
            return False
        with self._swapping:
            self._traffic.add(family.take_counts(), time.monotonic())
            shapes = self._traffic.hot(before)
        if self._main and self.request.has_one_shape:
            if shapes:
                self._main.insist()
            return False
        if set(shapes) == before.keys():
            return False
        self._hot = {shape: before.get(shape) or self._feed_for(shape) for shape in shapes}
        self._supply.cache.keep_note(self._hot_subject, [dict(shape) for shape in shapes])
        return True

    def _feed_for(self, shape: Shape) -> Feed:
        # Some kernel serves it already, so its job comes after those that were asked for by name.
        job = self._job | {"priority": self._job["priority"] - 1}
        feed = Feed(self._supply, self.request.at(dict(shape)), job)
        feed.recall()
        return feed

    def _swap(self, stand_in: Artifact | None = None) -> bool:
        with self._swapping:
            if (family := self._family()) is None:
                return False
            main = (self._main and self._main.artifact) or stand_in or family.artifact
            special = [(artifact, feed.request.key.spans) for feed in self.special_feeds if (artifact := feed.artifact)]
            if _names(main.sha256, special) == self._swapped_to:
                return False
            family.swap(main, special)
            self._note_running(main.sha256, special)
        hashes = (artifact.sha256[:12] for artifact, _ in [(main, None), *special])
        log.info("%s now runs %s", self.request, ", ".join(hashes))
        return True

    def _note_running(self, sha256: str, special: Sequence[Specialist]) -> None:
        self._swapped_to = _names(sha256, special)
        if self._main:
            self._main.stand_in = sha256

    def _stand_in_for_revoked(self) -> Artifact | None:
        """What to run if the service has revoked the running artifact, and has no other."""
        feed, family = self._main, self._family()
        if feed is None or family is None or (running := family.artifact.sha256) not in feed.revoked:
            return None
        if self._upgrade and feed.artifact:
            return None
        if self._upgrade and self._builder and running != self._irreplaceable:
            if built := self._builder.build_unrevoked(self.request):
                return built
            self._irreplaceable = running
        cause = "for want of another" if self._upgrade else "since upgrade=False"
        warn(f"{self.request} still runs the revoked artifact {running[:12]}, {cause}")
        return None


def _names(sha256: str, special: Sequence[Specialist]) -> object:
    return sha256, {(artifact.sha256, *sizes.items()) for artifact, sizes in special}
