"""Walks one stage's program."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from optimus_lightning.model.packing import Packed
from optimus_lightning.parallel.consensus import Attempt
from optimus_lightning.parallel.transport import Transport
from optimus_lightning.schedule.graph import Graph
from optimus_lightning.schedule.transfers import INPUTS, Program, producers

Mailbox = dict[tuple[int, int], Packed | None]


def execute(
    program: Program,
    graph: Graph,
    run: Callable[[int, list[Packed]], list[Packed]],
    transport: Transport,
    mailbox: Mailbox,
    attempt: Attempt,
) -> None:
    """``mailbox`` holds values by (producer, consumer): the encoders' arguments before, and their gradients after.

    After an error, here or on another stage, the program still runs to its end, without computing. So every message
    is matched, and all ranks get to the exchange in which they learn the cause.
    """
    remote: dict[tuple[int, int], int] = {}
    failed = False

    def awaiting(stage: int, verb: str, key: tuple[int, int]) -> AbstractContextManager[None]:
        def describe() -> str:
            producer, consumer = key
            what = f"the inputs of {graph.tasks[consumer]}" if producer == INPUTS else graph.tasks[producer]
            return f"{verb} {what}"

        return transport.awaiting(stage, describe)

    def take(key: tuple[int, int]) -> Packed | None:
        if key not in remote:
            return mailbox.pop(key, None)
        with awaiting(remote[key], "finish", key):
            return transport.take(key)

    def compute(task: int) -> bool:
        inputs = [take((producer, task)) for producer in producers(graph, task)]
        if failed or any(packed is None for packed in inputs):
            return False
        with attempt.guard():
            results = run(task, inputs)  # type: ignore[arg-type]
            # Results go back along the edges on which the other pass's inputs arrive.
            for twin, result in zip(producers(graph, task ^ 1), results, strict=False):
                mailbox[task, INPUTS if twin == INPUTS else twin ^ 1] = result
        return attempt.error is None

    for action in program:
        if isinstance(action, int):
            failed = not compute(action)
            continue
        verb, (producer, consumer, source, target) = action
        key = (producer, consumer)
        if verb == "receive":
            with awaiting(source, "finish", key):
                transport.receive(key, source)
            remote[key] = source
            if consumer == INPUTS:
                mailbox[key] = take(key)
            continue
        with awaiting(target, "receive", key):
            if verb == "send":
                transport.send(key, target, mailbox.pop(key, None))
            else:
                transport.release(key)
