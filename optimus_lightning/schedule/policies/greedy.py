"""List scheduling: the step is played forward in time, and a stage that is free takes the best task that is ready.

Step tasks come first, and then those on a batch's way to its loss and back. Encoder pieces that any stage can run,
their backwards and slices of weight gradients fill the time in which none is ready.
"""

from collections import deque
from collections.abc import Iterable, Sequence
from heapq import heappop, heappush
from math import inf
from typing import NamedTuple

from optimus_lightning.plan.placement import FIRST, STEP
from optimus_lightning.schedule.graph import Chain, Graph, Schedule
from optimus_lightning.schedule.policies.memory import Room, deep_room
from optimus_lightning.schedule.policies.sharing import Quotas

_SLICES = 4  # of one backward's weight gradients, at most
_WORTH_SPLITTING = 0.05  # of a backward
_FIT = 0.7  # the share of a task that must be over when an escorted one comes by

_Heap = list[tuple[float, int]]


class Rules(NamedTuple):
    """What steers the list scheduler.

    Attributes:
        order: The batches, oldest first. An older one is never left without memory by a younger one.
        split: Whether backwards put off their weight gradients.
        priority: For each task, with the lowest first. Forwards and backwards then take turns, as in 1F1B. By default
            the oldest batch goes first.
        waits: For each stage, the seconds that it is expected to idle, which count as load when pieces are shared.
    """

    order: Sequence[int]
    room: Room
    split: bool = False
    priority: Sequence[float] | None = None
    waits: Sequence[float] = ()


class _Stage:
    def __init__(self, count: int) -> None:
        self.order: list[int] = []
        self.free_at = 0.0
        self.eager: _Heap = []  # step tasks and embeddings, which keep nothing and hold up a whole batch
        self.ready: tuple[_Heap, _Heap] = ([], [])  # forwards and backwards
        self.oldest: _Heap = []  # the forwards again, where priorities are not by age
        self.fillers: tuple[_Heap, _Heap] = ([], [])
        self.slices: tuple[deque[int], deque[int]] = (deque(), deque())  # of tasks with a position, and of others
        self.kept = [0.0, 0.0]  # activations, likewise
        self.wanted = [0.0] * count  # what each batch will yet keep here
        self.served = 0  # the oldest batches, which want nothing more
        self.went_forward = False
        self.lane = 0


class Escort:
    """Keeps the stages free for a step's first ``batches``.

    Until such a batch has its loss, no backward can run and no memory is freed, so whatever delays it stalls every
    stage. This predicts when the first row of each reaches each stage, on its way from its step to its loss.

    Attributes:
        offsets: For each task on that way, its seconds after the batch's departure if nothing holds it up.
    """

    def __init__(self, graph: Graph, batches: Iterable[int], cost: Sequence[float]) -> None:
        self._graph = graph
        self.offsets: dict[int, float] = {}
        self._ahead: list[list[int]] = [[] for _ in range(graph.stages)]
        self._departures: dict[int, float] = {}
        for batch in batches:
            (chain, *others), clock = graph.llm[batch], 0.0
            before, after = graph.steps[batch][graph.tasks[chain[0]].call :][:2]
            for task in (before, *chain, after):
                clock += sum(cost[other[-1]] for other in others) if task == after else 0.0
                self._ahead[graph.homes[task] or 0].append(task)
                self.offsets[task], clock = clock, clock + cost[task] + graph.latency

    def expect(self, task: int, start: float) -> None:
        self._departures[self._graph.tasks[task].batch] = start - self.offsets[task]

    def start(self, task: int, now: float) -> None:
        self._ahead[self._graph.homes[task] or 0].remove(task)
        self.expect(task, now)

    def longest(self, stage: int, now: float) -> float:
        """The seconds that a task of another batch may take there."""
        if not self._ahead[stage]:
            return inf
        tasks = self._graph.tasks
        times = (self._departures.get(tasks[task].batch, inf) + self.offsets[task] for task in self._ahead[stage])
        return min((time - now for time in times if time >= now), default=inf) / _FIT


