"""For ``tiny_models.py``: what its rules cannot know. ``text.head_dim`` stands for ``text_config.head_dim``."""

from typing import Any

_MIXED = {"text.mlp_layer_types": ["dense", "sparse", "sparse", "sparse"], "text.num_experts_per_tok": 2}
_SECTIONS = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]}
_CODES = {f"IMGIMG{''.join(chr(65 + int(digit)) for digit in str(code))}Z": 120 + code for code in range(32)}
_VISUAL = {f"<|visual token {code:06d}|>": 120 + code for code in range(32)}
_TOWER = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 3, "num_attention_heads": 2}
_GEMMA = {"text.global_head_dim": 32, "text.layer_types": ["sliding_attention", "full_attention"] * 2}
_INDEXER = {"n_heads": 2, "kv_heads": 1, "head_dim": 16, "budget": 8, "compress_ratio": 4}
_SPEECH = {"encoder.input_dim": 80}
_SAM = {"vision.sam.downsample_channels": [16, 32]}

HINTS: dict[str, dict[str, Any]] = {
    "apertus1p5": {"vision.resolution": 32, "image_token_offset": 120, "audio_token_offset": 152}
    | {"audio.codebook_size": 8},
    "aria": {"projector_patch_to_query_dict": {16: 4}},
    "chameleon": {"vocabulary_map": _CODES | {"<image>": 100}, "vq.resolution": 32, "model_parallel_size": 1},
    "cohere_compass": {"text.rope_parameters": {"full_attention": _SECTIONS}},
    "deepseek_ocr2": _MIXED | _SAM | {"image_size": 768, "vision.sam.image_size": 768},
    "dots3_note": {"vision.adapter_in_dim": 32, "audio.downsample_hidden_size": 8}
    | {"text.per_layer_config": {}, "vision.per_layer_config": {}},
    "emu3": {"vocabulary_map": _VISUAL | {"<|extra_200|>": 101, "<image>": 100}, "vq.resolution": 16},
    "ernie4_5_vl_moe": {"text.moe_intermediate_size": [16, 8], "text.rope_parameters": _SECTIONS},
    "fast_vlm": {"vision.hidden_size": 64, "vision.image_size": 128}
    | {"vision.model_args": {"inference_mode": True, "layers": (1,) * 5, "embed_dims": (8, 8, 8, 32, 32)}},
    "fun_asr_nano": {"adaptor.intermediate_size": 8},
    "gemma3n": {
        "vision.model_args": {"channel_multiplier": 0.1, "msfa_output_resolution": 2},
        "vision.hidden_size": 2048,
        "vision.image_size": 32,
    }
    | {"text.intermediate_size": 64, "vision_soft_tokens_per_image": 4}
    | {"vision.vocab_offset": 100, "audio.vocab_offset": 104, "vision.vocab_size": 4, "audio.vocab_size": 56},
    "gemma4": _GEMMA
    | {"text.num_kv_shared_layers": 2}
    | {"vision_config": _TOWER | {"num_key_value_heads": 2, "head_dim": 16, "pooling_kernel_size": 2}},
    "gemma4_unified": _GEMMA | {"vision_config": {"mm_embed_dim": 32, "output_proj_dims": 32, "patch_size": 2}},
    "granite4_vision": {"deepstack_layer_map": [[-1, 0], [-2, 3]], "downsample_rate": "1/2"}
    | {"vision.hidden_size": 64},
    "granite_speech": _SPEECH,
    "granite_speech_plus": _SPEECH,
    "hunyuan_vl": {"text.head_dim": 16, "text.rope_parameters": _SECTIONS | {"mrope_section": [2, 2, 2, 2]}},
    "hy_v4_vl": {"text.rope_parameters": _SECTIONS | {"mrope_section": [2, 1, 1]}},
    "inkling2": {"text.n_layers_per_attn_res_block": 2},
    "inkling2_loop": {"text.loop_layer_index_start": 1, "text.loop_layer_index_end": 3}
    | {"text.n_layers_per_attn_res_block": 1},
    "kimi_k25": {"vision.pos_emb_height": 32, "text.head_dim": 8},
    "llama4": {"vision.intermediate_size": 128},
    "mllama": {"vision.vision_output_dim": 96, "vision.max_num_tiles": 2}
    | {"vision.supported_aspect_ratios": [[1, 1], [1, 2], [2, 1]]},
    "molmo2": {"vision.image_size": [28, 28], "vision.num_position_embeddings": 4},
    "molmo3": {"vision.image_size": [28, 28], "vision.num_position_embeddings": 4, "adapter.num_pooling_positions": 4},
    "muse_glimmer": {"out_hidden_size": 128},
    "muse_spark": {"out_hidden_size": 128},
    "perception_lm": {"vision.architecture": "vit_pe_core_large_patch14_336", "vision.image_size": 56}
    | {"vision.model_args": {"embed_dim": 32, "depth": 3, "num_heads": 2, "img_size": (56, 56), "global_pool": ""}},
    "phi4_multimodal": {"vision.crop_size": 56},
    "qwen2_5_omni_thinker": {"vision_start_token_id": 110},
    "qwen3_asr": {"audio.max_source_positions": 50},
    "qwen3_omni_moe_thinker": {"vision_start_token_id": 110},
    "qwen4_exp": {f"text.indexer_{key}": value for key, value in _INDEXER.items()},
    "step3p7": {"text.sliding_window": 8},
    "unlimited_ocr": _SAM,
    "vibevoice_asr": {"acoustic_tokenizer_encoder.vae_std": 0.0},
}
