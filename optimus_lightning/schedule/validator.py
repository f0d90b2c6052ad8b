"""Proves that programs compute the whole graph and finish on the strictest transport.

That transport has no tags and no buffers: a send blocks until its peer reaches the matching receive. A message's
payload may also stay with its sender until the task that uses it runs, so a release blocks until then.
"""

from collections import Counter
from collections.abc import Sequence

from optimus_lightning.schedule.graph import Graph
from optimus_lightning.schedule.simulator import InvalidSchedule
from optimus_lightning.schedule.transfers import INPUTS, Message, Program, Transfer, producers


def validate(graph: Graph, programs: Sequence[Program]) -> None:
    """Raise :class:`InvalidSchedule` unless every task runs once, in place, with its inputs, and nothing blocks."""
    stage_of = _check_tasks(graph, programs)
    for stage, program in enumerate(programs):
        _check_data_flow(graph, stage, program, stage_of)
    _check_progress(programs)


def _check_tasks(graph: Graph, programs: Sequence[Program]) -> dict[int, int]:
    runs = [(action, stage) for stage, program in enumerate(programs) for action in program if isinstance(action, int)]
    counts, stage_of = Counter(task for task, _ in runs), dict(runs)
    for task, description in enumerate(graph.tasks):
        if counts[task] != 1:
            raise InvalidSchedule(f"{description} runs {counts[task]} times")
        if graph.home(task) not in (None, stage_of[task]):
            raise InvalidSchedule(f"{description} runs on stage {stage_of[task]}, which lacks its weights")
    return stage_of


def _check_data_flow(graph: Graph, stage: int, program: Program, stage_of: dict[int, int]) -> None:
    ran = {INPUTS}
    received: set[Message] = set()
    unreleased: set[Message] = set()
    for action in program:
        if isinstance(action, int):
            task = graph.tasks[action]
            if task.kind.backward and action - 1 not in ran:
                raise InvalidSchedule(f"{task} runs on stage {stage} without its forward")
            for need in producers(graph, action):
                source = graph.microbatches[task.microbatch].owner if need == INPUTS else stage_of[need]
                if not (need in ran if source == stage else (need, action, source, stage) in received):
                    raise InvalidSchedule(f"{task} runs on stage {stage} before its input from stage {source}")
            ran.add(action)
        elif action.verb == "receive":
            received.add(action.message)
        elif action.verb == "send" and action.message.producer in ran:
            unreleased.add(action.message)
        elif action.verb == "release" and action.message in unreleased:
            unreleased.remove(action.message)
        else:
            raise InvalidSchedule(f"stage {stage} reaches {action} too early")
    if unreleased:
        raise InvalidSchedule(f"stage {stage} never releases {min(unreleased)}")


def _check_progress(programs: Sequence[Program]) -> None:
    pending = [program[::-1] for program in programs]
    ran = {INPUTS}
    moved = True
    while moved:
        moved = False
        for actions in pending:
            while actions:
                action = actions[-1]
                if isinstance(action, int):
                    ran.add(action)
                elif action.verb == "send":
                    peer = pending[action.message.target]
                    if not peer or peer[-1] != Transfer("receive", action.message):
                        break
                    peer.pop()
                elif action.verb == "receive" or action.message.consumer not in ran:
                    break
                actions.pop()
                moved = True
    if any(pending):
        stuck = [f"stage {stage} at {actions[-1]}" for stage, actions in enumerate(pending) if actions]
        raise InvalidSchedule(f"the transfers block each other: {'; '.join(stuck)}")
