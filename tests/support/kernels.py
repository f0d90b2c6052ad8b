"""Stand-ins for kernels that only run on a GPU. They check their arguments as the real ones rely on them."""

from itertools import pairwise
from types import MethodType

import torch
from torch.nn import functional as F
from transformers import AttentionInterface

VARLEN = "packed_stand_in"


@torch.library.custom_op("flash_attn_stand_in::varlen_forward", mutates_args=())
def varlen(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, ends: torch.Tensor, causal: bool) -> torch.Tensor:
    """Takes [tokens, heads, size], as FlashAttention's operator does."""
    return _by_sequence(q, k, v, ends.tolist(), causal)


def _by_sequence(q, k, v, ends, causal):
    sequences = ([t[start:stop].transpose(0, 1) for t in (q, k, v)] for start, stop in pairwise(ends))
    mixed = [F.scaled_dot_product_attention(*one, is_causal=causal, enable_gqa=True) for one in sequences]
    return torch.cat(mixed, dim=1).transpose(0, 1).contiguous()


def _attention(module, query, key, value, attention_mask, cu_seq_lens_q=None, max_length_q=None, **options):
    rows, _, length, _ = query.shape
    ends = list(range(0, rows * length + 1, length)) if cu_seq_lens_q is None else cu_seq_lens_q.tolist()
    assert (ends[0], ends[-1]) == (0, rows * length), f"the boundaries {ends} are not those of {rows} x {length} tokens"
    assert max_length_q is None or max_length_q >= max(stop - start for start, stop in pairwise(ends))
    flat = (tensor.transpose(1, 2).flatten(0, 1) for tensor in (query, key, value))
    return _by_sequence(*flat, ends, module.is_causal).unflatten(0, (rows, length)), None


AttentionInterface.register(VARLEN, _attention)


class _InPlaceGate(torch.autograd.Function):
    """As Liger's SwiGLU, it writes its gradients over what it saved, unseen by the versions."""

    @staticmethod
    def forward(ctx, gate, up):
        ctx.save_for_backward(gate, up)
        return F.silu(gate) * up

    @staticmethod
    def backward(ctx, gradient):
        gate, up = (tensor.data for tensor in ctx.saved_tensors)
        sigmoid = gate.sigmoid()
        to_gate, to_up = gradient * up * sigmoid * (1 + gate * (1 - sigmoid)), gradient * F.silu(gate)
        return gate.copy_(to_gate), up.copy_(to_up)


class _FusedLoss(torch.autograd.Function):
    """As Liger's fused head and cross-entropy, it has its gradients ready after the forward."""

    @staticmethod
    def forward(ctx, hidden, weight, labels):
        with torch.enable_grad():
            inputs = [tensor.detach().requires_grad_() for tensor in (hidden, weight)]
            loss = F.cross_entropy((inputs[0] @ inputs[1].T).flatten(0, 1), labels.flatten())
        ctx.save_for_backward(*torch.autograd.grad(loss, inputs))
        return loss.detach()

    @staticmethod
    def backward(ctx, gradient):
        return *(tensor.data.mul_(gradient) for tensor in ctx.saved_tensors), None


def patch_as_liger(model, calls):
    """Replace methods on the instances of a LLaVA. ``calls`` gets the name of each kernel that runs."""

    def mlp(self, hidden):
        calls.add("gate")
        return self.down_proj(_InPlaceGate.apply(self.gate_proj(hidden), self.up_proj(hidden)))

    def forward(self, **batch):
        calls.add("loss")
        hidden = self.model(**{key: value for key, value in batch.items() if key != "labels"}).last_hidden_state
        return {"loss": _FusedLoss.apply(hidden[:, :-1], self.lm_head.weight, batch["labels"][:, 1:])}

    forward.__module__ = "liger_kernel.transformers.model.llava"
    for layer in model.model.language_model.layers:
        layer.mlp.forward = MethodType(mlp, layer.mlp)
    model.forward = MethodType(forward, model)
    return model
