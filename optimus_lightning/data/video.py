"""Picks a video's frames and decodes them, with PyAV."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import numpy as np
from PIL import Image

from optimus_lightning.data.locations import open_media
from optimus_lightning.data.media import check_pixels, image_size, load_image, reading

_FORMATS = "mov,matroska,avi,mpeg,mpegts,ogg,flv,asf,gif,apng"  # Playlists would make FFmpeg open other files and URLs.
_INDEXED = ("mov", "matroska", "avi")  # In other formats, a seek may pass the frame.
_SEEK_SECONDS = 5  # A nearer frame is reached by decoding.


def load_video(path: Any, fps: float = 2, frames: int = 8) -> list[Image.Image]:
    """A video's frames, upright and in RGB: ``fps`` for each second, but at most ``frames``, from first to last.

    ``path`` is a path, or any entry of a sample's ``videos``. The frames of a list count as ``1 / fps`` seconds apart.
    """
    about = video_metadata(path, fps, frames)
    if isinstance(path, list):
        return [load_image(path[index]).resize((about["width"], about["height"])) for index in about["frames_indices"]]
    found, frame, end = [], None, cache(partial(_end, path))
    with _opened(path) as (container, stream):
        start, decoded = (stream.start_time or 0) * stream.time_base, container.decode(stream)
        for time in (start + (index - 0.5) / about["fps"] for index in about["frames_indices"]):
            if frame is not None and time > frame.time + _SEEK_SECONDS and container.format.name.startswith(_INDEXED):
                container.seek(int(time / stream.time_base), stream=stream)
                decoded = container.decode(stream)
            while (frame is None or frame.time < time) and (following := next(decoded, None)) is not None:
                frame = following
            # The last frame may be held, or the sound may go on.
            if frame is None or (frame.time < (due := time - max(1, about["duration"] / 10)) and end() < due):
                raise ValueError(f"It is cut short before {max(time, 0):.1f} s")
            check_pixels(frame.width, frame.height)
            found.append(
                frame.to_image(width=about["width"], height=about["height"]).rotate(frame.rotation, expand=True)
            )
    return found


def video_metadata(path: Any, fps: float, frames: int) -> dict[str, Any]:
    """The fields of Transformers' ``VideoMetadata`` for what ``load_video`` gives. They come from the header."""
    if isinstance(path, list):
        (width, height), rate, seconds = image_size(path[0]), fps, len(path) / fps
    else:
        with _opened(path) as (container, stream):
            width, height, rate = stream.width, stream.height, float(stream.average_rate or stream.guessed_rate or 24)
            seconds = float(stream.duration * stream.time_base if stream.duration else (container.duration or 0) / 1e6)
            if not stream.duration and seconds > (start := float((stream.start_time or 0) * stream.time_base)):
                seconds -= start  # The container's length counts from 0.
            if seconds <= 0:
                raise ValueError("It does not say how long it is. Write it again, as with `ffmpeg -i OLD -c copy NEW`")
    total = max(1, round(seconds * rate))
    indices = np.linspace(0, total - 1, min(max(2, round(seconds * fps)), frames, total), dtype=int).tolist()
    timing = {"total_num_frames": total, "fps": rate, "duration": seconds, "frames_indices": indices}
    return timing | {"width": width, "height": height}


def _end(path: Any) -> float:
    """The time that the file's packets reach."""
    with _opened(path) as (container, _):
        packets = (packet for packet in container.demux() if packet.pts is not None)
        return max((packet.pts + (packet.duration or 0)) * packet.time_base for packet in packets)


@contextmanager
def _opened(path: Any) -> Iterator[tuple[Any, Any]]:
    import av

    with (
        reading("video", path),
        open_media(path) as file,
        av.open(file, "r", options={"format_whitelist": _FORMATS}) as it,
    ):
        if not it.streams.video:
            raise ValueError("It has no video stream")
        check_pixels(it.streams.video[0].width, it.streams.video[0].height)
        yield it, it.streams.video[0]
