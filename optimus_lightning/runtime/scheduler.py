"""Turns the batches of a balance group into this rank's program, together with the group's other ranks."""

import pickle
import subprocess
import sys
import threading
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from math import ceil
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import torch

from optimus_lightning.distributed.groups import Groups
from optimus_lightning.distributed.transport import Transport
from optimus_lightning.errors import OptimusError
from optimus_lightning.planner.choice import Choice, Request
from optimus_lightning.planner.costs import CostModel
from optimus_lightning.planner.workload import ModuleShape
from optimus_lightning.schedule.graph import BatchSize, Graph, Schedule
from optimus_lightning.schedule.lowering import Program, lower
from optimus_lightning.schedule.policies.recompute import ROUNDING, least, peak
from optimus_lightning.schedule.preset import Preset
from optimus_lightning.schedule.presets.dip import Segment
from optimus_lightning.schedule.selection import best, propose, select_schedule
from optimus_lightning.schedule.simulator import Simulation
from optimus_lightning.schedule.validator import validate

# The package's own __init__ would import Lightning, which takes seconds and hundreds of megabytes.
_PROGRAM = """
import sys, types
sys.modules["optimus_lightning"] = package = types.ModuleType("optimus_lightning")
package.__path__ = [sys.argv[1]]
from optimus_lightning.schedule.search import serve
serve()
"""
_FIRST, _EVERY = 3, 64  # the schedules that are validated
_REMATCH, _KEPT = 32, 8  # rounds
_SEARCH_SHARE, _SHORTEST_SEARCH = 0.9, 0.01  # of the step, and in seconds


class Searcher:
    """Runs DIP's search on idle CPU time. No method waits for its process, which may be slow or have died."""

    def __init__(self) -> None:
        command = [sys.executable, "-I", "-c", _PROGRAM, str(Path(__file__).parents[1])]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._jobs: SimpleQueue[bytes | None] = SimpleQueue()
        self._job = 0
        self._found: tuple[int, list[Segment]] = (0, [])
        for target in (self._write, self._read):
            threading.Thread(target=target, daemon=True).start()

    def start(self, graph: Graph, seed: int, seconds: float) -> None:
        """Search for at most this long. It ends the search before."""
        self._job += 1
        if self._jobs.empty() and self._process.poll() is None:
            self._jobs.put(pickle.dumps((self._job, graph, seed, seconds), pickle.HIGHEST_PROTOCOL))

    def take(self) -> list[Segment]:
        """The best ranking of the latest search so far. It is given once."""
        job, ranking = self._found
        self._job += 1
        return ranking if job == self._job - 1 else []

    def close(self) -> None:
        self._jobs.put(None)
        self._process.kill()
        self._process.wait()

    def _write(self) -> None:
        pipe: Any = self._process.stdin
        with suppress(OSError), pipe:
            while (job := self._jobs.get()) is not None:
                pipe.write(job)
                pipe.flush()

    def _read(self) -> None:
        pipe: Any = self._process.stdout
        with suppress(OSError, EOFError, pickle.UnpicklingError), pipe:
            while True:
                self._found = pickle.load(pipe)


