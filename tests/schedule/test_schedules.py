"""Policies, transfers and the validator, on random pipelines."""

import itertools
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from optimus_lightning.errors import OptimusError
from optimus_lightning.planner.choice import Request
from optimus_lightning.planner.choose import choose
from optimus_lightning.planner.costs import CostModel, Device, Footprint, Measurement
from optimus_lightning.planner.cuts import partition, place
from optimus_lightning.planner.grids import legal_plans
from optimus_lightning.planner.plan import Plan
from optimus_lightning.planner.workload import ModuleShape, Work
from optimus_lightning.schedule.actions import Action, Kind, Op
from optimus_lightning.schedule.graph import BatchSize, CallSize, Graph, Schedule
from optimus_lightning.schedule.lowering import lower
from optimus_lightning.schedule.placement import FIRST, LAST, LLM, STEP, Grid
from optimus_lightning.schedule.policies.memory import encoder_peaks
from optimus_lightning.schedule.policies.merging import with_steps
from optimus_lightning.schedule.policies.one_f_one_b import Warmup, one_f_one_b
from optimus_lightning.schedule.policies.recompute import least, peak
from optimus_lightning.schedule.presets import PRESETS
from optimus_lightning.schedule.presets.dip import interleave as by_ranking
from optimus_lightning.schedule.search import search
from optimus_lightning.schedule.selection import fastest as fastest_of
from optimus_lightning.schedule.simulator import InvalidSchedule, Simulation, encoder_seconds
from optimus_lightning.schedule.validator import validate

DEVICE = Device(flops=1e3, task_seconds=1e-9, transfer_seconds=1e-9, typical_tokens=1)
SKEWED = [0, 1, 2, 4, 8, 1, 0, 1]


def fastest(graph, names):
    return fastest_of(graph, [PRESETS[name] for name in names])


def chain(layers, forward=8.0):
    return ModuleShape((Work(forward, 2 * forward),) * layers)


def reference_graph(preset, stages, counts, interleave=1, tp=1, encoder=None, llm=None, rows=1):
    """An encoder that makes a quarter of the work at 2.1 images a sample."""
    shapes = {LLM: chain(4 * stages), "vision": chain(2 * stages, 16 / 3 / 2.1)}
    placement = place(
        preset, Grid(stages, 1, tp), interleave, shapes, {LLM: llm or Plan(), "vision": encoder or Plan()}
    )
    images = [sum(counts[start : start + rows]) for start in range(0, len(counts), rows)]
    calls = [(*[CallSize("vision", (1,) * count)] * bool(count), CallSize(LLM, (1,) * rows)) for count in images]
    batches = [BatchSize(index % (stages * tp), each, rows) for index, each in enumerate(calls)]
    return Graph(placement, batches, CostModel(shapes, placement, DEVICE))


@st.composite
def graphs(draw, preset):
    stages, interleave = draw(st.integers(1, 8)), draw(st.integers(1, 3))
    work = st.builds(Work, *(st.one_of(st.just(0.0), st.floats(1e-3, most)) for most in (50, 100)))

    def shape(least, heads=4):
        layers = tuple(draw(st.lists(work, min_size=least, max_size=least + 5)))
        return ModuleShape(layers, (("heads", draw(st.sampled_from([4, heads]))),))

    encoders, tp_size = ["vision", "audio"][: draw(st.integers(0, 2))], draw(st.sampled_from([1, 1, 2, 4]))
    generators = ["image", "speech"][: draw(st.sampled_from([0, 0, 1, 2])) * (tp_size == 1)]
    if preset == "disttrain":
        stages, interleave = stages + len(encoders + generators), 1
    shapes = {LLM: shape(stages * interleave), **{name: shape(1, draw(st.integers(1, 2))) for name in encoders}}
    shapes |= {name: replace(shape(1), follows=True) for name in generators}
    shapes[LLM] = replace(shapes[LLM], head=draw(work))
    grid = Grid(stages, draw(st.sampled_from([1, 1, 2, 3])) if stages < 5 else 1, tp_size)
    plans = {LLM: Plan(v_shape=interleave == 2 and preset != "dip" and draw(st.booleans()))}
    for name in encoders + generators if preset in ("auto", "optimus", "phases") else ():
        plans[name] = draw(st.sampled_from(legal_plans(grid, shapes[name])))
    placement = place(preset, grid, interleave, shapes, plans)

    def call(module):
        tokens = st.lists(st.sampled_from([0.0, 0.5, 1, 4, 9]), min_size=1, max_size=4).map(tuple)
        return draw(st.builds(CallSize, st.just(module), tokens, st.sampled_from([True, True, True, False])))

    def some(modules):
        return draw(st.lists(st.sampled_from(modules), unique=True))

    def batch():
        anything = st.lists(st.sampled_from([*shapes, FIRST, LAST]), min_size=1, max_size=4)
        modules = [*some([FIRST, *encoders]), LLM, *some([LAST]), *generators] if usual else draw(anything)
        return BatchSize(
            draw(st.integers(0, grid.replica_size * placement.balance_replicas - 1)), tuple(map(call, modules)), 1
        )

    usual = draw(st.sampled_from([True, True, False]))
    batches = [batch() for _ in range(draw(st.integers(1, 10)))]
    device = Device(1e3, 1e-4, draw(st.sampled_from([1e-6, 1e-3, 0.1])), 1, draw(st.sampled_from([None, 1e2, 1e6])))
    costs = CostModel(shapes, placement, device)
    costs.all_gather_time, costs.reduce_time = ([draw(st.sampled_from([0.0, 0.05, 1.0]))] * stages for _ in range(2))
    graph = Graph(placement, batches, costs)
    if draw(st.booleans()):  # a fitted cost can be 0
        every = draw(st.integers(1, 5))
        graph.cost = [cost * (task % every > 0) for task, cost in enumerate(graph.cost)]
        graph.weight_time = list(map(min, graph.weight_time, graph.cost))
    share = draw(st.sampled_from([0.0, 0.1, 0.6]))
    graph.tp_comm_time = [
        cost * share * (tp_size > 1) for cost, tp_size in zip(graph.cost, graph.tp_sizes, strict=True)
    ]
    return graph


