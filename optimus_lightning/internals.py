"""Every private name of torch, Lightning, Transformers and peft that the package uses.

An upgrade may move any of them, so they lie in one place, and ``tests/test_internals.py`` has a test for each.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import overrides
from torch.distributed.checkpoint import _fsspec_filesystem, filesystem
from torch.utils import _python_dispatch, _pytree


class Attribute(NamedTuple):
    """A private attribute of a library's class or module, or of the class's instances. Calling it reads it."""

    owner: str
    name: str

    def __call__(self, holder: object) -> Any:
        return getattr(holder, self.name)

    def get(self, holder: object, default: object = None) -> Any:
        return getattr(holder, self.name, default)

    def set(self, holder: object, value: object) -> None:
        setattr(holder, self.name, value)


def _of(owner: str, names: str) -> list[Attribute]:
    return [Attribute(owner, name) for name in names.split()]


def is_profiling() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


def in_autograd_function() -> bool:
    """Its forward switches forward-mode gradients off, which ``no_grad`` leaves on."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


# Tensor subclasses and modes.
without_subclasses, without_torch_function = torch._C.DisableTorchFunctionSubclass, torch._C.DisableTorchFunction
make_subclass, make_wrapper_subclass = torch.Tensor._make_subclass, torch.Tensor._make_wrapper_subclass
function_modes = overrides._get_current_function_mode_stack
push_function_mode, pop_function_mode = overrides._push_mode, overrides._pop_mode
TorchDispatchMode = _python_dispatch.TorchDispatchMode
dispatch_modes = _python_dispatch._get_current_dispatch_mode_stack
without_dispatch_modes = _python_dispatch._disable_current_modes
push_dispatch_mode, pop_dispatch_mode = _python_dispatch._push_mode, _python_dispatch._pop_mode
(mode_key,) = _of("torch._subclasses.FakeTensorMode", "_mode_key")
functorch_is_active = torch._C._are_functorch_transforms_active

# Tensors and their memory.
version, view_base, is_view = _of("torch.Tensor", "_version _base _is_view")
tensor_hooks, accumulation_hooks = _of("torch.Tensor", "_backward_hooks _post_accumulate_grad_hooks")
(storage_address,) = _of("torch.UntypedStorage", "_cdata")
has_storage, storage_use_count = torch._C._has_storage, torch._C._storage_Use_Count
swap_tensor_impl, can_set_data = torch._C._swap_tensor_impl, torch._has_compatible_shallow_copy_type
foreach_norm, foreach_mul_ = torch._foreach_norm, torch._foreach_mul_
tree_leaves, tree_map_only = _pytree.tree_leaves, _pytree.tree_map_only
tree_leaves_with_path, keystr = _pytree.tree_leaves_with_path, _pytree.keystr

# Autograd.
next_sequence_number, current_node = torch.autograd._get_sequence_nr, torch._C._current_autograd_node
current_graph_task, backward_is_whole = torch._C._current_graph_task_id, torch.autograd._is_checkpoint_valid
saved_tensors_hooks = torch._C._autograd._top_saved_tensors_default_hooks
sequence_number, input_metadata = _of("torch.autograd.function.BackwardCFunction", "_sequence_nr _input_metadata")

# Modules and optimizers.
_MODULE = "torch.nn.Module"
parameters, buffers, modules, compiled_call = _of(_MODULE, "_parameters _buffers _modules _compiled_call_impl")
call_hooks = _of(_MODULE, "_forward_pre_hooks _forward_hooks _backward_pre_hooks _backward_hooks")
forward_hooks = call_hooks[1]
load_pre_hooks, load_post_hooks = _of(_MODULE, "_load_state_dict_pre_hooks _load_state_dict_post_hooks")
(load_from_state_dict,) = _of(_MODULE, "_load_from_state_dict")
global_forward_hooks, Dropout = torch.nn.modules.module._global_forward_hooks, torch.nn.modules.dropout._DropoutNd
BatchNorm, Norm = torch.nn.modules.batchnorm._BatchNorm, torch.nn.modules.batchnorm._NormBase
uncompiled_module, uncompiled_function = _of("torch._dynamo.eval_frame", "_orig_mod _torchdynamo_orig_callable")
step_pre_hooks, step_post_hooks = _of("torch.optim.Optimizer", "_optimizer_step_pre_hooks _optimizer_step_post_hooks")
(state_dict_pre_hooks,) = _of("torch.optim.Optimizer", "_optimizer_state_dict_pre_hooks")
(unscale_grads,) = _of("torch.amp.GradScaler", "_unscale_grads_")
(total_norm,) = _of("torch.nn.utils.clip_grad", "_get_total_norm")
(destroy_library,) = _of("torch.library.Library", "_destroy")

