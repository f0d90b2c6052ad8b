"""For ``architectures.py``: a tiny model of any architecture of Transformers, by shrinking its default config."""

import re
from copy import deepcopy
from typing import Any

import torch
import transformers
from tiny_hints import HINTS
from transformers.models.auto import modeling_auto

VOCABULARY, WORDS = 160, range(4, 100)  # special tokens lie above the words
WIDTH, HEADS = 32, 2
HEAD = WIDTH // HEADS

# The first pattern that a number's name matches gives its value.
_RULES = {
    r"vocab_size.*|.*_vocab_size": VOCABULARY,
    r"sliding_window(_size)?|attention_chunk_size": 8,
    r"indexer_kv_heads|n_groups|insert_layer_id": 1,
    r"(base|latent)_channels|codebook_size|num_embeddings|codebook_dim|upsample_groups": WIDTH,
    r"mm_tokens_per_image|num_query_tokens|latent_query_num|num_filters": 4,
    r".*(kernel|stride|patch|merge|window|chunk|pool|downsampl|scale_factor|temporal|stack).*|.*(_ratio|_factor)": None,
    r"n_group|topk_group|num_groups|n_shared_experts|num_shared_experts|first_k_dense_replace|moe_layer_freq": 1,
    r"num_nextn_predict_layers|mtp_num_hidden_layers|num_mtp_layers": 0,
    r"num_kv_shared_layers": 2,
    r"max_source_positions": 32,
    r"num_experts_per_tok|top_k_experts|moe_k|moe_topk|top_k|num_experts_per_token": 2,
    r"(moe_)?num(_local|_routed)?_experts|n_routed_experts": 4,
    r"qk_(rope|nope)_head_dim": HEAD // 2,
    r".*head_dim|.*head_size|dim_head|kv_channels|d_kv": HEAD,
    r".*heads|n_head|num_query_groups": HEADS,
    r"(.*_)?(layers|depth|n_layer|blocks|num_layer)": 3,
    r".*(intermediate|ffn|mlp|ff_dim|d_ff|feedforward).*(size|dim).*|.*(intermediate_size|d_ff).*": 2 * WIDTH,
    r".*(hidden|embed|model|project|out|input|_lora|encoder|decoder|vision|text|mm).*_(size|dim|rank)": WIDTH,
    r"d_model|width|dim|.*_width|.*_dimension|output_channels|n_embd": WIDTH,
}


def architectures() -> dict[str, type]:
    """The class of each decoder-only architecture that takes images or audio, by its model type."""
    names = dict(modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES)
    names |= {k: v for k, v in modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES.items() if "flamingo" in k}
    return {name: names[name] for name in sorted(names) if name not in _OTHERS}


# Encoder-decoders, text alone, what has no token loss, and wrappers whose thinker is listed by itself.
_OTHERS = {"blip", "diffusion_gemma", "florence2", "pix2struct", "pp_formulanet", "t5gemma2", "udop", "mistral4"}
_OTHERS |= {"vision-encoder-decoder", "pi0", "pi05", "shieldgemma2", "qwen2_5_omni", "qwen3_omni_moe"}


def _shrink(config: Any, is_text: bool, tokens: dict[int, int]) -> dict[str, Any]:
    values, depth = {}, getattr(config, "num_hidden_layers", None)
    layers = 4 if is_text else 3
    for key, value in config.to_dict().items():
        inner = vars(config).get(key)
        if isinstance(inner, transformers.PretrainedConfig):
            value = _shrink(inner, bool(re.search("text|language|llm", key)), tokens)
        elif re.search(r"token_(id|index)$|_token$|patch_id$", key) and type(value) in (int, list, type(None)):
            known = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}.get(key)
            value = known if known is not None else tokens.setdefault(str(value or key), WORDS.stop + len(tokens))
        elif key == "per_layer_config":
            continue
        elif key in ("channel_multiplier", "depths") and value and len(value) != depth:
            value = [1] * len(value)
        elif key == "num_hidden_layers":
            value = layers
        elif type(value) is int and value > 0:
            value = next((size for rule, size in _RULES.items() if re.fullmatch(rule, key)), None) or value * (
                not re.search("mtp|nextn", key)
            )
        elif isinstance(value, list | tuple) and len(value) == depth:  # one for each layer
            kinds = [kind for index, kind in enumerate(value) if kind not in value[:index]][:layers]
            value = [kinds[index % len(kinds)] for index in range(layers)]
        elif (
            isinstance(value, list | tuple)
            and re.search("index|indices|layer", key)
            and all(type(v) is int for v in value)
        ):
            value = [v if -layers < v < 0 else index for index, v in enumerate(value[:2], key.startswith("cross"))]
        elif isinstance(value, float) and re.search("drop|jitter", key):
            value = 0.0
        values[key] = value
    if isinstance(patch := values.get("patch_size"), int) and isinstance(values.get("image_size"), int):
        values["image_size"] = 4 * patch
    if "rope_parameters" in values:
        values["rope_parameters"] = _rope(values["rope_parameters"], values)
    return values | {"initializer_range": 0.1} if "initializer_range" in values else values


def _rope(rope: Any, values: dict[str, Any]) -> Any:
    if not isinstance(rope, dict) or "rope_theta" not in rope:
        return {key: _rope(one, values) for key, one in rope.items()} if isinstance(rope, dict) else rope
    pairs = int((values.get("head_dim") or HEAD) * rope.get("partial_rotary_factor", 1)) // 2
    sections = {"mrope_section": [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3]}
    return rope | sections if "mrope_section" in rope or re.search(_MROPE, values.get("model_type", "")) else rope


_MROPE = r"qwen.*(vl|omni|3_5|4).*text|glm.*text|paddle|cosmos"


def tiny_config(name: str) -> Any:
    default = transformers.AutoConfig.for_model(name)
    values = _shrink(default, True, {})
    for path, value in deepcopy(HINTS.get(name, {})).items():
        *parents, last = path.split(".")
        owner = values
        for parent in parents:
            owner = owner[f"{parent}_config"]
        owner[last] = value
    return type(default).from_dict(values)


def tiny_model(name: str) -> Any:
    """Closed gates would hide the gradients behind them, and a steep decay's gradient is mostly rounding."""
    kind, config = getattr(transformers, architectures()[name]), tiny_config(name)
    with torch.device("meta"):
        if (size := sum(p.numel() for p in kind(deepcopy(config)).parameters())) > 5e7:
            raise ValueError(f"it still has {size} parameters")
    torch.manual_seed(0)
    model = kind(config)
    for path, parameter in model.named_parameters():
        if path.endswith(("A_log", "layer_scale.gamma")) or not (parameter.any() and parameter.isfinite().all()):
            torch.nn.init.normal_(parameter, std=0.1)
    return model.train()
