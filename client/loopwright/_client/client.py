"""The client's public methods."""

import math
import os
import time
import uuid
from collections.abc import Iterable, Iterator
from typing import Final, Self
from urllib.parse import quote

from loopwright._client.builder import Builder
from loopwright._client.connection import RequestError
from loopwright._client.feed import Feed
from loopwright._client.follower import Follower
from loopwright._client.key import Key
from loopwright._client.lock import Entry, Lock
from loopwright._client.pinning import Pinned
from loopwright._client.records import Job, Winner, job_from, winner_from
from loopwright._client.request import Body, Bounds, Request, Samples, Sizes, job_fields, key_fields, problem_fields
from loopwright._client.settings import RETRIES, TIMEOUT_SECONDS, named_url, open_supply
from loopwright._client.subscription import Subscription
from loopwright._client.supply import Pin, checked_hash, is_hash
from loopwright_runtime.errors import Error, ServiceError, TargetError, TuningError
from loopwright_runtime.host import resolve_target
from loopwright_runtime.kernel import Kernel
from loopwright_runtime.numerics import DEFAULT_NUMERICS

_FIRST_PAUSE_SECONDS: Final = 0.05
_LONGEST_PAUSE_SECONDS: Final = 1


class WaitTimeoutError(ServiceError, TimeoutError):
    """The job goes on."""