def when_ready(graph: Graph, order: Sequence[int]) -> Schedule:
    """For a deep or irregular graph, where 1F1B's fixed order would wait for every round trip."""
    return play(graph, Rules(order, deep_room(graph)))


def play(graph: Graph, rules: Rules) -> Schedule:
    return _Player(graph, rules).run()


class _Player:
    def __init__(self, graph: Graph, rules: Rules) -> None:
        self.graph, self.rules, self.room, self.quotas = graph, rules, rules.room, Quotas(graph, rules.waits)
        self.stages = [_Stage(len(rules.order)) for _ in range(graph.stages)]
        slots = {batch: slot for slot, batch in enumerate(rules.order)}
        self.slot = [slots[task.batch] for task in graph.tasks]
        self.homes = list(graph.homes)
        self.parts = [self._slices(task) if rules.split else 0 for task in range(len(graph.tasks))]
        self.cost = [
            (cost - weighing * (parts > 0)) * width / graph.lanes
            for cost, weighing, parts, width in zip(graph.cost, graph.weighing, self.parts, graph.width, strict=True)
        ]
        for task in graph.step_lanes:  # the other lanes wait for it
            self.cost[task : task + 2] = graph.cost[task : task + 2]
        self.missing = [len(needs) + task % 2 for task, needs in enumerate(graph.needs)]
        self.arrival = [0.0] * len(graph.tasks)
        self.started = [False] * len(graph.tasks)
        self.events: list[tuple[float, int, int]] = [(0.0, 0, steps[0]) for steps in graph.steps]
        self.idle = set(range(graph.stages))
        self.entered = 0  # the batches that have reached the decoder, or ended without it
        self.entries = {(rows[0][0] if rows else steps[-1]) for rows, steps in zip(graph.llm, graph.steps, strict=True)}
        # By module and by their owner's replica, the first tasks of the pieces that are ready and have no stage yet.
        self.pieces: dict[tuple[str, int], _Heap] = {}
        self.chains = {chain[0]: chain for calls in graph.calls for chains in calls for chain in chains}
        self.generators = {task for chains in graph.generators for chain in chains for task in chain}
        self.later = [0.0] * len(graph.tasks)  # what a forward's chain will keep on its stage after it
        self.lanes: dict[int, int] = {}
        self.weights: dict[int, list[int]] = {}
        self.recomputed: set[int] = set()
        for chain in self.chains.values():
            self._enrol(chain)
        largest = [max(stage.wanted, default=0.0) for stage in self.stages]
        self.most, self.caps = max(largest), [max(self.room.fixed, size) * (1 + 1e-6) for size in largest]
        escorted = rules.order[: graph.placement.pod] if rules.split and graph.regular else ()
        self.escort = Escort(graph, escorted, self.cost)

    def _slices(self, task: int) -> int:
        graph = self.graph
        return min(_SLICES, graph.layers[task]) if graph.weighing[task] > _WORTH_SPLITTING * graph.cost[task] else 0

    def _enrol(self, chain: Chain) -> None:
        graph = self.graph
        if (home := graph.homes[chain[0]]) is None:
            return
        self._pick_lane(chain, home)
        later: dict[int, float] = {}
        for task in reversed(chain):
            stage = graph.homes[task] or 0
            self.later[task] = later.get(stage, 0.0)
            later[stage] = self.later[task] + graph.size[task]
            self.stages[stage].wanted[self.slot[task]] += graph.size[task]
            self.arrival[task] = graph.head[stage] if graph.is_llm(task) else 0.0

    def _pick_lane(self, chain: Chain, home: int) -> None:
        if (width := self.graph.width[chain[0]]) < self.graph.lanes:
            stage = self.stages[home]
            lane = -(-stage.lane // width) * width % self.graph.lanes
            self.lanes |= dict.fromkeys(chain, lane)
            stage.lane = lane + width

    def run(self) -> Schedule:
        """At any one time, tasks arrive first, and then the stages choose, the last one first."""
        events = self.events
        while events:
            now, waking, subject = heappop(events)
            if not waking:
                self._arrive(subject, now)
            elif self.stages[-subject].free_at <= now and not self._serve(-subject, now):
                self.idle.add(-subject)
        orders = [stage.order for stage in self.stages]
        return Schedule(orders, frozenset(self.recomputed), self.lanes, self.weights)

    def _arrive(self, task: int, now: float) -> None:
        graph, entry, module = self.graph, (self.slot[task], task), self.graph.tasks[task].kind.module
        if self.homes[task] is None:
            if task not in self.generators:
                heappush(self.pieces.setdefault(self._source(task), []), entry)
                return self._wake_all(now)
            hosts = self.quotas.hosts(chain := self.chains[task])
            self._settle(chain, min(hosts, key=lambda host: max(now, self.stages[host].free_at)))
            self._wake_all(now)
        home = self.homes[task] or 0
        stage = self.stages[home]
        if module in (STEP, FIRST):
            heappush(stage.eager, entry)
        elif graph.homes[task] is None and task & ~1 not in self.generators:
            heappush(stage.fillers[task % 2], entry)
        elif self.rules.priority is None:
            heappush(stage.ready[task % 2], entry)
        else:
            heappush(stage.ready[task % 2], (self.rules.priority[task], task))
            if task % 2 == 0:
                heappush(stage.oldest, entry)
        if home in self.idle:
            self.idle.remove(home)
            heappush(self.events, (now, 1, -home))

    def _serve(self, home: int, now: float) -> bool:
        stage = self.stages[home]
        if stage.eager:
            return self._start(heappop(stage.eager)[1], home, now)
        longest = self.escort.longest(home, now)
        forward, backward = self._forward(home), stage.ready[1][0][1] if stage.ready[1] else None
        if self.rules.priority is not None:
            backward_next = stage.went_forward
        else:
            backward_next = forward is None or backward is None or self.slot[backward] <= self.slot[forward]
        task = backward if forward is None or (backward is not None and backward_next) else forward
        if task is not None and task == forward and self.graph.stages > self.graph.pp:  # other replicas may be waiting
            chain = self._piece(home)
            if chain is not None and self._turn(chain[0]) <= self._turn(task) and self._fill(home, now, longest):
                return True
        if task is not None and (self.cost[task] <= longest or not self._turn(task)):
            stage.went_forward = task % 2 == 0
            if task % 2 or self.rules.priority is None:
                heappop(stage.ready[task % 2])
            return self._start(task, home, now)
        if forward is None and stage.ready[0] and stage.slices[0]:  # the forward waits for their memory
            return self._weigh(stage.slices[0].popleft(), home, now)
        return self._fill(home, now, longest)

    def _forward(self, home: int) -> int | None:
        """The best forward that is ready, if it leaves room for all that older batches still need."""
        stage, size = self.stages[home], self.graph.size
        for heap in (stage.ready[0], stage.oldest):
            while heap and self.started[heap[0][1]]:
                heappop(heap)
            if heap:
                task = heap[0][1]
                spare = self.caps[home] - stage.kept[0] - size[task]
                if spare >= self.most or self.graph.homes[task] is None:
                    return task
                while stage.served < self.slot[task] and stage.wanted[stage.served] <= 1e-9 * self.most:
                    stage.served += 1
                older = stage.wanted[stage.served : self.slot[task]]
                if spare >= max((self.later[task], *older)):
                    return task
        return None

    def _source(self, task: int) -> tuple[str, int]:
        graph, (kind, batch, *_) = self.graph, self.graph.tasks[task]
        return kind.module, graph.batches[batch].owner // graph.placement.grid.seats

    def _turn(self, task: int) -> int:
        """The replicas of a pod each take one batch in a turn."""
        return self.slot[task] // self.graph.placement.pod

    def _piece(self, home: int) -> Chain | None:
        """The most urgent one that this stage may take. Within a turn, its own replica's travel the least."""
        own = home // self.graph.pp
        heads = [(self._turn(heap[0][1]), key[1] != own, *heap[0]) for key, heap in self.pieces.items() if heap]
        chains = (self.chains[task] for *_, task in sorted(heads))
        return next((chain for chain in chains if self.quotas.allows(chain, home)), None)

    def _fill(self, home: int, now: float, longest: float) -> bool:
        stage, graph = self.stages[home], self.graph
        if stage.fillers[0]:
            return self._start(heappop(stage.fillers[0])[1], home, now)
        chain = self._piece(home)
        if chain is not None and self.cost[chain[0]] > longest and self._turn(chain[0]):
            chain = None
        needed = chain is not None and self.slot[chain[0]] < self.entered + graph.placement.pod
        full = chain is not None and any(
            graph.size[task] > max(0.0, self.room.movable - self.stages[stage].kept[1])
            for stage, task in enumerate(chain, home)
        )
        if chain is None or full:
            for slices in stage.slices[full:]:
                if slices:
                    return self._weigh(slices.popleft(), home, now)
            if stage.fillers[1]:
                return self._start(heappop(stage.fillers[1])[1], home, now)
            if chain is None or not needed:
                return bool(stage.slices[0]) and self._weigh(stage.slices[0].popleft(), home, now)
        heappop(self.pieces[self._source(chain[0])])
        self._settle(chain, home)
        for task in chain if full and self.room.strict else ():
            self.recomputed.add(task)
            self.cost[task + 1] += self.cost[task] + graph.weighing[task + 1] * (self.parts[task + 1] > 0)
            self.parts[task + 1] = 0
        self._wake_all(now)
        return self._start(chain[0], home, now)

    def _settle(self, chain: Chain, home: int) -> None:
        self.quotas.give(chain, home)
        self._pick_lane(chain, home)
        for part, task in enumerate(chain):
            self.homes[task] = self.homes[task + 1] = home + part
            self.stages[home + part].kept[1] += self.graph.size[task]

    def _wake_all(self, now: float) -> None:
        while self.idle:
            heappush(self.events, (now, 1, -self.idle.pop()))

    def _occupy(self, task: int, home: int, now: float, seconds: float) -> float:
        movable = self.graph.homes[task] is None
        end = self.stages[home].free_at = now + seconds * (self.quotas.slowness[home] if movable else 1.0)
        heappush(self.events, (end, 1, -home))
        return end

    def _weigh(self, task: int, home: int, now: float) -> bool:
        graph, stage = self.graph, self.stages[home]
        self.weights.setdefault(stage.order[-1], []).append(task)
        stage.kept[graph.homes[task] is None] -= graph.size[task] / self.parts[task]
        self._occupy(task, home, now, graph.weighing[task] / self.parts[task])
        return True

    def _start(self, task: int, home: int, now: float) -> bool:
        graph, stage, movable = self.graph, self.stages[home], self.graph.homes[task] is None
        end, self.started[task] = self._occupy(task, home, now, self.cost[task]), True
        stage.order.append(task)
        if task % 2 == 0:
            if not movable:
                stage.kept[0] += graph.size[task]
                stage.wanted[self.slot[task]] -= graph.size[task]
            elif task in self.recomputed:
                stage.kept[1] -= graph.size[task]
            if task in self.entries:
                self.entered += 1
                self._wake_all(now)
        elif self.parts[task]:
            stage.slices[movable].extend([task] * self.parts[task])
        elif task - 1 not in self.recomputed:
            stage.kept[movable] -= graph.size[task]
        if task in self.escort.offsets:
            self.escort.start(task, now)
            self._wake_all(now)
        for consumer in graph.consumers(task):
            arrival = end if self.homes[consumer] == home else end + graph.latency
            self.arrival[consumer] = max(self.arrival[consumer], arrival)
            self.missing[consumer] -= 1
            if not self.missing[consumer]:
                heappush(self.events, (self.arrival[consumer], 0, consumer))
                if consumer in self.escort.offsets:
                    free_at = self.stages[graph.homes[consumer] or 0].free_at
                    self.escort.expect(consumer, max(self.arrival[consumer], free_at))
                    self._wake_all(now)
        return True
