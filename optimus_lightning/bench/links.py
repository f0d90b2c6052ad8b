"""Links made slow: a collective takes a latency plus its bytes over a bandwidth, and spends them asleep."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from optimus_lightning.parallel.collectives import Team


class Link(NamedTuple):
    """One rank's connection to the other lanes of its stage (tp), or to other stages and replicas (dp)."""

    latency_ms: float
    megabytes_per_second: float

    def seconds(self, size: float) -> float:
        return self.latency_ms / 1e3 + size / (self.megabytes_per_second * 1e6)


class _Transfer:
    """The real collective ends when its last member has joined. The paced one starts then, if the link is free."""

    def __init__(self, work: Any, seconds: float, ahead: "_Transfer | None") -> None:
        self._work, self._seconds, self._ahead = work, seconds, ahead
        self._joined: list[float] = []
        self._end: float | None = None
        with suppress(RuntimeError):  # not every collective has a future
            work.get_future().add_done_callback(lambda _, joined=self._joined: joined.append(time.perf_counter()))

    def end(self) -> float:
        if self._end is None:
            free = 0.0 if self._ahead is None else self._ahead.end()
            self._work.wait()
            self._end = max(min(self._joined, default=time.perf_counter()), free) + self._seconds
            self._work = self._ahead = None
        return self._end

    def wait(self) -> None:
        time.sleep(max(0.0, self.end() - time.perf_counter()))


class PacedLinks:
    """Each link carries one collective at a time. `busy` adds up their seconds."""

    def __init__(self, links: Mapping[str, Link]) -> None:
        self._links = links
        self._latest: dict[str, _Transfer] = {}
        self.busy = dict.fromkeys(links, 0.0)

    @contextmanager
    def installed(self) -> Iterator[None]:
        Team.link = self._carry
        try:
            yield
        finally:
            Team.link = None

    def _carry(self, team: Team, work: Any, size: int) -> Any:
        """As on a cluster, the lanes of a stage exchange their shares, and each takes only its own to other stages."""
        near, stages = team.neighbours, team.size // team.neighbours
        sizes = {"tp": size * (1 - 1 / near), "dp": size / near * (1 - 1 / stages)}
        times = {name: link.seconds(sizes[name]) for name, link in self._links.items() if sizes[name]}
        if not times:
            return work
        for name, seconds in times.items():
            self.busy[name] += seconds
        queue = "dp" if stages > 1 else "tp"
        self._latest[queue] = _Transfer(work, sum(times.values()), self._latest.get(queue))
        return self._latest[queue]