# Process groups and distributed checkpoints.
default_store, get_layout = torch.distributed.distributed_c10d._get_default_store, torch.serialization._get_layout
FsspecWriter = _fsspec_filesystem.FsspecWriter
StorageInfo = filesystem._StorageInfo
(init_backend,) = _of("torch.distributed.device_mesh.DeviceMesh", "_init_backend")


@contextmanager
def one_nccl_group(group: torch.distributed.ProcessGroup) -> Iterator[None]:
    """NCCL takes the calls in here, on whichever communicators, as one."""
    backend: Any = group._get_backend(torch.device("cuda"))
    backend._group_start()
    try:
        yield
    finally:
        backend._group_end()


# Lightning's Trainer and its loops.
_PL, _DDP = "lightning.pytorch", "lightning.pytorch.strategies.DDPStrategy"
active_loop, results, signal_connector = _of(f"{_PL}.Trainer", "_active_loop _results _signal_connector")
combined_loader, data_fetcher = _of(f"{_PL}.loops._FitLoop", "_combined_loader _data_fetcher")
(data_source,) = _of(f"{_PL}.loops._FitLoop", "_data_source")
should_accumulate, restarting = _of(f"{_PL}.loops._FitLoop", "_should_accumulate _restarting")
should_validate, batches_stepped = _of(f"{_PL}.loops._TrainingEpochLoop", "_should_check_val_fx _batches_that_stepped")
(set_sampler_epoch,) = _of("lightning.fabric.utilities.data", "_set_sampler_epoch")
wrapped_sampler, sampler_list = _of(f"{_PL}.overrides.distributed._DatasetSamplerWrapper", "_sampler _sampler_list")

# Lightning's module, strategy, plugins and callbacks.
compiler_context, example_input = _of(f"{_PL}.LightningModule", "_compiler_ctx _example_input_array")
current_hook, metric_attributes = _of(f"{_PL}.LightningModule", "_current_fx_name _metric_attributes")
(forward_cache,) = _of("torchmetrics.Metric", "_forward_cache")
ddp_kwargs, timeout, start_method, layer_sync = _of(_DDP, "_ddp_kwargs _timeout _start_method _layer_sync")
(backend_name,) = _of(_DDP, "_get_process_group_backend")
(forward_redirection,) = _of(_DDP, "_forward_redirection")
(redirection_class,) = _of(f"{_PL}.strategies.ddp", "_DDPForwardRedirection")
(after_closure,) = _of(f"{_PL}.plugins.Precision", "_after_closure")
(wrapped_optimizer,) = _of(f"{_PL}.core.optimizer.LightningOptimizer", "_optimizer")
save_last, monitor_candidates = _of(f"{_PL}.callbacks.ModelCheckpoint", "_save_last_checkpoint _monitor_candidates")
last_step, last_path = _of(f"{_PL}.callbacks.ModelCheckpoint", "_last_global_step_saved _last_checkpoint_saved")

# Transformers and peft.
init_weights, loss_function = _of("transformers.PreTrainedModel", "_init_weights _loss_function")
(kernels_device,) = _of("transformers.integrations.hub_kernels", "_kernels_device")
collector, captures = _of("transformers.utils.output_capturing", "_active_collector _output_capturing_hooks_installed")
(count_media_tokens,) = _of("transformers.LlavaProcessor", "_get_num_multimodal_tokens")
adapter_switches = _of("peft.tuners.tuners_utils.BaseTunerLayer", "_active_adapter _disable_adapters")
