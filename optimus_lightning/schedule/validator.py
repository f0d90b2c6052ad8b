"""Proves that programs compute the whole graph and finish on the strictest transport.

That transport has no tags and no buffers: a send blocks until its peer reaches the matching receive. A message's
payload may also stay with its sender until the task that uses it runs, so a release blocks until then. A task that
several lanes share makes collectives, so it blocks until all of them have reached it.
"""

from collections.abc import Sequence

from optimus_lightning.schedule.graph import Graph
from optimus_lightning.schedule.simulator import InvalidSchedule
from optimus_lightning.schedule.transfers import Advance, Begin, Message, Program, Reduce, Transfer, Weigh, routes


def validate(graph: Graph, programs: Sequence[Program]) -> None:
    """Raise :class:`InvalidSchedule` unless every task runs once, in place, with its inputs, and nothing blocks."""
    teams = _check_tasks(graph, programs)
    for seat, program in enumerate(programs):
        _check_data_flow(graph, seat, program, teams)
        _check_collectives(graph, seat, program)
        _check_weights(graph, seat, program)
    _check_progress(programs, teams)


def _check_tasks(graph: Graph, programs: Sequence[Program]) -> list[range]:
    seats: list[list[int]] = [[] for _ in graph.tasks]
    for seat, program in enumerate(programs):
        for action in program:
            if isinstance(action, int):
                seats[action].append(seat)
    teams = []
    for number, (task, found, width) in enumerate(zip(graph.tasks, seats, graph.width, strict=True)):
        if len(found) != width:
            raise InvalidSchedule(f"{task} runs {len(found)} times, and not {width}")
        teams.append(range(found[0], found[0] + width))
        if not graph.holds(found[0] // graph.lanes, number) or found[0] % width or found != list(teams[-1]):
            raise InvalidSchedule(f"{task} runs on seats {found}, one of which lacks its weights")
        if graph.is_step(number) and found != [graph.batches[task.batch].owner]:
            raise InvalidSchedule(f"{task} runs on seat {found[0]}, which did not load its batch")
    return teams


def _check_data_flow(graph: Graph, seat: int, program: Program, teams: list[range]) -> None:
    ran: set[int] = set()
    received: set[Message] = set()
    unreleased: set[Message] = set()

    def has_inputs(task: int, need: int) -> bool:
        return all(
            need in ran if source == seat else (need, task, source, seat) in received
            for source, target in routes(teams[need], teams[task])
            if target == seat
        )

    for action in program:
        if isinstance(action, int | Begin):
            task = action if isinstance(action, int) else action.task
            if task % 2 and task - 1 not in ran:
                raise InvalidSchedule(f"{graph.tasks[task]} runs on seat {seat} without its forward")
            if not all(has_inputs(task, need) for need in graph.needs[task]):
                raise InvalidSchedule(f"{graph.tasks[task]} runs on seat {seat} before its input has arrived")
            if isinstance(action, int):
                ran.add(task)
        elif isinstance(action, Transfer):
            verb, message = action
            if verb == "receive":
                received.add(message)
            elif verb == "send" and message.producer in ran:
                unreleased.add(message)
            elif verb == "release" and message in unreleased:
                unreleased.remove(message)
            else:
                raise InvalidSchedule(f"seat {seat} reaches {action} too early")
    if unreleased:
        raise InvalidSchedule(f"seat {seat} never releases {min(unreleased)}")


def _check_collectives(graph: Graph, seat: int, program: Program) -> None:
    """A guest that makes collectives must get the same turns on all its lanes, so it has them to itself."""
    guests: list[int] = []
    reducing = False
    for action in program:
        if isinstance(action, Reduce):
            if reducing:
                raise InvalidSchedule(f"seat {seat} sums the LLM's gradients twice")
            reducing = True
        elif isinstance(action, Advance):
            if action.task not in guests:
                raise InvalidSchedule(f"seat {seat} advances {graph.tasks[action.task]}, which is not its guest")
        elif isinstance(action, int | Begin):
            task = action if isinstance(action, int) else action.task
            if graph.is_llm(task):
                if reducing or isinstance(action, Begin):
                    raise InvalidSchedule(f"{graph.tasks[task]} runs as a guest, or after its gradients are summed")
            elif graph.is_step(task):
                if isinstance(action, Begin):
                    raise InvalidSchedule(f"{graph.tasks[task]} runs as a guest")
            elif isinstance(action, Begin) or task not in guests:
                if guests and any(graph.width[each] > 1 for each in (*guests, task)):
                    raise InvalidSchedule(f"{graph.tasks[task]} mixes its collectives with a guest's on seat {seat}")
                guests += [task] if isinstance(action, Begin) else []
            else:
                guests.remove(task)
    if guests:
        raise InvalidSchedule(f"seat {seat} never finishes its guest {graph.tasks[guests[0]]}")


def _check_weights(graph: Graph, seat: int, program: Program) -> None:
    """Slices follow their backward and count down to the last, and the LLM's come before its gradients are summed."""
    left: dict[int, int | None] = {}
    reducing = False
    for action in program:
        reducing = reducing or isinstance(action, Reduce)
        if isinstance(action, int) and action % 2:
            left[action] = None
        elif isinstance(action, Weigh):
            if left.get(action.task, 0) not in (None, action.slices) or (reducing and graph.is_llm(action.task)):
                raise InvalidSchedule(
                    f"seat {seat} computes weight gradients of {graph.tasks[action.task]} out of turn"
                )
            left[action.task] = action.slices - 1
    for task in (task for task, slices in left.items() if slices):
        raise InvalidSchedule(f"seat {seat} never finishes the weight gradients of {graph.tasks[task]}")


def _check_progress(programs: Sequence[Program], teams: list[range]) -> None:
    pending = [[action for action in each[::-1] if not isinstance(action, Reduce | Weigh)] for each in programs]
    ran: set[int] = set()
    moved = True
    while moved:
        moved = False
        for actions in pending:
            while actions:
                action = actions[-1]
                if isinstance(action, Transfer):
                    if action.verb == "send":
                        peer = pending[action.message.target]
                        if not peer or peer[-1] != Transfer("receive", action.message):
                            break
                        peer.pop()
                    elif action.verb == "receive" or action.message.consumer not in ran:
                        break
                    actions.pop()
                else:
                    task = action if isinstance(action, int) else action.task
                    if any(pending[seat][-1:] != [action] for seat in teams[task]):
                        break
                    for seat in teams[task]:
                        pending[seat].pop()
                    ran.add(task)
                moved = True
    if any(pending):
        stuck = [f"seat {seat} at {actions[-1]}" for seat, actions in enumerate(pending) if actions]
        raise InvalidSchedule(f"the transfers and collectives block each other: {'; '.join(stuck)}")
