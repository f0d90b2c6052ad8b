"""Fine-tune SmolVLM2 from a Parquet file with embedded images, and from short videos, as a user would.

    python recipes/own_files.py

The data are coloured squares, and the runs are as small as can show that they learn. The exit status is 1 unless the
held-out loss falls, and plain Transformers loads each export and generates. It downloads the model, about 1 GB.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import av
import datasets
import numpy as np
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor
from transformers.video_utils import load_video

MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
COLOURS, ROWS, QUESTION = ("red", "green", "blue", "yellow"), 44, "What is there?"
KEYS = ("data.image_size=128", "data.val_size=4", "data.video_frames=2", "data.workers=0", "model.lr=1e-3")


def square(number: int, shift: int = 0) -> Image.Image:
    image = Image.new("RGB", (64, 64), "white")
    left, top = number % 11 + shift, number % 13
    ImageDraw.Draw(image).rectangle((left, top, left + 40, top + 40), COLOURS[number % 4])
    return image


def write_parquet(folder: Path) -> Path:
    rows = [{"image": square(n), "question": QUESTION, "answer": f"Tile, {COLOURS[n % 4]}."} for n in range(ROWS)]
    datasets.Dataset.from_list(rows).to_parquet(path := folder / "squares.parquet")
    return path


def write_videos(folder: Path) -> Path:
    for n in range(ROWS):
        with av.open(folder / f"{n}.mp4", "w") as file:
            stream = file.add_stream("mpeg4", 10, width=64, height=64)
            for shift in range(10):
                file.mux(stream.encode(av.VideoFrame.from_ndarray(np.asarray(square(n, shift)))))
            file.mux(stream.encode())
    rows = [{"video": f"{n}.mp4", "question": QUESTION, "answer": f"Clip, {COLOURS[n % 4]}."} for n in range(ROWS)]
    (path := folder / "squares.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return path


def answer(export: Path, video: Path | None) -> str:
    """What the export says of a blue square."""
    processor, model = AutoProcessor.from_pretrained(export), AutoModelForImageTextToText.from_pretrained(export)
    content = [{"type": "video" if video else "image"}, {"type": "text", "text": QUESTION}]
    prompt = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    media: dict[str, object] = {"images": [square(102)]}
    if video:
        frames, about = load_video(
            str(video), backend="pyav", sample_indices_fn=processor.video_processor.sample_frames
        )
        media = {"videos": [frames], "video_metadata": [about]}
    inputs = processor(text=prompt, return_tensors="pt", **media)
    tokens = model.generate(**inputs, max_new_tokens=8, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    return processor.decode(tokens, skip_special_tokens=True).strip()


def main() -> bool:
    met = True
    with tempfile.TemporaryDirectory() as name:
        for write, video in ((write_parquet, None), (write_videos, Path(name, "2.mp4"))):
            run = Path(name, write.__name__)
            keys = f"model.name={MODEL}", f"data.path={write(Path(name))}", f"hydra.run.dir={run}", *KEYS
            command = [sys.executable, "-m", "optimus_lightning.cli", "train", *keys]
            print(output := subprocess.check_output(command, cwd=name, text=True), end="")
            before, after = map(float, re.findall(r"Held-out loss: (\S+) before, (\S+) after", output)[0])
            print(f"The export says: {(said := answer(run / 'model', video))}", flush=True)
            met &= after < before and bool(said)
    return met


if __name__ == "__main__":
    sys.exit(not main())
