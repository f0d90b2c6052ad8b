"""Turns the batches of a balance group into this rank's program, together with the group's other ranks."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from math import ceil

import torch

from optimus_lightning.distributed.groups import Groups
from optimus_lightning.distributed.transport import Transport
from optimus_lightning.errors import OptimusError
from optimus_lightning.planner.choice import Choice, Request
from optimus_lightning.planner.costs import CostModel
from optimus_lightning.planner.workload import ModuleShape
from optimus_lightning.schedule.ahead import Planned, plan_ahead
from optimus_lightning.schedule.background import Background
from optimus_lightning.schedule.graph import BatchSize, Graph, Schedule
from optimus_lightning.schedule.lowering import Program
from optimus_lightning.schedule.policies.recompute import ROUNDING, least, peak
from optimus_lightning.schedule.preset import Preset
from optimus_lightning.schedule.search import better_rankings
from optimus_lightning.schedule.selection import best, propose
from optimus_lightning.schedule.simulator import Simulation

_FIRST, _EVERY = 3, 64  # the schedules that are validated
_REMATCH, _KEPT = 32, 8  # rounds
_SEARCH_SHARE, _SHORTEST_SEARCH = 0.9, 0.01  # of the step, and in seconds


class Scheduler:
    """Builds each round's task graph, selects its schedule, and lowers that to this rank's program."""

    def __init__(
        self, choice: Choice, request: Request, shapes: Mapping[str, ModuleShape], groups: Groups, transport: Transport
    ) -> None:
        self._choice, self._request, self._shapes, self._groups = choice, request, shapes, groups
        self._transport, self._placement, self.presets = transport, choice.placement, choice.presets
        self._background: Background | None = None
        self._ahead: Planned | None = None
        self._rounds = self._planned = 0
        self._kept: dict[Hashable, tuple[int, tuple[Simulation, Program]]] = {}  # with the round in which each expires
        self._won: dict[str, int] = {}  # for each preset, the last round in which its schedule ran
        self._largest: dict[str, float] = {}

    @property
    def searches(self) -> bool:
        """What a search finds in time differs from run to run."""
        return self.presets[0].searches and not torch.are_deterministic_algorithms_enabled()

    @property
    def plans_ahead(self) -> bool:
        """Without a pipeline, planning is too quick for that to pay."""
        return self._placement.grid.pp > 1 and not torch.are_deterministic_algorithms_enabled()

    def count_microbatches(self, costs: CostModel, encoder: str, llm_tokens: int, tokens: float) -> int:
        """Into how many microbatches to divide an encoder call."""
        largest = tokens
        if not torch.are_deterministic_algorithms_enabled():  # or a resumed run would divide its calls otherwise
            largest = self._largest[encoder] = max(tokens, self._largest.get(encoder, 0.0))
        return self._choice.count_microbatches(self._shapes, costs, encoder, llm_tokens, tokens, largest)

    def offer(self, costs: CostModel) -> int | None:
        """The checksum of the plan that was made ahead for this round, if it is ready."""
        self._ahead = None
        if self._background is None or self.searches or not torch.is_grad_enabled():
            return None
        if (found := self._background.take()) is None or found[0].simulation.graph.costs.footprints != costs.footprints:
            return None
        self._ahead, checksum = found
        found[0].simulation.graph.costs = costs
        return checksum

    def plan(
        self, sizes: Sequence[BatchSize], costs: CostModel, offers: Sequence[int | None]
    ) -> tuple[Simulation, Program]:
        """A schedule serves again for the same sizes. It is kept the longer, the longer the costs have settled."""
        self._rounds += 1
        self._kept = {key: kept for key, kept in self._kept.items() if self._rounds < kept[0]}
        if (key := (costs, *sizes)) in self._kept:
            return self._kept[key][1]
        if (planned := self._ahead) is None or len(set(offers)) > 1 or not planned.serves(sizes):
            planned = self._plan(sizes, costs)
        self._won[planned.preset] = self._planned
        self._planned += 1
        if self._request.memory_limit is None and not self.searches:  # these go by the latest footprints and rankings
            self._kept[key] = self._rounds + min(_KEPT, self._rounds - _FIRST), planned[1:]
        return planned[1:]

    def _plan(self, sizes: Sequence[BatchSize], costs: CostModel) -> Planned:
        graph, rank = self._graph(sizes, costs)(), self._groups.balance_rank
        ranking = self._background.take() if self._background and self.searches and torch.is_grad_enabled() else ()
        own = propose(graph, self._presets_to_ask(costs), rank, ranking or ())
        proposals = self._transport.exchange(own, "offer its schedules", lambda lists: [best(lists)])
        return Planned.of(graph, proposals, rank, self._validates)

    @property
    def _validates(self) -> bool:
        return self._planned < _FIRST or self._planned % _EVERY == 0

    def idle(self, costs: CostModel) -> Simulation:
        """That of a step in which no call has travelled."""
        graph = self._graph([], costs)()
        return Simulation(graph, Schedule([[] for _ in range(graph.stages)]))

    def foresee(self, sizes: Sequence[BatchSize], costs: CostModel, seconds: float) -> None:
        """Work on the next step, whose sizes are only a guess, during this one of about ``seconds``."""
        build, rank = self._graph(sizes, costs), self._groups.balance_rank
        if self.searches:
            if not (sizes and (graph := build()).tasks and graph.even_load()):
                return
            seed = self._planned * len(self._groups.balance_ranks) + rank
            work: Callable = partial(better_rankings, graph, seed, max(_SHORTEST_SEARCH, _SEARCH_SHARE * seconds))
        else:
            expiry, _ = self._kept.get((costs, *sizes), (0, None))
            if not sizes or self._planned < _FIRST or self._rounds + 1 < expiry:
                return
            work = partial(plan_ahead, build, self._presets_to_ask(costs), rank, self._validates)
        self._background = self._background or Background()
        self._background.start(work)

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
        if self._background is not None:
            self._background.close()
        self._background = None

    def _presets_to_ask(self, costs: CostModel) -> Sequence[Preset]:
        """Every rank waits for the slowest preset, so one that keeps losing is asked only now and then."""
        if self._limit(costs) == 0:  # the other presets ignore the memory limit
            return self.presets[:1]
        if self._planned < _FIRST or self._planned % _REMATCH == 0 or torch.are_deterministic_algorithms_enabled():
            return self.presets
        recent = (one for one in self.presets[1:] if self._planned - self._won.get(one.name, -_REMATCH) < _REMATCH)
        return (self.presets[0], *recent)

    def _limit(self, costs: CostModel) -> float | None:
        """At first it is 0, as the leanest schedule measures the tasks."""
        limit = self._request.memory_limit if torch.is_grad_enabled() else None
        return limit if limit is None or costs.footprints else 0.0

    def _graph(self, sizes: Sequence[BatchSize], costs: CostModel) -> Callable[[], Graph]:
        overlaps = self._request.overlaps if torch.is_grad_enabled() else ("pp",)
        return partial(Graph, self._placement, sizes, costs, overlaps, self._limit(costs))
