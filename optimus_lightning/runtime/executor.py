"""Walks one stage's program."""

from collections.abc import Callable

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
    remote: set[tuple[int, int]] = set()
    failed = False

    def take(key: tuple[int, int]) -> Packed | None:
        return transport.take(key) if key in remote else mailbox.pop(key, None)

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
        if verb == "send":
            transport.send(key, target, mailbox.pop(key, None))
        elif verb == "receive":
            transport.receive(key, source)
            remote.add(key)
            if consumer == INPUTS:
                mailbox[key] = transport.take(key)
        else:
            transport.release(key)
