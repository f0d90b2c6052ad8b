"""Expert parallelism: each rank routes its own tokens, and an all-to-all takes them to their experts and back."""

import torch
from torch import Tensor

from optimus_lightning import internals
from optimus_lightning.distributed.tensor.group import TensorGroup
from optimus_lightning.model.host_values import upload
from optimus_lightning.model.pretrained import output_collector
from optimus_lightning.model.shard import SEQUENCE
from optimus_lightning.model.trees import Function, map_tensors


def dispatch(
    real: Function, group: TensorGroup, number: int, tokens: Tensor, chosen: Tensor, weights: Tensor
) -> Tensor:
    """Call this rank's share of ``number`` experts as if it had all. The host waits to learn the messages' sizes."""
    flat, local = chosen.flatten(), number // group.tp_size
    order = flat.argsort(stable=True)
    counts = group.gather(torch.bincount(flat, minlength=number)[None], -2, group.tp_size).cpu()
    counts = counts.view(group.tp_size, group.tp_size, local)  # by sender, owner and the owner's expert
    arriving = counts[:, group.tp_rank]
    sent, received = counts[group.tp_rank].sum(dim=1).tolist(), arriving.sum(dim=1).tolist()
    experts = torch.arange(local, device="cpu").repeat(group.tp_size).repeat_interleave(arriving.flatten())
    inputs = group.exchange(tokens[order // chosen.shape[1]], sent, received)
    results = group.exchange(_run(real, inputs, upload(experts, tokens.device)), received, sent)
    return _mix(results[order.argsort()], weights).to(tokens.dtype)


def on_all_tokens(
    real: Function, group: TensorGroup, number: int, tokens: Tensor, chosen: Tensor, weights: Tensor
) -> Tensor:
    """The same without an all-to-all, if every rank has all tokens. It is the check of ``dispatch``."""
    if tokens.is_meta:
        return torch.empty_like(tokens)
    flat, local = chosen.flatten(), number // group.tp_size
    (own,) = (flat // local == group.tp_rank).nonzero(as_tuple=True)
    results = _run(real, tokens[own // chosen.shape[1]], flat[own] % local)
    spread = results.new_zeros(len(flat), results.shape[1]).index_copy(0, own, results)
    return _mix(group.sum(spread), weights).to(tokens.dtype)


def _run(real: Function, tokens: Tensor, experts: Tensor) -> Tensor:
    """A spare token keeps a rank that has got none in the graph, as its backward must join the others'."""
    tokens = torch.cat([tokens, tokens.new_zeros(1, tokens.shape[1])])
    experts = torch.cat([experts, experts.new_zeros(1)])[:, None]
    with internals.without_subclasses():
        return real(tokens, experts, tokens.new_ones(experts.shape))[:-1]


def _mix(results: Tensor, weights: Tensor) -> Tensor:
    return (results.unflatten(0, weights.shape) * weights[..., None]).sum(dim=1)


class RouterOutputs:
    """Makes whole what a model collects of its routers during one layer, so that their loss sees every token."""

    def __init__(self) -> None:
        lists = (output_collector() or {}).items()
        self._lists = [(own, len(own)) for key, own in lists if "router" in key and isinstance(own, list)]

    def forget(self) -> None:
        for own, length in self._lists:
            del own[length:]

    def gather(self, group: TensorGroup, part: Tensor, length: int) -> None:
        """``part`` is this rank's share of the layer's input, which has ``length`` tokens in each row."""

        def whole(values: Tensor) -> Tensor:
            gathered = group.gather(values.reshape(*part.shape[:-1], values.shape[-1]), SEQUENCE, length)
            return gathered.flatten(0, -2) if values.ndim == 2 else gathered

        for own, before in self._lists:
            own[before:] = map_tensors(whole, own[before:])