@pytest.mark.parametrize("preset", PRESETS)
@settings(max_examples=15)
@given(data=st.data())
def test_every_candidate_of_every_preset_is_valid(preset, data):
    graph = data.draw(graphs(preset))
    computing = (
        sum(
            (c - tp_comm_time) * w
            for c, tp_comm_time, w in zip(graph.cost, graph.tp_comm_time, graph.tp_sizes, strict=True)
        )
        / graph.size
    )
    for schedule in PRESETS[preset].candidates(graph):
        simulation = Simulation(graph, schedule)
        validate(graph, lower(simulation))
        assert simulation.seconds >= computing * (1 - 1e-9)
        idle = simulation.timeline().bubble_ratio() if simulation.seconds and not schedule.recomputed else None
        assert idle is None or idle == pytest.approx(1 - computing / simulation.seconds, abs=1e-6)


@settings(max_examples=30)
@given(graph=graphs("auto"))
def test_auto_is_valid_and_no_slower_than_its_presets(graph):
    presets = ("auto", "optimus", "phases")
    simulation = fastest(graph, presets)
    programs = lower(simulation)
    validate(graph, programs)
    assert simulation.seconds <= min(fastest(graph, [preset]).seconds for preset in presets) * (1 + 1e-9)
    for rank in (0, graph.size // 2, graph.size - 1):
        assert lower(simulation, rank)[rank] == programs[rank]


@pytest.mark.parametrize("preset", ["auto", "dip"])
@settings(max_examples=40)
@given(data=st.data(), factor=st.sampled_from([1.0, 1.3, 2.5, 100.0]))
def test_a_memory_limit_is_met_from_the_least_upwards(preset, data, factor):
    graph = data.draw(graphs(preset).filter(lambda graph: not any(graph.generators)))
    costs = graph.costs
    for module, chunks in graph.placement.chunks.items():
        layers = enumerate(chunk.stop - chunk.start for chunk in chunks)
        costs.update_footprints((Kind(module, index, False), Footprint(1, 10 * n + 3, 9)) for index, n in layers)
    graph = Graph(graph.placement, graph.batches, costs)
    graph.limit = factor * least(graph)
    simulation = fastest(graph, [preset])
    validate(graph, lower(simulation))
    assert peak(graph, simulation.schedule) <= graph.limit * (1 + 1e-5)
    if graph.limit >= sum(graph.activations):
        assert not simulation.schedule.recomputed_layers and not simulation.schedule.recomputed


def spoil(graph, programs, how):
    first = programs[0]
    tasks = [index for index, action in enumerate(first) if action.op is Op.RUN and graph.is_llm(action.task.number)]

    def where(op):
        return [index for index, action in enumerate(first) if action.op is op]

    if how == "lost task":
        del first[tasks[0]]
    elif how == "wrong stage":
        programs[1].insert(0, first.pop(tasks[0]))
    elif how == "wrong owner":
        graph.batches[0] = graph.batches[0]._replace(owner=1)
    elif how == "backward first":
        first.insert(0, first.pop(tasks[-1]))
    elif how == "lost receive":
        del first[where(Op.RECV)[0]]
    elif how == "early receive":
        first.insert(0, first.pop(where(Op.RECV)[-1]))
    elif how == "early send":
        first.insert(0, first.pop(where(Op.SEND)[0]))
    elif how == "lost release":
        del first[where(Op.RELEASE)[0]]


@pytest.mark.parametrize(
    ("how", "pattern"),
    [
        ("lost task", "runs 0 times"),
        ("wrong stage", "lacks its weights"),
        ("wrong owner", "did not load its batch"),
        ("backward first", "without its forward"),
        ("lost receive", "before its input"),
        ("early receive", "block each other"),  # gloo would let this one through, and NCCL would hang
        ("early send", "too early"),
        ("lost release", "never releases"),
    ],
)
def test_the_validator_rejects(how, pattern):
    graph = reference_graph("optimus", 2, [0] * 4)
    programs = lower(fastest(graph, ["optimus"]))
    spoil(graph, programs, how)
    with pytest.raises(InvalidSchedule, match=pattern):
        validate(graph, programs)


def graph_with_collectives(encoder, overlaps=("pp", "dp", "tp")):
    graph = reference_graph("optimus", 2, SKEWED, tp=2, encoder=encoder)
    graph.tp_comm_time = [0.2 * cost * (tp_size > 1) for cost, tp_size in zip(graph.cost, graph.tp_sizes, strict=True)]
    graph.overlaps, graph.all_gather_time = overlaps, [2 * graph.cost[graph.llm[0][0][0]] * ("dp" in overlaps)] * 2
    graph.reduce_time = graph.all_gather_time
    return graph


def spoil_collectives(programs, how):
    def where(program, op):
        return [index for index, action in enumerate(program) if action.op is op]

    first = programs[0]
    if how == "one rank":
        del first[where(first, Op.BEGIN)[0]]
        first[:] = [action for action in first if action.op is not Op.ADVANCE]
    elif how == "two overlapped":
        one, two = where(first, Op.BEGIN)[:2]
        first.insert(one, first.pop(two))
    elif how == "early sum":
        first.insert(0, first.pop(where(first, Op.REDUCE_GRAD)[0]))
    elif how == "not begun":
        first.insert(0, Action(Op.ADVANCE, first[where(first, Op.BEGIN)[0]].task, 1.0))


@pytest.mark.parametrize(
    ("how", "pattern"),
    [
        ("one rank", "block each other"),
        ("two overlapped", "mixes its collectives|before its input"),
        ("early sum", "after its gradients are summed"),
        ("not begun", "not begun"),
    ],
)
def test_the_validator_rejects_collectives(how, pattern):
    graph = graph_with_collectives(Plan(tp=2))
    programs = lower(Simulation(graph, next(PRESETS["optimus"].candidates(graph))))
    validate(graph, programs)
    spoil_collectives(programs, how)
    with pytest.raises(InvalidSchedule, match=pattern):
        validate(graph, programs)


def test_each_kind_of_overlap_hides_more():
    shares = []
    for overlaps in ((), ("pp",), ("pp", "dp"), ("pp", "dp", "tp")):
        graph = graph_with_collectives(Plan(), overlaps)
        best = min((Simulation(graph, one) for one in PRESETS["optimus"].candidates(graph)), key=lambda s: s.seconds)
        hidden, total = encoder_seconds(best)
        shares.append(hidden / total)
    assert shares == sorted(set(shares)) and shares[-1] > 0.9


def test_the_simulator_names_a_cycle():
    graph = reference_graph("optimus", 2, [0, 0])
    first, last = with_steps(graph, one_f_one_b(graph, [0, 1], Warmup()), {}).orders
    with pytest.raises(InvalidSchedule, match="stage 0 at llm backward"):
        Simulation(graph, Schedule([first[::-1], last]))


@pytest.mark.parametrize(("stages", "interleave"), [(2, 1), (4, 1), (4, 2), (8, 4)])
@pytest.mark.parametrize("long_warmup", [False, True])
def test_one_f_one_b_has_the_textbook_bubble(stages, interleave, long_warmup):
    count = 2 * stages
    graph = reference_graph("optimus", stages, [0] * count, interleave)
    graph = Graph(graph.placement, [batch._replace(owner=stages - 1) for batch in graph.batches], graph.costs)
    timeline = Simulation(
        graph, with_steps(graph, one_f_one_b(graph, range(count), Warmup(long_warmup)), {})
    ).timeline()
    assert timeline.bubble_ratio() == pytest.approx((stages - 1) / (interleave * count + stages - 1), abs=1e-4)
    assert timeline.idle()["pp_cooldown"] == pytest.approx(2 * timeline.idle()["pp_warmup"], rel=1e-4)


def test_filling_simulates_faster_than_the_baselines():
    seconds = [
        fastest(reference_graph(preset, 4, SKEWED), [preset]).seconds for preset in ("optimus", "phases", "balanced")
    ]
    assert seconds == sorted(seconds)
    assert sum(reference_graph("optimus", 4, SKEWED).cost) / 4 / seconds[0] > 0.85


@pytest.mark.parametrize("preset", ["optimus", "phases"])
@pytest.mark.parametrize("counts", [SKEWED, [2] * 8])
def test_planned_encoder_activations_do_not_grow(preset, counts):
    short, long = (reference_graph(preset, 2, counts * repeats) for repeats in (1, 10))
    peaks = [max(encoder_peaks(graph, fastest(graph, [preset]).schedule)) for graph in (short, long)]
    assert peaks[1] <= peaks[0] * (1 + 1e-9)


@given(costs=st.lists(st.integers(0, 20), min_size=1, max_size=8), data=st.data())
def test_partition_minimises_the_largest_part(costs, data):
    parts = data.draw(st.integers(1, len(costs)))

    def largest(cuts):
        return max(sum(costs[start:stop]) for start, stop in itertools.pairwise([0, *cuts, len(costs)]))

    lengths = partition(costs, parts)
    assert len(lengths) == parts and sum(lengths) == len(costs) and min(lengths) > 0
    best = min(map(largest, itertools.combinations(range(1, len(costs)), parts - 1)))
    assert largest(list(itertools.accumulate(lengths))[:-1]) == best


def test_costs_follow_measurements():
    shapes = {LLM: chain(2)}
    costs = CostModel(shapes, place("optimus", Grid(2, 1), 1, shapes, {LLM: Plan()}), DEVICE)
    kind = Kind(LLM, 0, False)
    for slowdown in (1, 2):
        for _ in range(20):
            costs.update(Measurement(kind, tokens, slowdown * (0.5 + 0.01 * tokens)) for tokens in (10, 50, 90))
        assert costs.seconds(kind, 70) == pytest.approx(slowdown * 1.2, rel=0.02)


@pytest.mark.parametrize("schedule", PRESETS)
@pytest.mark.parametrize("world", [1, 2, 6, 16])
def test_the_printed_plan_gives_the_same_choice(schedule, world):
    shapes = {LLM: chain(24), "vision": chain(12), "audio": chain(1)}
    if world == 6:
        shapes["image"] = replace(chain(4), follows=True)
    if schedule == "disttrain" and world < 3:
        with pytest.raises(OptimusError, match="stages of its own"):
            choose(Request(Plan(), None, schedule), shapes, world, DEVICE)
        return
    choice = choose(Request(Plan(), None, schedule), shapes, world, DEVICE)
    pasted = eval(f"dict({choice.arguments()})", {"Plan": Plan})
    assert choose(Request(**{"encoders": None} | pasted), shapes, world, DEVICE) == choice


def test_auto_beats_its_presets_in_a_v_with_two_microbatches_more_than_1f1b():
    graph = reference_graph("auto", 4, SKEWED, 2, llm=Plan(v_shape=True))
    simulation = fastest(graph, ["auto"])
    assert graph.even_load() / simulation.seconds > 0.93
    assert simulation.seconds < fastest(reference_graph("optimus", 4, SKEWED, 2), ["optimus"]).seconds
    graph.activations = [size * graph.is_llm(task) for task, size in enumerate(graph.activations)]
    stage = sum(graph.activations[task] for task in graph.llm[0][0]) / 4
    assert peak(graph, simulation.schedule) <= (4 + 2) * stage * (1 + 1e-5)


@pytest.mark.parametrize(("stages", "rows"), [(4, 1), (4, 2), (8, 2)])
def test_auto_comes_close_to_the_work_bound_although_a_loss_waits_for_its_rows(stages, rows):
    graph = reference_graph("auto", stages, [2] * 2 * stages, 2, llm=Plan(v_shape=True), rows=rows)
    assert graph.even_load() / fastest(graph, ["auto"]).seconds > 0.95


def test_a_steps_tasks_surround_its_calls_on_its_own_rank():
    graph = reference_graph("optimus", 2, [1], tp=2)
    calls = (CallSize(LLM, (1, 2), backward=False), CallSize("vision", (3,)), CallSize(LAST, (4,)))
    graph = Graph(graph.placement, [BatchSize(3, calls, 3)], graph.costs)
    (steps,), ((teacher, _, (head,)),) = graph.steps, graph.calls
    assert [graph.tasks[task].kind for task in steps] == [(STEP, chunk, False) for chunk in (0, 1, 1, 2)]
    assert graph.needs[steps[1]] == [chain[-1] for chain in teacher]
    assert graph.needs[steps[0] + 1] == [chain[0] + 1 for chain in teacher]
    assert not any(graph.cost[task + 1] or graph.activations[task] for chain in teacher for task in chain)
    simulation = fastest(graph, ["optimus"])
    assert {simulation.ranks[task + back] for task in steps for back in (0, 1)} == {range(3, 4)}
    assert simulation.ranks[head[0]] == range(2, 4)


@pytest.mark.parametrize(("rows", "replicas"), [((4, 4), [0, 0, 1, 1]), ((1, 1), [0, 1, 1, 0])])
def test_rows_move_to_another_replica_only_if_that_gains(rows, replicas):
    shapes = {LLM: chain(2)}
    placement = place("auto", Grid(1, 2), 1, shapes, {LLM: Plan()})
    batches = [BatchSize(owner, (CallSize(LLM, tokens),), 1) for owner, tokens in enumerate([(4, 4), rows])]
    graph = Graph(placement, batches, CostModel(shapes, placement, DEVICE))
    assert [graph.replica(chain) for chains in graph.llm for chain in chains] == replicas


def test_encoder_work_leaves_a_slow_rank_and_comes_back():
    graph = reference_graph("auto", 4, SKEWED)
    costs, taken = graph.costs, []
    for slowdown in (1.0, 1.3, 1.0):
        for _ in range(25):
            step = Graph(graph.placement, graph.batches, costs)
            ranks = [own[0] for own in fastest(step, ["auto"]).ranks]
            costs.update(
                Measurement(t.kind, 1, cost * (slowdown if rank == 1 else 1), rank=rank if t.encodes else None)
                for t, cost, rank in zip(graph.tasks, graph.cost, ranks, strict=True)
            )
        taken.append(sum(ranks[chain[0]] == 1 for chains in graph.encoders for chain in chains))
    assert taken[1] <= 1 and min(taken[0], taken[2]) >= 3


def test_the_search_improves_on_the_quick_schedules():
    graph = reference_graph("dip", 4, SKEWED)
    found = list(itertools.islice(search(graph, seed=0), 150))
    seconds = [seconds for seconds, _ in found]
    assert seconds == sorted(seconds, reverse=True) and seconds[-1] < seconds[0]
    assert Simulation(graph, by_ranking(graph, found[-1][1])).seconds == pytest.approx(seconds[-1])
    other = reference_graph("dip", 4, [3, 0, 0, 5, 1])  # the batch that arrives is not the one that was expected
    validate(other, lower(Simulation(other, by_ranking(other, found[-1][1]))))


@pytest.mark.parametrize(
    ("schedule", "llm", "encoder", "pattern"),
    [
        ("disttrain", Plan(interleave=2), None, "one virtual stage"),
        ("disttrain", Plan(layers=(6, 6, 6, 6)), None, "stages of its own"),
        ("disttrain", Plan(pp=2), Plan(dp=1), "whole stages"),
        ("dip", Plan(v_shape=True), None, "whole rounds"),
        ("dip", Plan(), Plan(pp=2), "contradicts"),
    ],
)
def test_plans_that_contradict_a_preset(schedule, llm, encoder, pattern):
    with pytest.raises(OptimusError, match=pattern):
        choose(Request(llm, encoder, schedule), {LLM: chain(24), "vision": chain(12)}, 4, DEVICE)


def test_actions_print_as_virtual_stage_pass_and_microbatch():
    graph = reference_graph("gpipe", 2, [0, 0])
    _, last = lower(fastest(graph, ["gpipe"]))
    assert [repr(a) for a in last if a.op is Op.RUN and graph.is_llm(a.task.number)] == ["1F0", "1F1", "1B1", "1B0"]
    assert {"RECV_0F0", "SEND_1B0"} < set(map(repr, last))
