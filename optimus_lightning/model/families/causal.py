"""Which Hugging Face models are known to compute the same loss with and without trailing padding."""

from typing import Any

from torch import nn

from optimus_lightning.model.anatomy import Anatomy
from optimus_lightning.model.families.media import Media

# Dense decoders, in which only masked attention mixes positions. Routers may count or drop tokens.
_DECODERS = ("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "qwen2_5_vl_text", "qwen3_vl_text")
_FIXED_ROPES = ("default", "linear", "llama3", "yarn")  # the others rescale with the longest position
_MASKING = ("eager", "sdpa")
_PLAIN = (nn.Linear, nn.Embedding, nn.LayerNorm, nn.SiLU, nn.GELU, nn.Identity, nn.Dropout)
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterDict)
_STOCK = ("transformers.models.", "transformers.activations", "peft.tuners.lora.layer", "peft.utils.other")
# These record outputs, make the embeddings require a gradient, and guard split modules.
_HARMLESS_HOOKS = ("transformers.utils.output_capturing", "transformers.modeling_utils", "optimus_lightning.parallel.")


def padding_blind_model(anatomy: Anatomy, with_positions: bool) -> nn.Module | None:
    """The model that computes the loss, if it is of a listed family and its language side is as shipped."""
    encoders = list(anatomy.encoders.values())
    listed = [isinstance(encoder.items, Media) and not encoder.items.guessed for encoder in encoders]
    if listed != [True] or not anatomy.talkers or nn.modules.module._global_forward_hooks:
        return None
    model = anatomy.talkers[-1]
    if "_loss_function" in vars(model) or not _is_causal(model.config.get_text_config(), with_positions):
        return None
    encoding = {module for part in encoders[0].parts for module in part.modules()}
    return model if all(_is_stock(module) for module in model.modules() if module not in encoding) else None


def _is_causal(config: Any, with_positions: bool) -> bool:
    rope = getattr(config, "rope_parameters", None) or {}
    ropes = [value for value in rope.values() if isinstance(value, dict)] or [rope]
    attention = str(config._attn_implementation)
    return (
        config.model_type in _DECODERS
        and getattr(config, "is_causal", True)
        and not getattr(config, "use_bidirectional_attention", False)
        and all(one.get("rope_type", "default") in _FIXED_ROPES for one in ropes)
        # FlashAttention looks for documents in position_ids once a row has no padding left.
        and (attention in _MASKING or (attention.startswith("flash_attention") and not with_positions))
    )


def _is_stock(module: nn.Module) -> bool:
    """Dropout draws its masks by shape, and compiled code would be compiled again for new lengths."""
    kind = type(module)
    known = kind in (*_PLAIN, *_CONTAINERS) or all(code.__module__.startswith(_STOCK) for code in (kind, kind.forward))
    hooks = (module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks)
    dropout = module.p if isinstance(module, nn.Dropout) else vars(module).get("attention_dropout")
    return (
        known
        and "forward" not in vars(module)
        and module._compiled_call_impl is None
        and not (module.training and dropout)
        and all(str(getattr(h, "__module__", "")).startswith(_HARMLESS_HOOKS) for kept in hooks for h in kept.values())
    )
