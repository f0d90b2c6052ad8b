"""Proves that programs compute the whole graph and finish on the strictest transport.

That transport has no tags and no buffers: a send blocks until its receiver reaches the matching receive. A message's
payload may also stay with its sender until the task that uses it runs, so a release blocks until then. A task that
several ranks share makes collectives, so it blocks until all of them have reached it. So does the sum of a stage's
gradients, which also waits for that of the next stage, as another balance group may.
"""

from collections.abc import Sequence

from optimus_lightning.schedule.actions import Message, Op
from optimus_lightning.schedule.graph import Graph
from optimus_lightning.schedule.lowering import Program, routes
from optimus_lightning.schedule.simulator import InvalidSchedule


def validate(graph: Graph, programs: Sequence[Program]) -> None:
    """Raise :class:`InvalidSchedule` unless every task runs once, in place, with its inputs, and nothing blocks."""
    ranks_of = _check_tasks(graph, programs)
    for rank, program in enumerate(programs):
        _check_data_flow(graph, rank, program, ranks_of)
        _check_collectives(graph, rank, program)
        _check_weights(graph, rank, program)
    _check_progress(graph, programs, ranks_of)


def _check_tasks(graph: Graph, programs: Sequence[Program]) -> list[range]:
    ranks: list[list[int]] = [[] for _ in graph.tasks]
    for rank, program in enumerate(programs):
        for action in (action for action in program if action.op is Op.RUN):
            ranks[action.task.number].append(rank)
    ranks_of = []
    for task, found, tp_size in zip(graph.tasks, ranks, graph.tp_sizes, strict=True):
        if len(found) != tp_size:
            raise InvalidSchedule(f"{task} runs {len(found)} times, and not {tp_size}")
        ranks_of.append(range(found[0], found[0] + tp_size))
        if not graph.holds(found[0] // graph.tp_size, task.number) or found[0] % tp_size or found != [*ranks_of[-1]]:
            raise InvalidSchedule(f"{task} runs on ranks {found}, one of which lacks its weights")
        if graph.is_step(task.number) and found != [graph.batches[task.batch].owner]:
            raise InvalidSchedule(f"{task} runs on rank {found[0]}, which did not load its batch")
    return ranks_of


def _check_data_flow(graph: Graph, rank: int, program: Program, ranks_of: list[range]) -> None:
    ran: set[int] = set()
    received: set[Message | None] = set()
    unreleased: set[Message] = set()

    def has_inputs(task: int, need: int) -> bool:
        sources = (source for source, target in routes(ranks_of[need], ranks_of[task]) if target == rank)
        return all(need in ran if source == rank else (need, task, source, rank) in received for source in sources)

    for action in program:
        op, task, _, message = action
        if op in (Op.RUN, Op.BEGIN):
            if task.kind.backward and graph.twin[task.number] not in ran:
                raise InvalidSchedule(f"{task} runs on rank {rank} without its forward")
            if not all(has_inputs(task.number, need) for need in graph.needs[task.number]):
                raise InvalidSchedule(f"{task} runs on rank {rank} before its input has arrived")
            ran.update([task.number] if op is Op.RUN else [])
        elif op is Op.RECV:
            received.add(message)
        elif op is Op.SEND and message is not None and task.number in ran:
            unreleased.add(message)
        elif op is Op.RELEASE and message in unreleased:
            unreleased.remove(message)
        elif message is not None:
            raise InvalidSchedule(f"rank {rank} reaches {action} too early")
    if unreleased:
        raise InvalidSchedule(f"rank {rank} never releases {min(unreleased)}")


def _check_collectives(graph: Graph, rank: int, program: Program) -> None:
    """Gradients are summed last, and an overlapped task that makes collectives has its ranks to itself."""
    overlapped: list[int] = []
    reducing = False
    for op, task, *_ in program:
        number, computes = task.number, op in (Op.RUN, Op.BEGIN)
        if reducing and (op is Op.REDUCE_GRAD or ((computes or op is Op.BACKWARD_WEIGHT) and graph.is_llm(number))):
            raise InvalidSchedule(f"rank {rank} has LLM work after its gradients are summed: {task}")
        if op is Op.ADVANCE and number not in overlapped:
            raise InvalidSchedule(f"rank {rank} advances {task}, which it has not begun")
        if op is Op.BEGIN and not task.encodes:
            raise InvalidSchedule(f"{task} is overlapped, but is no encoder's")
        reducing |= op is Op.REDUCE_GRAD
        if op is Op.RUN and number in overlapped:
            overlapped.remove(number)
        elif computes and task.encodes:
            if overlapped and any(graph.tp_sizes[each] > 1 for each in (*overlapped, number)):
                raise InvalidSchedule(f"{task} mixes its collectives with an overlapped task's on rank {rank}")
            overlapped += [number] if op is Op.BEGIN else []
    if overlapped:
        raise InvalidSchedule(f"rank {rank} never finishes {graph.tasks[overlapped[0]]}")


def _check_weights(graph: Graph, rank: int, program: Program) -> None:
    """Slices of weight gradients follow their backward, and count down to the last."""
    left: dict[int, float | None] = {}
    for op, task, slices, _ in program:
        if op is Op.RUN and task.kind.backward:
            left[task.number] = None
        elif op is Op.BACKWARD_WEIGHT:
            if left.get(task.number, 0) not in (None, slices):
                raise InvalidSchedule(f"rank {rank} computes weight gradients of {task} out of turn")
            left[task.number] = slices - 1
    for number in (number for number, slices in left.items() if slices):
        raise InvalidSchedule(f"rank {rank} never finishes the weight gradients of {graph.tasks[number]}")


def _check_progress(graph: Graph, programs: Sequence[Program], ranks_of: list[range]) -> None:
    pending = [[action for action in reversed(program) if action.op is not Op.BACKWARD_WEIGHT] for program in programs]
    stages, unsummed = [graph.placement.grid.stage(rank) for rank in range(graph.size)], list(range(graph.pp))
    ran: set[int] = set()

    def sums(stage: int) -> bool:
        ranks = [actions for actions, at in zip(pending, stages, strict=True) if at == stage]
        if unsummed[-1:] != [stage] or not all(actions and actions[-1].op is Op.REDUCE_GRAD for actions in ranks):
            return False
        for actions in ranks:
            actions.pop()
        unsummed.pop()
        return True

    def passes(rank: int) -> bool:
        """Take a rank's next action, together with the other ranks in it, if all have got there."""
        op, task, _, message = action = pending[rank][-1]
        if op is Op.REDUCE_GRAD:
            return sums(stages[rank])
        together = dict.fromkeys(ranks_of[task.number], action) if message is None else {rank: action}
        if message is not None and op is Op.SEND:
            together[message.target] = action._replace(op=Op.RECV)
        elif message is not None and (op is Op.RECV or message.consumer not in ran):
            return False
        if any(pending[other][-1:] != [theirs] for other, theirs in together.items()):
            return False
        for other in together:
            pending[other].pop()
        ran.update([task.number] if message is None else [])
        return True

    while any(pending):
        before = sum(map(len, pending))
        for rank, actions in enumerate(pending):
            while actions and passes(rank):
                pass
        if sum(map(len, pending)) == before:
            stuck = [f"rank {rank} at {actions[-1]}" for rank, actions in enumerate(pending) if actions]
            raise InvalidSchedule(f"the transfers and collectives block each other: {'; '.join(stuck)}")
