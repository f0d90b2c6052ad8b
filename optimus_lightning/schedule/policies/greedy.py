"""List scheduling: the step is played forward in time, and a stage that is free takes the best task that is ready.

Tasks on a microbatch's way to its loss and back come first. Encoder pieces that any stage can run, their backwards and
slices of weight gradients fill the time in which none is ready.
"""

from collections import deque
from collections.abc import Sequence
from heapq import heappop, heappush
from math import inf
from typing import NamedTuple

from optimus_lightning.schedule.graph import Graph, Schedule
from optimus_lightning.schedule.policies.memory import Room, deep_room
from optimus_lightning.schedule.policies.sharing import Quotas

_SLICES = 4  # of one backward's weight gradients, at most
_WORTH_SPLITTING = 0.05  # of a backward
_FIT = 0.7  # the share of a task that must be over when the first microbatch comes by

_Heap = list[tuple[float, int]]


class Rules(NamedTuple):
    """
    Attributes:
        orders: Each replica's microbatches, oldest first. An older one is never left without memory by a younger one.
        split: Whether backwards put off their weight gradients.
        priority: For each task, with the lowest first. Forwards and backwards then take turns, as in 1F1B. By default
            the oldest microbatch goes first.
        waits: For each stage, the seconds that it is expected to idle, which count as load when pieces are shared.
    """

    orders: Sequence[Sequence[int]]
    room: Room
    split: bool = False
    priority: Sequence[float] | None = None
    waits: Sequence[float] = ()


class _Stage:
    def __init__(self, count: int) -> None:
        self.order: list[int] = []
        self.free_at = 0.0
        self.ready: tuple[_Heap, _Heap] = ([], [])  # forwards and backwards
        self.oldest: _Heap = []  # the forwards again, where priorities are not by age
        self.fillers: tuple[_Heap, _Heap] = ([], [])
        self.slices: tuple[deque[int], deque[int]] = (deque(), deque())  # of tasks with a position, and of others
        self.kept = [0.0, 0.0]  # activations, likewise
        self.wanted = [0.0] * count  # what each microbatch will yet keep here
        self.served = 0  # the oldest microbatches, which want nothing more
        self.path: deque[int] = deque()  # the first microbatch's tasks
        self.lane = 0


def with_generators(graph: Graph, order: Sequence[int]) -> Schedule:
    """1F1B's fixed pattern would wait for every generator's round trip, so the presets then take what is ready."""
    return play(graph, Rules([order], deep_room(graph)))


def play(graph: Graph, rules: Rules) -> Schedule:
    return _Player(graph, rules).run()