class Client:
    """A Loopwright service, and a disk cache of its kernels. Any number of threads may share one, and it survives fork.

    `url`, `token` and `public_key` default to LOOPWRIGHT_URL, LOOPWRIGHT_TOKEN and LOOPWRIGHT_PUBLIC_KEY. With a public
    key, only kernels signed with it are loaded. With a `lock` file, only those that it pins. Either turns local builds
    off, unless `local_builds` says otherwise. `timeout` is for one request and all its retries.
    """

    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        *,
        public_key: str | Iterable[str] | None = None,
        lock: str | os.PathLike[str] | None = None,
        local_builds: bool | None = None,
        cache: str | os.PathLike[str] | None = None,
        timeout: float = TIMEOUT_SECONDS,
        retries: int = RETRIES,
        poll_seconds: float = 10,
    ) -> None:
        for name, seconds in {"timeout": timeout, "poll_seconds": poll_seconds}.items():
            if not 0 < seconds < math.inf:
                raise ValueError(f"{name} must be a number of seconds above 0, not {seconds!r}")
        self._supply = supply = open_supply(url, token, public_key, cache, timeout, retries)
        self._connection = supply.connection
        may_build = (lock is None and not supply.public_keys) if local_builds is None else local_builds
        self._builder = Builder(supply) if may_build else None
        self._pinned = None
        if lock is not None:
            self._pinned = Pinned(Lock.read(lock), supply, self._builder, may_download=named_url(url) is not None)
        self._follower = Follower(poll_seconds)
        self._asked: dict[Key, tuple[Request, Body]] = {}

    @property
    def url(self) -> str:
        return self._connection.url

    def __repr__(self) -> str:
        return f"<Client of {self.url}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop following the service. Kernels go on working, as they are."""
        self._follower.clear()
        self._connection.close()

    def kernel(
        self,
        source: str,
        sizes: Sizes = None,
        target: str = "cpu",
        constant: Iterable[str] = (),
        *,
        threads: int | None = None,
        numerics: str = DEFAULT_NUMERICS,
        budget: float | str = 30,
        priority: int = 0,
        ranges: Bounds = None,
        wait: float | None = None,
        upgrade: bool = True,
        hot_shapes: bool = True,
    ) -> Kernel:
        """The best kernel known for this machine, at once: from the cache, from the service, or else built here.

        The service is asked to tune it, and with `upgrade` the kernel and all those bound from it then follow the
        service's winner. Where sizes are ranges or left out, `hot_shapes` asks for the shapes called most as well.
        `wait` is how many seconds to wait for the service's first kernel when the cache has none.
        """
        if target == "sim":
            raise TargetError('the service has no kernels for the target "sim"; use lw.build(..., target="sim")')
        fields, job = problem_fields(source, sizes, constant, numerics), job_fields(budget, priority, ranges)
        request = Request.read(fields, resolve_target(target, threads), self._supply.trusted_cache)
        if wait is not None:
            _check_seconds("wait", wait)
        if self._pinned:
            kernel = self._pinned.kernel(request, any_target=":" not in target, any_threads=threads is None)
        else:
            subscription = Subscription(
                self._supply, self._builder, request, job, upgrade=upgrade, hot_shapes=hot_shapes
            )
            kernel = subscription.start(wait)
            self._follower.add(subscription)
        if not request.symbolic:
            self._asked[request.key] = request, job
        return kernel

    def refresh(self) -> None:
        """Ask the service about every kernel now, not at its next turn, and swap before returning.

        One kernel's bad winner is raised only after the others have had their turn.
        """
        faults: list[Error] = []
        for subscription in self._follower.subscriptions:
            _, troubles = subscription.update(retry=True)
            for error in troubles.values():
                if isinstance(error, RequestError) and error.may_pass:
                    raise error
                faults.append(error)
        if faults:
            raise faults[0]

    def write_lock(self, path: str | os.PathLike[str]) -> None:
        """Pin the service's winner for every kernel that this client has given out, and for their tuned hot shapes.

        It waits for a kernel that has none yet. The file is replaced, and only if all went well.
        """
        feeds = [Feed(self._supply, request, job) for request, job in list(self._asked.values())]
        for feed in feeds:
            feed.wait(self._connection.timeout)
        for subscription in self._follower.subscriptions:
            for feed in subscription.hot_feeds:
                feed.poll(retry=True)
            feeds += subscription.special_feeds
        Lock(path, [Entry(feed.request.name, feed.request.key, feed.pin) for feed in feeds if feed.pin]).write()

    def submit(
        self,
        source: str,
        sizes: Sizes = None,
        target: str = "cpu",
        constant: Iterable[str] = (),
        *,
        threads: int | None = None,
        numerics: str = DEFAULT_NUMERICS,
        budget: float | str = 30,
        priority: int = 0,
        ranges: Bounds = None,
        inputs: Samples = None,
        sampler: str = "guided",
        seed: int | None = None,
        stop_early: bool = True,
    ) -> Job:
        """Queue a tuning job, or share an equal one that is live. "cpu" and "cuda" mean the workers' hardware."""
        body = key_fields(source, sizes, target, constant, threads, numerics)
        body |= job_fields(budget, priority, ranges, inputs)
        body |= {"sampler": sampler, "seed": seed, "stop_early": stop_early}
        headers = {"Idempotency-Key": str(uuid.uuid4())}
        return job_from(self._connection.send("POST", "/v1/jobs", body, headers=headers).json())

    def job(self, job: Job | str) -> Job:
        """A job as it is now, given its id or an earlier view of it."""
        return job_from(self._connection.send("GET", _path_of(job)).json())

    def jobs(self, *, state: str | None = None, operator: str | None = None) -> Iterator[Job]:
        """Newest first. Pages are fetched as they are needed."""
        return map(job_from, self._connection.pages("GET", "/v1/jobs", {"state": state, "operator": operator}))

    def wait(self, job: Job | str, timeout: float | None = None) -> Job:
        """The job once it has ended, in whatever state. After `timeout` seconds, raises `TimeoutError`.

        The service may be away meanwhile: until the `timeout`, or without one for as long as a request may take.
        """
        connection, pause = self._connection, _FIRST_PAUSE_SECONDS
        heard_at = time.monotonic()
        deadline = math.inf if timeout is None else heard_at + _check_seconds("timeout", timeout)
        while True:
            seconds = min(connection.timeout, max(deadline - time.monotonic(), _LONGEST_PAUSE_SECONDS))
            try:
                job = job_from(connection.send("GET", _path_of(job), seconds=seconds, retry=False).json())
            except RequestError as error:
                if not error.may_pass or (timeout is None and time.monotonic() - heard_at >= connection.timeout):
                    raise
                cause, pause = str(error), max(pause, error.retry_after)
            else:
                if job.done:
                    return job
                cause, heard_at = job.waiting or f"it is {job.state}", time.monotonic()
            if (left := deadline - time.monotonic()) <= 0:
                raise WaitTimeoutError(f"the job {_id_of(job)} has not ended after {timeout:g} s: {cause}")
            time.sleep(min(pause, left))
            pause = min(pause * 2, _LONGEST_PAUSE_SECONDS)

    def cancel(self, job: Job | str) -> Job:
        """Stop a job. It keeps its best kernel so far."""
        return job_from(self._connection.send("POST", f"{_path_of(job)}/cancel").json())

    def fetch(self, what: Job | Winner | str) -> Kernel:
        """The kernel of a job, a winner, a job's id or a hash. It never changes, and may be another machine's."""
        if isinstance(what, str) and is_hash(what):
            sha256 = checked_hash(what)
        elif isinstance(what, Winner):
            sha256 = checked_hash(what.artifact)
        else:
            job = what if isinstance(what, Job) and what.done else self.job(what)
            if job.artifact is None:
                raise TuningError(f"the job {job.id} has no kernel: {job.error or job.waiting or f'it is {job.state}'}")
            sha256 = checked_hash(job.artifact)
        # The service comes first, since only it knows of a revocation.
        try:
            artifact = self._supply.download(Pin(sha256), None)
        except RequestError as error:
            is_stored = error.may_pass and self._supply.trusted_cache
            if not (is_stored and (stored := self._supply.stored(Pin(sha256), None))):
                raise
            return Kernel(stored)
        self._supply.cache.keep(artifact)
        return Kernel(artifact)

    def resolve(
        self,
        source: str,
        sizes: Sizes = None,
        target: str = "cpu",
        constant: Iterable[str] = (),
        *,
        threads: int | None = None,
        numerics: str = DEFAULT_NUMERICS,
    ) -> Winner | None:
        """What the service serves for a key, if anything. This queues no job."""
        body = key_fields(source, sizes, target, constant, threads, numerics) | {"queue": False}
        try:
            return winner_from(self._connection.send("POST", "/v1/kernels/resolve", body).json())
        except RequestError as error:
            if error.status != 404:
                raise
            return None

    def history(
        self,
        source: str,
        sizes: Sizes = None,
        target: str = "cpu",
        constant: Iterable[str] = (),
        *,
        threads: int | None = None,
        numerics: str = DEFAULT_NUMERICS,
    ) -> list[Winner]:
        """Every winner that a key has had, newest first."""
        body = key_fields(source, sizes, target, constant, threads, numerics)
        return [winner_from(item) for item in self._connection.pages("POST", "/v1/kernels/history", body)]

    def rollback(
        self,
        source: str,
        sizes: Sizes = None,
        target: str = "cpu",
        constant: Iterable[str] = (),
        *,
        threads: int | None = None,
        numerics: str = DEFAULT_NUMERICS,
        artifact: str | None = None,
    ) -> Winner:
        """Serve an earlier winner of a key, by default the one before, and hold it until `release`."""
        body = key_fields(source, sizes, target, constant, threads, numerics)
        if artifact is not None:
            body["artifact"] = checked_hash(artifact)
        answer = self._connection.send("POST", "/v1/kernels/rollback", body, is_repeatable=artifact is not None)
        return winner_from(answer.json())

    def release(
        self,
        source: str,
        sizes: Sizes = None,
        target: str = "cpu",
        constant: Iterable[str] = (),
        *,
        threads: int | None = None,
        numerics: str = DEFAULT_NUMERICS,
    ) -> Winner:
        """End a key's hold, so that a faster kernel may replace its winner again."""
        body = key_fields(source, sizes, target, constant, threads, numerics)
        return winner_from(self._connection.send("POST", "/v1/kernels/release", body).json())

    def revoke(self, artifact: str | None = None, *, compiler_version: str | None = None, reason: str) -> None:
        """Never again serve an artifact, or any that a version of the compiler built. This cannot be undone."""
        if (artifact is None) == (compiler_version is None):
            raise TypeError("give exactly one of artifact and compiler_version")
        body = {"artifact": artifact and checked_hash(artifact), "compiler_version": compiler_version, "reason": reason}
        self._connection.send("POST", "/v1/revocations", body)


def _check_seconds(name: str, seconds: float) -> float:
    if not seconds >= 0:
        raise ValueError(f"{name} must be a number of seconds of at least 0, not {seconds!r}")
    return seconds


def _id_of(job: Job | str) -> str:
    if isinstance(job, Job):
        return job.id
    if not isinstance(job, str):
        raise TypeError(f"give an lw.Job or a job's id, not {type(job).__name__}")
    if not job.strip(". \t\r\n"):
        raise ValueError(f"{job!r} is not a job's id")
    return job.strip()


def _path_of(job: Job | str) -> str:
    return f"/v1/jobs/{quote(_id_of(job), safe='')}"
