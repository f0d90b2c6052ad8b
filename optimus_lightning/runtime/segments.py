"""The tasks of the steps that this rank runs: the stretches of a step's own code between its calls."""

from collections.abc import Callable, Mapping, Sequence

from optimus_lightning.model.trees import Packed
from optimus_lightning.runtime.dispatch import Dispatch
from optimus_lightning.runtime.messages import EMPTY
from optimus_lightning.runtime.step import Step
from optimus_lightning.schedule.actions import Task
from optimus_lightning.schedule.graph import CallSize, Graph


class Segments:
    """The step tasks of one round. ``steps`` are this rank's, by their batches in the graph.

    A step whose backward cannot start in its turn, as it has more calls to make, sends empty messages instead. The
    round is then run once more, ``unwinding``, for those backwards alone.
    """

    def __init__(
        self, graph: Graph, steps: Mapping[int, Step], resume: Callable[[Step], None], seed: Callable[[Step], None]
    ) -> None:
        self.graph, self._steps, self._resume, self._seed = graph, steps, resume, seed
        self._sent: dict[tuple[int, int], Dispatch] = {}  # by batch and planned call
        self._returning: dict[tuple[int, int], Dispatch] = {}  # those whose results' gradients have gone out
        self.unwinding = False

    def forward(self, task: Task, inputs: Sequence[Packed]) -> tuple[list[Packed], bool]:
        """Answer the last call, and send the next. Also return whether any of the step's code ran."""
        step, planned = self._steps[task.batch], self.graph.batches[task.batch].calls[task.call :]
        answered = None if self.unwinding else self._sent.get((task.batch, task.call - 1))
        if answered is not None:
            answered.answers = inputs[: answered.count]
            step.calls.append(answered.shape)
            self._resume(step)
            if answered.abandoned:
                step.calls.pop()
        messages: list[Packed] = []
        if planned and not self.unwinding and isinstance(dispatch := step.waiting, Dispatch):
            bounds = dispatch.shape.bounds(step.tools.shortcuts, len(planned[0].tokens))
            if self._fits(dispatch, bounds, planned[0]):
                messages, self._sent[task.batch, task.call] = dispatch.send(bounds), dispatch
                step.unanswered.append(dispatch)
        return _filled(messages, planned[:1]), answered is not None

    def backward(self, task: Task, inputs: Sequence[Packed]) -> tuple[list[Packed], bool]:
        """Go on from the arguments of the next call, and send the gradients of the last one's results."""
        step, calls = self._steps[task.batch], self.graph.batches[task.batch].calls
        ran = task.call == len(calls) and step.trains and step.done and not (step.held or step.seeded)
        if ran:
            self._seed(step)
        if (dispatch := self._returning.pop((task.batch, task.call), None)) is not None:
            with step.in_backward():
                dispatch.backward(inputs)
            step.unanswered.remove(dispatch)
            ran = True
        messages: list[Packed] = []
        key = (task.batch, task.call - 1)
        if key in self._sent and (step.seeded or self._sent[key].abandoned):
            self._returning[key] = self._sent.pop(key)
            messages = self._returning[key].gradients()
        return _filled(messages, calls[: task.call][-1:]), ran

    def _fits(self, dispatch: Dispatch, bounds: list[tuple[int, int]], planned: CallSize) -> bool:
        """Under a memory limit, a call must not be larger than the schedule has allowed for."""
        if dispatch.shape.part != planned.module or len(bounds) > len(planned.tokens):
            return False
        sizes = (dispatch.shape.tokens(*ends) for ends in bounds)
        within = all(size <= allowed * 1.001 for size, allowed in zip(sizes, planned.tokens, strict=False))
        return self.graph.limit is None or (within and dispatch.shape.backward <= planned.backward)


def _filled(messages: list[Packed], planned: Sequence[CallSize]) -> list[Packed]:
    return messages + [EMPTY] * (sum(len(call.tokens) for call in planned) - len(messages))