class _Player:
    def __init__(self, graph: Graph, rules: Rules) -> None:
        self.graph, self.rules, self.room, self.quotas = graph, rules, rules.room, Quotas(graph, rules.waits)
        self.stages = [_Stage(len(order)) for order in rules.orders for _ in range(graph.pp)]
        slots = {microbatch: slot for order in rules.orders for slot, microbatch in enumerate(order)}
        self.slot = [slots[task.microbatch] for task in graph.tasks]
        self.homes = list(graph.homes)
        self.parts = [self._slices(task) if rules.split else 0 for task in range(len(graph.tasks))]
        self.cost = [
            (cost - weighing * (parts > 0)) * width / graph.lanes
            for cost, weighing, parts, width in zip(graph.cost, graph.weighing, self.parts, graph.width, strict=True)
        ]
        self.missing = [len(needs) + task % 2 for task, needs in enumerate(graph.needs)]
        self.arrival = [0.0] * len(graph.tasks)
        self.started = [False] * len(graph.tasks)
        self.events: list[tuple[float, int, int]] = [(0.0, 1, -stage) for stage in reversed(range(graph.stages))]
        self.idle: set[int] = set()
        self.entered = [0] * len(rules.orders)  # microbatches that the LLM has started
        self.pieces: dict[str, deque[list[int]]] = {}
        self.generators = {chain[0]: chain for chains in graph.generators for chain in chains}
        self.lanes: dict[int, int] = {}
        self.weights: dict[int, list[int]] = {}
        self.recomputed: set[int] = set()
        for microbatch in sorted(slots, key=slots.__getitem__):
            for chain in (*graph.pieces[microbatch], graph.llm[microbatch], *graph.generators[microbatch]):
                self._enrol(chain)
        largest = [max(stage.wanted, default=0.0) for stage in self.stages]
        self.most, self.caps = max(largest), [max(self.room.fixed, size) * (1 + 1e-6) for size in largest]
        # Until the first microbatch is back, no memory is freed, so whatever delays it stalls every stage.
        self.offsets: dict[int, float] = {}
        self.departures = [0.0] * len(rules.orders)
        for order in filter(None, rules.orders) if rules.split and not self.generators else ():
            chain, clock = graph.llm[order[0]], 0.0
            for task in (*chain, *(forward + 1 for forward in reversed(chain))):
                self.stages[self.homes[task] or 0].path.append(task)
                self.offsets[task], clock = clock, clock + self.cost[task] + graph.latency

    def _slices(self, task: int) -> int:
        graph = self.graph
        return min(_SLICES, graph.layers[task]) if graph.weighing[task] > _WORTH_SPLITTING * graph.cost[task] else 0

    def _enrol(self, chain: list[int]) -> None:
        graph, first = self.graph, chain[0]
        if (home := graph.homes[first]) is None:
            if first not in self.generators:
                self.pieces.setdefault(graph.tasks[first].kind.module, deque()).append(chain)
            return
        self._pick_lane(chain, home)
        for task in chain:
            stage = graph.homes[task] or 0
            self.stages[stage].wanted[self.slot[task]] += graph.size[task]
            self.arrival[task] = graph.head[stage] if graph.is_llm(task) else 0.0
        if not self.missing[first]:
            heappush(self.events, (self.arrival[first], 0, first))

    def _pick_lane(self, chain: list[int], home: int) -> None:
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
        graph = self.graph
        if self.homes[task] is None:
            hosts = self.quotas.hosts(chain := self.generators[task])
            self._settle(chain, min(hosts, key=lambda host: max(now, self.stages[host].free_at)))
        home = self.homes[task] or 0
        stage, entry = self.stages[home], (self.slot[task], task)
        if graph.homes[task] is None and graph.tasks[task].kind.module in self.pieces:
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
        stage, replica = self.stages[home], home // self.graph.pp
        escorting = stage.path and self.entered[replica]
        due = self.departures[replica] + self.offsets[stage.path[0]] - now if escorting else inf
        longest = due / _FIT if due >= 0 else inf
        forward, backward = self._forward(home), stage.ready[1][0][1] if stage.ready[1] else None
        if self.rules.priority is not None:
            backward_next = bool(stage.order) and stage.order[-1] % 2 == 0
        else:
            backward_next = forward is None or backward is None or self.slot[backward] <= self.slot[forward]
        task = backward if forward is None or (backward is not None and backward_next) else forward
        if task is not None and (self.cost[task] <= longest or not self.slot[task]):
            if task % 2 or self.rules.priority is None:
                heappop(stage.ready[task % 2])
            return self._start(task, home, now)
        if forward is None and stage.ready[0] and stage.slices[0]:  # the forward waits for their memory
            return self._weigh(stage.slices[0].popleft(), home, now)
        return self._fill(home, now, longest)

    def _forward(self, home: int) -> int | None:
        """The best forward that is ready, if it leaves room for all that older microbatches still need."""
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
                if spare >= max(stage.wanted[self.slot[task]] - size[task], *older, 0.0):
                    return task
        return None

    def _fill(self, home: int, now: float, longest: float) -> bool:
        stage, graph = self.stages[home], self.graph
        if stage.fillers[0]:
            return self._start(heappop(stage.fillers[0])[1], home, now)
        offers = [chains[0] for chains in self.pieces.values() if chains and self.quotas.allows(chains[0], home)]
        chain = min(offers, key=lambda chain: self.slot[chain[0]], default=None)
        needed = chain is not None and self.slot[chain[0]] <= self.entered[self._replica(chain[0])]
        if chain is not None and self.cost[chain[0]] > longest and self.slot[chain[0]]:
            chain = None
        full = chain is not None and any(
            self.stages[home + part].kept[1] + graph.size[task] > self.room.movable for part, task in enumerate(chain)
        )
        if chain is None or full:
            for slices in stage.slices[full:]:
                if slices:
                    return self._weigh(slices.popleft(), home, now)
            if stage.fillers[1]:
                return self._start(heappop(stage.fillers[1])[1], home, now)
            if chain is None or not needed:
                return bool(stage.slices[0]) and self._weigh(stage.slices[0].popleft(), home, now)
        self.pieces[graph.tasks[chain[0]].kind.module].popleft()
        self._settle(chain, home)
        for task in chain if full and self.room.strict else ():
            self.recomputed.add(task)
            self.cost[task + 1] += self.cost[task] + graph.weighing[task + 1] * (self.parts[task + 1] > 0)
            self.parts[task + 1] = 0
        self._wake_all(now)
        return self._start(chain[0], home, now)

    def _replica(self, task: int) -> int:
        return self.graph.microbatches[self.graph.tasks[task].microbatch].replica - self.graph.replicas.start

    def _settle(self, chain: list[int], home: int) -> None:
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
        consumers = [twin ^ 1 for twin in graph.needs[task ^ 1]]
        if task % 2 == 0:
            consumers.append(task + 1)
            if not movable:
                stage.kept[0] += graph.size[task]
                stage.wanted[self.slot[task]] -= graph.size[task]
            elif task in self.recomputed:
                stage.kept[1] -= graph.size[task]
            if task == graph.llm[graph.tasks[task].microbatch][0]:
                self.entered[home // graph.pp] += 1
                self._wake_all(now)
        elif self.parts[task]:
            stage.slices[movable].extend([task] * self.parts[task])
        elif task - 1 not in self.recomputed:
            stage.kept[movable] -= graph.size[task]
        if task in self.offsets:
            self.departures[home // graph.pp] = now - self.offsets[stage.path.popleft()]
            self._wake_all(now)
        for consumer in consumers:
            arrival = end if self.homes[consumer] == home else end + graph.latency
            self.arrival[consumer] = max(self.arrival[consumer], arrival)
            self.missing[consumer] -= 1
            if not self.missing[consumer]:
                heappush(self.events, (self.arrival[consumer], 0, consumer))
        return True
