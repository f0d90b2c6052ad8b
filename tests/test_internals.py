"""The libraries' private names exist, do what we use them for, and lie in one module."""

import ast
import inspect
import pkgutil
import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from optimus_lightning import internals
from optimus_lightning.internals import Attribute

SOURCE = Path(internals.__file__)
ATTRIBUTES = [
    each
    for value in vars(internals).values()
    for each in (value if isinstance(value, list) else [value])
    if isinstance(each, Attribute)
]
# Private names of other libraries, and public ones that only look private.
OTHERS = {"_exit", "_getframe", "_current_frames", "_replace", "_asdict", "_make", "_fields", "_target_"}


@pytest.mark.parametrize("attribute", ATTRIBUTES, ids=lambda each: f"{each.owner}.{each.name}")
def test_a_private_attribute_is_where_we_look_for_it(attribute):
    if attribute is internals.kernels_device:  # Earlier versions ignore it.
        pytest.importorskip("transformers", minversion="5.27")
    owner = pkgutil.resolve_name(attribute.owner)
    written = [each for each in getattr(owner, "__mro__", [owner]) if inspect.getmodule(each).__spec__.has_location]
    assert hasattr(owner, attribute.name) or any(
        re.search(rf"\b{attribute.name}\b", inspect.getsource(each)) for each in written
    ), f"{attribute.owner} has lost {attribute.name}. Update optimus_lightning/internals.py."


def test_an_autograd_function_is_told_from_other_code_without_gradients():
    class Asks(torch.autograd.Function):
        @staticmethod
        def forward(ctx):
            return internals.in_autograd_function()

    assert Asks.apply()
    for mode in (torch.no_grad, torch.inference_mode):
        assert not mode()(internals.in_autograd_function)()


def test_modes_can_be_read_pushed_and_switched_off():
    seen = []

    class Functions(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append("function")
            return func(*args, **kwargs or {})

    class Operators(internals.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append("operator")
            return func(*args, **kwargs or {})

    one, modes = torch.ones(1), (Functions(), Operators())
    internals.push_function_mode(modes[0])
    internals.push_dispatch_mode(modes[1])
    try:
        assert (*internals.function_modes(), *internals.dispatch_modes()) == modes
        one.neg()
        with internals.without_torch_function(), internals.without_dispatch_modes():
            one.neg()
    finally:
        internals.pop_dispatch_mode()
        internals.pop_function_mode()
    assert seen == ["function", "operator"]


def test_subclasses_can_be_made_and_bypassed():
    class Refusing(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *_):
            raise LookupError

        @classmethod
        def __torch_dispatch__(cls, *_):
            raise LookupError

    class Marked(torch.Tensor):
        pass

    assert type(internals.make_subclass(Marked, torch.ones(2))) is Marked
    wrapper = internals.make_wrapper_subclass(Refusing, (3,))
    with internals.without_subclasses():
        assert wrapper.shape == (3,)


def test_storage_can_be_counted_and_swapped():
    ones, zeros = torch.ones(2), torch.zeros(3)
    storage = ones.untyped_storage()
    before, view = internals.storage_use_count(internals.storage_address(storage)), ones[:1]
    assert internals.storage_use_count(internals.storage_address(storage)) == before + 1
    assert internals.has_storage(view) and internals.can_set_data(ones, zeros)
    del view
    internals.swap_tensor_impl(ones, zeros)
    assert ones.tolist() == [0, 0, 0]


def test_autograd_tells_where_it_is():
    first, seen = internals.next_sequence_number(), []
    result = torch.ones(1, requires_grad=True).exp()
    assert internals.sequence_number(result.grad_fn)() == first
    result.register_hook(lambda _: seen.extend([internals.current_node(), internals.current_graph_task() >= 0]))
    result.backward()
    assert seen == [result.grad_fn, True] and internals.current_graph_task() < 0 and internals.backward_is_whole()
    with torch.autograd.graph.saved_tensors_hooks(id, repr):
        assert internals.saved_tensors_hooks(True) == (id, repr)
    torch.func.vmap(lambda x: seen.append(internals.functorch_is_active()) or x)(torch.ones(1))
    assert seen[-1] is True


def test_lists_and_trees_of_tensors():
    tree = {"a": [torch.ones(4)], "b": "text"}
    internals.foreach_mul_(tree["a"], 3)
    assert internals.foreach_norm(tree["a"], 2)[0] == 6
    assert internals.tree_leaves(internals.tree_map_only(torch.Tensor, len, tree)) == [4, "text"]
    assert [internals.keystr(path) for path, _ in internals.tree_leaves_with_path(tree)] == ["['a'][0]", "['b']"]


def test_base_classes_global_hooks_and_the_profilers_switch():
    assert issubclass(nn.SyncBatchNorm, internals.BatchNorm) and issubclass(nn.InstanceNorm1d, internals.Norm)
    assert issubclass(nn.Dropout2d, internals.Dropout)
    with nn.modules.module.register_module_forward_hook(print):
        assert print in internals.global_forward_hooks.values()
    with torch.profiler.profile():
        assert internals.is_profiling()
    assert not internals.is_profiling()


def test_what_distributed_checkpoints_are_written_with(tmp_path):
    assert internals.get_layout("torch.strided") is torch.strided
    assert internals.StorageInfo("file", 1, 2).offset == 1
    assert isinstance(internals.FsspecWriter(tmp_path), torch.distributed.checkpoint.StorageWriter)
    assert not inspect.signature(internals.default_store).parameters


def test_no_other_module_uses_a_private_name():
    trees = {
        path: list(ast.walk(ast.parse(path.read_text()))) for path in SOURCE.parent.rglob("*.py") if path != SOURCE
    }
    nodes = [node for tree in trees.values() for node in tree]
    ours = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    ours |= {node.attr for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)}
    ours |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    theirs, found = {attribute.name for attribute in ATTRIBUTES}, []
    for path, node in ((path, node) for path, tree in trees.items() for node in tree):
        names = []
        if isinstance(node, ast.Attribute):
            own = node.attr in ours and (node.attr not in theirs or ast.unparse(node.value) == "self")
            names = [] if own else [node.attr]
        elif isinstance(node, ast.Import | ast.ImportFrom):
            names = re.findall(r"\w+", ast.unparse(node))
        elif isinstance(node, ast.Constant) and node.value in theirs:
            names = [node.value]
        found += [
            f"{path}:{node.lineno}: {name}" for name in names if re.match("_[a-zA-Z]", name) and name not in OTHERS
        ]
    assert not found
