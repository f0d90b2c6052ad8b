"""Time how long one core takes to schedule a step under ``auto``, at two sizes.

    python recipes/planning_time.py

It covers all that the ranks of a pipeline otherwise divide among them: the graph, every policy's candidate and its
simulation, and one rank's transfers.
"""

import random
import time

from optimus_lightning.planner.choice import Request
from optimus_lightning.planner.choose import choose
from optimus_lightning.planner.costs import GPU, CostModel
from optimus_lightning.planner.plan import Plan
from optimus_lightning.planner.workload import ModuleShape, Work
from optimus_lightning.schedule.graph import BatchSize, CallSize, Graph
from optimus_lightning.schedule.lowering import lower
from optimus_lightning.schedule.selection import fastest

STAGES = 16
SHAPES = {"llm": ModuleShape((Work(2e9, 4e9),) * 64), "vision": ModuleShape((Work(1e8, 2e8),) * 32)}


def seconds(count: int) -> float:
    choice = choose(Request(Plan(pp=STAGES, v_shape=True), None, "auto"), SHAPES, STAGES, GPU)
    draw = random.Random(0)
    images, batches = [draw.choice([0, 4, 12, 20, 42]) for _ in range(count)], []
    for index, items in enumerate(images):
        encoding = [CallSize("vision", (1024,) * items)] if items else []
        batches.append(BatchSize(index % STAGES, (*encoding, CallSize("llm", (2048,))), 2048))
    began = time.perf_counter()
    graph = Graph(choice.placement, batches, CostModel(SHAPES, choice.placement, GPU))
    lower(fastest(graph, choice.presets), only=1)
    spent = time.perf_counter() - began
    print(f"{STAGES} stages, {count} microbatches, {sum(images)} images: {spent:.2f} s")
    return spent


if __name__ == "__main__":
    small, large = seconds(64), seconds(640)
    print(f"Ten times the microbatches take {large / small:.1f} times as long.")
