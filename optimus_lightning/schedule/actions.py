"""Tasks, and the actions that a rank takes on them. A schedule is a list of actions for each stage."""

from enum import Enum
from typing import NamedTuple

from optimus_lightning.schedule.placement import FIRST, LAST, LLM, STEP

BEFORE, BETWEEN, AFTER = range(3)  # the chunks of a step's own code, by where they lie among its calls


class Kind(NamedTuple):
    """The tasks that share one cost curve."""

    module: str
    chunk: int
    backward: bool


class Task(NamedTuple):
    """One pass of one chunk over one microbatch of a call, or of the step's own code between two calls.

    Attributes:
        call: The index of the call in its batch. For a step task, the number of calls before it.
        microbatch: Its number among all of its module's. For a step task, that of its batch.
        number: Its index in its graph.
        virtual_stage: Its place in the pipeline, unless it may run on several stages.
    """

    kind: Kind
    batch: int
    call: int
    microbatch: int
    tokens: float
    number: int = 0
    virtual_stage: int | None = None

    @property
    def encodes(self) -> bool:
        """Whether it belongs to an encoder or a generator."""
        return self.kind.module not in (LLM, STEP, FIRST, LAST)

    def label(self, letter: str = "") -> str:
        """Such as ``2F0``: virtual stage, pass and microbatch. Other modules give their name, as in ``vision.0B3``."""
        module, chunk, backward = self.kind
        where = self.virtual_stage if module == LLM else f"{module}.{self.call if module == STEP else chunk}"
        return f"{where}{letter or 'FB'[backward]}{self.microbatch}"

    def __str__(self) -> str:
        module, chunk, backward = self.kind
        where = f"chunk {chunk}, batch {self.batch}, call {self.call}, microbatch {self.microbatch}"
        where = f"batch {self.batch}, segment {self.call}" if module == STEP else where
        return f"{module} {'backward' if backward else 'forward'} ({where})"


class Op(Enum):
    """What an action does with its task. A preset chooses the first three, and lowering adds the others."""

    RUN = "RUN"  # the forward or the backward, or whatever is left of one that has begun
    BACKWARD_WEIGHT = "W"  # a slice of the weight gradients that the backward has put off
    BEGIN = "BEGIN"  # from here on it is overlapped: it runs kernel by kernel while the LLM's tasks wait
    ADVANCE = "ADVANCE"  # an overlapped task runs for some time, while the next LLM task's input is on its way
    SEND = "SEND"
    RECV = "RECV"
    RELEASE = "RELEASE"  # wait for a send to end, and free its buffers
    REDUCE_GRAD = "REDUCE_GRAD"  # start to sum the LLM's gradients over its replicas


class Message(NamedTuple):
    """The result of task ``producer`` on rank ``source``, for task ``consumer`` on rank ``target``."""

    producer: int
    consumer: int
    source: int
    target: int


class Action(NamedTuple):
    """One operation on one task. It prints like ``2F0`` or ``SEND_2F0``.

    Attributes:
        amount: The seconds of an ``ADVANCE``, or the slices that are left at a lowered ``BACKWARD_WEIGHT``.
        message: That of a ``SEND``, ``RECV`` or ``RELEASE``, whose task is its producer.
    """

    op: Op
    task: Task
    amount: float = 0
    message: Message | None = None

    def __repr__(self) -> str:
        if self.op in (Op.RUN, Op.BACKWARD_WEIGHT):
            return self.task.label("" if self.op is Op.RUN else self.op.value)
        return self.op.value if self.op is Op.REDUCE_GRAD else f"{self.op.value}_{self.task.label()}"
