"""Keeping one kernel, and all that are bound from it, on the best artifacts known."""

import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Final

from loopwright._client.feed import Feed
from loopwright._client.key import Key
from loopwright._client.process import log, warn
from loopwright._client.request import Body, Request
from loopwright._client.supply import Supply
from loopwright._client.traffic import MOST_HOT, Shape, Traffic
from loopwright_runtime.artifact import Artifact
from loopwright_runtime.errors import TargetError
from loopwright_runtime.kernel import Family, Kernel, family_of, load

GLANCE_SECONDS: Final = 1.0
"""How long a caller waits for the service's answer, rather than build a kernel."""
SHORT_GLANCE_SECONDS: Final = 0.15
"""The same, when the cache has one that was built before."""


class Subscription:
    """It holds its kernels weakly, and ends with the last of them."""

    def __init__(
        self, supply: Supply, request: Request, job: Body, *, upgrade: bool, hot_shapes: bool, local_builds: bool
    ) -> None:
        self.request = request
        self._supply = supply
        self._job = job
        self._upgrade = upgrade
        self._local_builds = local_builds
        self._main = None if request.symbolic else Feed(supply, request, job)
        self._hot: dict[Shape, Feed] = {}
        self._traffic = Traffic(time.monotonic()) if hot_shapes and not request.has_one_shape else None
        self._hot_subject = "hot shapes", request.key.to_json()
        self._family: Callable[[], Family | None] = lambda: None
        self._swapped_to: tuple[str, ...] = ()
        self._swapping = threading.Lock()

    def start(self, wait_seconds: float | None) -> Kernel:
        """The best kernel that can be had at once, or within the wait."""
        kernel = load(self._first_artifact(wait_seconds), self.request.key.spans)
        self._family = weakref.ref(family_of(kernel))
        self._swapped_to = (kernel.artifact,)
        if self._traffic:
            self._recall_hot_shapes()
            self._swap()
        return kernel

    @property
    def is_alive(self) -> bool:
        return self._family() is not None

    @property
    def hot_feeds(self) -> list[Feed]:
        return list(self._hot.values())

    def update(self, *, strictly: bool = False) -> bool:
        """Ask the service, and swap. Says if anything changed. Trouble with the service is raised only `strictly`."""
        has_changed = self._choose_hot_shapes()
        for feed in filter(None, (self._main, *self.hot_feeds)):
            if strictly:
                feed.poll(retry=True)
            else:
                feed.poll_or_warn()
        return (self._upgrade and self._swap(self._stand_in_for_revoked())) or has_changed

    def end(self) -> None:
        """Returns once no swap is under way. None follows."""
        with self._swapping:
            self._family = lambda: None

    def after_fork(self) -> None:
        self._swapping = threading.Lock()

    def _first_artifact(self, wait_seconds: float | None) -> Artifact:
        feed, supply = self._main, self._supply
        if feed is None:
            if not self._local_builds:
                names = self.request.symbolic
                raise TargetError(
                    f"only a local build can leave {', '.join(names)} symbolic, and local builds are off; give a range,"
                    f" as in sizes={{{names[0]!r}: (1, 512)}}, or pass local_builds=True to lw.Client"
                )
            return supply.built_before(self.request) or supply.build(self.request)
        feed.recall()
        if feed.artifact:
            return feed.artifact
        built = supply.built_before(self.request) if self._local_builds else None
        if built is None:
            self.request.problem()  # A mistake is the caller's to hear of, whatever the service does.
        if not self._local_builds:
            feed.wait(supply.connection.timeout if wait_seconds is None else wait_seconds)
            assert feed.artifact
            return feed.artifact
        if wait_seconds:
            feed.glance(GLANCE_SECONDS, wait_seconds)
        elif wait_seconds is None:
            feed.glance(SHORT_GLANCE_SECONDS if built else GLANCE_SECONDS)
        return feed.artifact or built or supply.build(self.request)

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
            others = {feed.artifact.sha256: feed.artifact for feed in self.hot_feeds if feed.artifact}
            others.pop(main.sha256, None)
            exact = sorted(others.values(), key=lambda artifact: (Key.of(artifact.manifest).shapes, artifact.sha256))
            wanted = tuple(artifact.sha256 for artifact in (main, *exact))
            if wanted == self._swapped_to:
                return False
            family.swap(main, exact)
            self._swapped_to = wanted
        log.info("%s now runs %s", self.request, ", ".join(sha256[:12] for sha256 in wanted))
        return True

    def _stand_in_for_revoked(self) -> Artifact | None:
        """What to run if the service has revoked the running artifact, and has no other."""
        feed, family = self._main, self._family()
        if feed is None or family is None or feed.artifact or family.artifact.sha256 not in feed.revoked:
            return None
        if self._local_builds:
            # Builds are reproducible, so the default schedule may give the very artifact that was revoked.
            for plain_loops in (False, True):
                built = self._supply.build(self.request, plain_loops=plain_loops)
                if built.sha256 not in feed.revoked and not self._supply.is_revoked(built.sha256):
                    return built
                feed.revoked.add(built.sha256)
        warn(f"{self.request} still runs the revoked artifact {family.artifact.sha256[:12]}, for want of another")
        return None