class Scheduler:
    """Builds each round's task graph, selects its schedule, and lowers that to this rank's program."""

    def __init__(
        self, choice: Choice, request: Request, shapes: Mapping[str, ModuleShape], groups: Groups, transport: Transport
    ) -> None:
        self._choice, self._request, self._shapes, self._groups = choice, request, shapes, groups
        self._transport, self._placement, self.presets = transport, choice.placement, choice.presets
        self._searcher: Searcher | None = None
        self._rounds = self._planned = 0
        self._kept: dict[Hashable, tuple[int, tuple[Simulation, Program]]] = {}  # with the round in which each expires
        self._won: dict[str, int] = {}  # for each preset, the last round in which its schedule ran
        self._largest: dict[str, float] = {}

    @property
    def searches(self) -> bool:
        """Whether it has a use for the next window's sizes. What a search finds in time differs from run to run."""
        return self.presets[0].searches and not torch.are_deterministic_algorithms_enabled()

    def count_microbatches(self, costs: CostModel, encoder: str, llm_tokens: int, tokens: float) -> int:
        """Into how many microbatches to divide an encoder call."""
        largest = tokens
        if not torch.are_deterministic_algorithms_enabled():  # or a resumed run would divide its calls otherwise
            largest = self._largest[encoder] = max(tokens, self._largest.get(encoder, 0.0))
        return self._choice.count_microbatches(self._shapes, costs, encoder, llm_tokens, tokens, largest)

    def plan(self, sizes: Sequence[BatchSize], costs: CostModel) -> tuple[Simulation, Program]:
        """A schedule serves again for the same sizes. It is kept the longer, the longer the costs have settled."""
        self._rounds += 1
        self._kept = {key: kept for key, kept in self._kept.items() if self._rounds < kept[0]}
        if self._request.memory_limit is not None or self.searches:  # these go by the latest footprints and rankings
            return self._plan(sizes, costs)
        if (key := (costs, *sizes)) not in self._kept:
            self._kept[key] = self._rounds + min(_KEPT, self._rounds - _FIRST), self._plan(sizes, costs)
        return self._kept[key][1]

    def _plan(self, sizes: Sequence[BatchSize], costs: CostModel) -> tuple[Simulation, Program]:
        graph = self._graph(sizes, costs)
        ranking = self._searcher.take() if self._searcher is not None and torch.is_grad_enabled() else ()
        own = propose(graph, self._presets_to_ask(graph), self._groups.balance_rank, ranking)
        proposals = self._transport.exchange(own, "offer its schedules", lambda lists: [best(lists)])
        simulation, checked = select_schedule(graph, proposals), self._planned < _FIRST or self._planned % _EVERY == 0
        self._won[best(proposals)[0].preset] = self._planned
        self._planned += 1
        programs = lower(simulation, None if checked else self._groups.balance_rank)
        if checked:
            validate(graph, programs)
        return simulation, programs[self._groups.balance_rank]

    def idle(self, costs: CostModel) -> Simulation:
        """That of a step in which no call has travelled."""
        graph = self._graph([], costs)
        return Simulation(graph, Schedule([[] for _ in range(graph.stages)]))

    def foresee(self, sizes: Sequence[BatchSize], costs: CostModel, seconds: float) -> None:
        """Search for the next step, whose sizes are only a guess, during this one of about ``seconds``."""
        if not sizes:
            return
        graph = self._graph(sizes, costs)
        if graph.tasks and graph.even_load():
            self._searcher = self._searcher or Searcher()
            seed = self._planned * len(self._groups.balance_ranks) + self._groups.balance_rank
            self._searcher.start(graph, seed, max(_SHORTEST_SEARCH, _SEARCH_SHARE * seconds))

    def check_memory(self, simulation: Simulation) -> None:
        """Refuse a limit that the step cannot meet, by the footprints as they are now."""
        graph = simulation.graph
        if graph.limit is None or not graph.costs.footprints:
            return
        if not graph.limit:
            graph = Graph(self._placement, graph.batches, graph.costs, graph.overlaps)
        needed = max(least(graph), peak(graph, simulation.schedule) / ROUNDING)
        if needed > (limit := self._request.memory_limit or 0):
            raise OptimusError(
                f"No schedule keeps this step's activations within memory_limit={limit:.0f} bytes. The least that "
                f"would do is memory_limit={ceil(needed)}. Raise it, or lower the loader's batch size."
            )

    def close(self) -> None:
        if self._searcher is not None:
            self._searcher.close()
        self._searcher = None

    def _presets_to_ask(self, graph: Graph) -> Sequence[Preset]:
        """Every rank waits for the slowest preset, so one that keeps losing is asked only now and then."""
        if graph.limit == 0:  # the other presets ignore the memory limit
            return self.presets[:1]
        if self._planned < _FIRST or self._planned % _REMATCH == 0 or torch.are_deterministic_algorithms_enabled():
            return self.presets
        recent = (one for one in self.presets[1:] if self._planned - self._won.get(one.name, -_REMATCH) < _REMATCH)
        return (self.presets[0], *recent)

    def _graph(self, sizes: Sequence[BatchSize], costs: CostModel) -> Graph:
        request, training = self._request, torch.is_grad_enabled()
        limit = request.memory_limit if training else None
        if limit is not None and not costs.footprints:
            limit = 0.0  # the leanest schedule measures the tasks
        return Graph(self._placement, sizes, costs, request.overlaps if training else ("pp",), limit)
