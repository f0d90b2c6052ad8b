"""Tiny models with processors and chat templates, saved as folders, and conversations to tune them on."""

import atexit
import functools
import json
import random
import re
import shutil
import tempfile
from pathlib import Path

import av
import numpy as np
import soundfile
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from optimus_lightning.data.module import ChatDataModule
from support import families

FAMILIES = ("idefics3", "llava", "qwen2_5_vl", "qwen2_audio")
END, RATE = "<|end|>", 8000
_GROUNDING = ["<|object_ref_start|>", "<|object_ref_end|>", "<|box_start|>", "<|box_end|>"]
# In the order of the ids that the models of `families` expect.
_MEDIA = {
    "idefics3": ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"],
    "llava": ["<image>"],
    "qwen2_5_vl": ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>", *_GROUNDING],
    "smolvlm": ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", "<|im_start|>"],
    "qwen2_audio": ["<|AUDIO|>", "<|audio_bos|>", "<|audio_eos|>"],
}
# What surrounds a role's name, what stands for an item, and what follows a turn. LLaVA's turns have no end token.
_LAYOUTS = {
    "idefics3": ("", ": ", "<image>", "<end_of_utterance>\n"),
    "llava": ("", ": ", "<image>\n", " "),
    "qwen2_5_vl": ("<|start|>", "\n", "<|vision_start|><|image_pad|><|vision_end|>", f"{END}\n"),
    "qwen2_audio": ("<|start|>", "\n", "<|audio_bos|><|AUDIO|><|audio_eos|>", f"{END}\n"),
}


def _template(family):
    before, after, item, end = map(json.dumps, _LAYOUTS[family])
    return (
        f"{{% for m in messages %}}{{{{ {before} + m.role + {after} }}}}{{% for part in m.content %}}"
        f"{{{{ part.text if part.type == 'text' else {item}.replace('image_pad', part.type + '_pad') }}}}"
        f"{{% endfor %}}{{{{ {end} }}}}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{{{{ {before} + 'assistant' + {after}.rstrip(' ') }}}}{{% endif %}}"
    )


def _tokenizer(family):
    """One token a byte. Its padding token is its end token."""
    special = ["<unk>", "<|start|>", END, *_MEDIA[family]]
    vocabulary = {name: index for index, name in enumerate([*special, *sorted(pre_tokenizers.ByteLevel.alphabet())])}
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(special)
    return transformers.TokenizersBackend(tokenizer_object=backend, eos_token=END, pad_token=END, unk_token="<unk>")


def _smolvlm_processor():
    from transformers.models.smolvlm.processing_smolvlm import DEFAULT_CHAT_TEMPLATE

    sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
    images, videos = transformers.SmolVLMImageProcessor(**sizes), transformers.SmolVLMVideoProcessor(**sizes)
    return transformers.SmolVLMProcessor(images, _tokenizer("smolvlm"), videos, 4, DEFAULT_CHAT_TEMPLATE)


def qwen_processor(kind="Qwen2_5_VL", template=None):
    """With the patches and the least size of the real models."""
    sizes = {"size": {"shortest_edge": 56**2, "longest_edge": 512**2}, "patch_size": 14}
    videos = getattr(transformers, "Qwen3VLVideoProcessor" if kind == "Qwen3VL" else "Qwen2VLVideoProcessor")(**sizes)
    parts = transformers.Qwen2VLImageProcessor(**sizes), _tokenizer("qwen2_5_vl"), videos
    return getattr(transformers, f"{kind}Processor")(*parts, chat_template=template or _template("qwen2_5_vl"))


def _processor(family):
    if family == "smolvlm":
        return _smolvlm_processor()
    common = {"tokenizer": _tokenizer(family), "chat_template": _template(family)}
    if family == "idefics3":
        images = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
        return transformers.Idefics3Processor(images, image_seq_len=4, **common)
    if family == "llava":
        images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16)
        options = {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
        return transformers.LlavaProcessor(images, **options, **common)
    if family == "qwen2_5_vl":
        size = {"shortest_edge": 16, "longest_edge": 256}
        images = transformers.Qwen2VLImageProcessorPil(size=size, patch_size=2, temporal_patch_size=1)
        videos = transformers.Qwen2VLVideoProcessor(size=dict(size), patch_size=2, temporal_patch_size=1)
        return transformers.Qwen2_5_VLProcessor(images, video_processor=videos, **common)
    sound = transformers.WhisperFeatureExtractor(6, RATE, RATE // families.FRAMES, chunk_length=1, n_fft=400)
    return transformers.Qwen2AudioProcessor(sound, **common)


@functools.cache
def folder():
    """Media, and each family's model. It is made once for all tests."""
    path = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, path, ignore_errors=True)
    save_media(path)
    for family in (*FAMILIES, "smolvlm"):
        save_model(family, path / family)
    return path


def data(home, family, rows, **options):
    defaults = {"processor": home / family, "media_root": home, "val_size": 0, "workers": 0}
    return ChatDataModule(rows, **defaults | options)


def numbers(batch, processor):
    """Those of the batch's samples, which are from ``mixed_rows``."""
    labels = batch["labels"]
    return [int(found) for found in re.findall(r"(\d+)\.", processor.decode(labels[labels >= 0]))]


def assert_same_batches(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert list(ours) == list(theirs)
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def save_model(family, folder):
    processor = _processor(family)
    processor.save_pretrained(folder)
    families.model(family, vocab_size=len(processor.tokenizer), num_key_value_heads=2).save_pretrained(folder)
    return str(folder)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def chat(*texts, **fields):
    roles = ("user", "assistant")
    return {"messages": [{"role": roles[i % 2], "content": text} for i, text in enumerate(texts)], **fields}


def save_media(folder):
    """``0.png`` to ``4.png`` and ``0.wav`` to ``4.wav``, all of different sizes, and ``0.mp4``."""
    save_video(folder / "0.mp4", 15)
    draw = np.random.default_rng(0)
    for index, shape in enumerate([(16, 16), (9, 40), (33, 12), (8, 12), (50, 50)]):
        Image.fromarray(draw.integers(256, size=(*shape, 3), dtype=np.uint8)).save(folder / f"{index}.png")
        soundfile.write(folder / f"{index}.wav", draw.uniform(-1, 1, 3000 + 1100 * index), RATE)


def save_video(path, frames, codec="mpeg4", **options):
    """Ten frames a second, of 32 x 16 pixels. Frame ``n`` has the grey level ``n``."""
    with av.open(str(path), "w", options=options) as file:
        stream = file.add_stream(codec, 10, width=32, height=16, pix_fmt="yuv420p")
        for number in range(frames):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((16, 32, 3), number, np.uint8))))
        file.mux(stream.encode())
    return path


def mixed_rows(family, count, first=0):
    """Each row's first answer is its number and a full stop."""
    draw, rows = random.Random(1), []
    key, suffix = ("audios", "wav") if family == "qwen2_audio" else ("images", "png")
    for number in range(first, first + count):
        media = [f"{draw.randrange(5)}.{suffix}" for _ in range(draw.choice([0, 0, 1, 1, 2]))]
        later = ["And?", "no" * draw.randint(1, 9)] * draw.randint(0, 1)
        rows.append(chat("Which?", f"{number}.", *later, **{key: media}))
    return rows
