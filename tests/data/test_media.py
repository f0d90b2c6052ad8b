"""Pictures come out upright and in RGB, clips in one channel at the rate asked for, and damage is named."""

import contextlib
import http.server
import io
import json
import os
import struct
import threading
import time
import zlib

import av
import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageFile, ImageOps
from support.chats import save_video

from optimus_lightning.data import limits, load_audio, load_image, load_video, read_manifest
from optimus_lightning.data.media import audio_seconds, image_size
from optimus_lightning.data.rows import parse_row
from optimus_lightning.data.video import video_metadata
from optimus_lightning.errors import OptimusError

pytestmark = pytest.mark.timeout(60)

NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (24, 40, 3), dtype=np.uint8))


def encoded(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def recorded(values, rate, kind="WAV", subtype=None):
    file = io.BytesIO()
    soundfile.write(file, values, rate, subtype, format=kind)
    return file.getvalue()


def tone(rate, hertz=440):
    return 0.4 * np.sin(2 * np.pi * hertz * np.arange(rate // 2) / rate)


def palette():
    image = Image.new("P", (4, 4), 1)
    image.putpalette([0, 0, 0, 10, 200, 30])
    return image


@pytest.mark.parametrize(
    ("image", "kind", "options", "colour"),
    [
        (Image.new("L", (4, 4), 77), "PNG", {}, (77, 77, 77)),
        (Image.new("1", (4, 4), 1), "PNG", {}, (255, 255, 255)),
        (palette(), "GIF", {}, (10, 200, 30)),
        (palette(), "PNG", {"transparency": 1}, (255, 255, 255)),
        (Image.new("RGBA", (4, 4), (0, 0, 0, 0)), "PNG", {}, (255, 255, 255)),
        (Image.new("RGBA", (4, 4), (255, 0, 0, 128)), "PNG", {}, (255, 127, 127)),
        (Image.new("LA", (4, 4), (0, 255)), "PNG", {}, (0, 0, 0)),
        (Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "JPEG", {}, (255, 0, 0)),
        (Image.new("I;16", (4, 4), 100 * 257), "PNG", {}, (100, 100, 100)),
        (Image.new("I;16", (4, 4), 200), "PNG", {}, (1, 1, 1)),
        (Image.new("I;16", (4, 4), 200), "PPM", {}, (1, 1, 1)),
        (Image.new("I;16B", (4, 4), 100 * 257), "TIFF", {}, (100, 100, 100)),
        (Image.new("F", (4, 4), 0.2), "TIFF", {}, (51, 51, 51)),
        (Image.new("RGB", (1, 1), (1, 2, 3)), "PNG", {}, (1, 2, 3)),
        (Image.new("RGB", (1, 1000), (1, 2, 3)), "BMP", {}, (1, 2, 3)),
    ],
)
def test_every_mode_becomes_rgb_whatever_the_file_is_called(tmp_path, image, kind, options, colour):
    path = tmp_path / "picture.jpg"
    image.save(path, kind, **options)
    loaded = load_image(str(path))
    assert (loaded.mode, loaded.size, loaded.getpixel((0, 0))) == ("RGB", image.size, colour)
    assert image_size(path) == image.size


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_exif_rotation_is_applied_once(kind):
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        data = encoded(NOISE, kind, exif=exif)
        upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
        for source in (data, Image.open(io.BytesIO(data))):
            assert image_size(source) == ((24, 40) if orientation > 4 else (40, 24))
            assert ImageOps.exif_transpose(load_image(source)).tobytes() == upright.tobytes()


def test_sizes_come_from_headers(monkeypatch):
    monkeypatch.setattr(ImageFile.ImageFile, "load", None)
    monkeypatch.setattr(soundfile.SoundFile, "read", None)
    assert [image_size(encoded(NOISE, kind)) for kind in ("JPEG", "PNG", "GIF")] == [(40, 24)] * 3
    assert audio_seconds(recorded(tone(8000), 8000, "FLAC")) == 0.5


def claiming(width, height):
    data = encoded(NOISE, "PNG")
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("load", "content", "message"),
    [
        (load_image, None, "No such file"),
        (load_image, os.mkdir, "It is a folder"),
        (load_image, os.mkfifo, "It is not a regular file"),
        (load_image, b"", "The file is empty"),
        (load_image, b"<html>", "It is not in an image format"),
        (load_image, encoded(NOISE, "EPS"), "It is not in an image format"),
        (load_image, encoded(NOISE, "JPEG", quality=100)[:1200], "image file is truncated"),
        (load_image, claiming(13_000, 13_000), "It has more than the limit of 150,000,000 pixels"),
        (image_size, claiming(10**6, 10**6), "It has more than the limit of 150,000,000 pixels"),
        (load_audio, None, "No such file"),
        (load_audio, b"", "The file is empty"),
        (load_audio, b"<html>" * 9, "Format not recognised"),
        (load_audio, recorded(tone(8000), 8000)[:4000], "It is cut short"),
        (load_audio, recorded(np.zeros(0), 8000), "It has no samples"),
        (load_audio, recorded(np.full(9, np.nan), 8000, subtype="FLOAT"), "It holds NaN"),
        (audio_seconds, recorded(np.zeros(9), 1), "Its sampling rate is 1,"),
    ],
    ids=range(16),
)
def test_a_bad_file_is_named(tmp_path, load, content, message):
    path = tmp_path / "media"
    if content is not None:
        content(path) if callable(content) else path.write_bytes(content)
    with pytest.raises(OptimusError, match=f"{path} cannot be read: {message}"):
        load(path)


@pytest.mark.parametrize(("rate", "kind"), [(8000, "WAV"), (16_000, "WAV"), (44_100, "FLAC")])
def test_audio_is_mixed_down_and_resampled(rate, kind):
    too_high = tone(rate, 15_000) if rate > 30_000 else 0  # It must be filtered out, not folded down.
    source = recorded(np.stack([2 * tone(rate), too_high + np.zeros(rate // 2)], axis=1), rate, kind)
    values = load_audio(source, 16_000)
    assert (values.dtype, values.shape, audio_seconds(source)) == (np.float32, (8000,), 0.5)
    np.testing.assert_allclose(values[100:-100], tone(16_000)[100:-100], atol=2e-3)


def test_audio_limits(monkeypatch):
    source = recorded(tone(8000), 8000)
    with pytest.raises(OptimusError, match="rate must be a whole number"):
        load_audio(source, 0)
    monkeypatch.setattr(limits, "AUDIO_VALUES", 3999)
    with pytest.raises(OptimusError, match="limit of 3,999 samples"):
        audio_seconds(source)


@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "libx264"), ("a.webm", "libvpx"), ("a.avi", "mpeg4")])
def test_a_videos_frames_are_spread_from_first_to_last(tmp_path, name, codec):
    path = save_video(tmp_path / name, 241, codec)
    for source, fps, most, wanted in [
        (path, 2, 4, [0, 80, 160, 240]),
        (path.read_bytes(), 0.3, 64, range(0, 241, 40)),
    ]:
        frames = load_video(source, fps, most)
        assert video_metadata(source, fps, most)["frames_indices"] == list(wanted)
        assert [frame.getpixel((9, 9))[1] for frame in frames] == pytest.approx(wanted, abs=4)
        assert {(frame.mode, frame.size) for frame in frames} == {("RGB", (32, 16))}


@pytest.mark.parametrize(
    ("name", "first", "sound", "wanted"),
    [
        ("a.ts", 0, 0, [0, 124, 249]),
        ("a.flv", 0, 0, [0, 124, 249]),
        ("a.mkv", 50, 0, [0, 124, 249]),
        ("a.mkv", 0, 50, [0, 249, 249]),
    ],
)
def test_a_whole_video_is_not_taken_for_cut_short(tmp_path, name, first, sound, wanted):
    with av.open(tmp_path / name, "w") as file:
        video = file.add_stream("libx264", 10, width=32, height=16, options={"g": "20"})
        audio = sound and file.add_stream("aac", 8000, layout="mono")
        for number in range(250):
            frame = av.VideoFrame.from_ndarray(np.full((16, 32, 3), number, np.uint8))
            frame.pts = first + number
            file.mux(video.encode(frame))
        file.mux(video.encode())
        if sound:
            frame = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * sound), np.float32), "fltp", "mono")
            frame.sample_rate, frame.pts = 8000, 0
            file.mux([*audio.encode(frame), *audio.encode()])
    assert [frame.getpixel((9, 9))[1] for frame in load_video(tmp_path / name, 2, 3)] == pytest.approx(wanted, abs=5)


def test_an_animation_may_hold_its_last_frame(tmp_path):
    frames = [Image.new("L", (8, 8), shade) for shade in (0, 99, 200)]
    frames[0].save(tmp_path / "a.gif", save_all=True, append_images=frames[1:], duration=[100, 100, 5000])
    assert [frame.getpixel((0, 0))[0] for frame in load_video(tmp_path / "a.gif", 2, 2)] == [0, 200]


def test_a_phones_video_is_turned_upright(tmp_path):
    data = save_video(tmp_path / "a.mp4", 3).read_bytes()
    at = data.index(b"tkhd") + 44  # the display matrix
    turned = data[:at] + struct.pack(">5i", 0, 2**16, 0, -(2**16), 0) + data[at + 20 :]
    assert [frame.size for frame in load_video(turned)] == [(16, 32)] * 2


def test_a_bad_video_is_named_and_a_playlist_is_not_followed(tmp_path):
    whole = save_video(tmp_path / "a.mp4", 200, movflags="faststart").read_bytes()
    for content, message in [
        (whole[: whole.index(b"mdat") + 300], "cut short|Invalid data"),
        (recorded(tone(8000), 8000, "OGG"), "no video stream"),
        (f"ffconcat version 1.0\nfile {tmp_path}/a.mp4\n".encode(), "Invalid"),
        (b"<html>", "Invalid data"),
    ]:
        (tmp_path / "bad").write_bytes(content)
        with pytest.raises(OptimusError, match=f"The video {tmp_path}/bad cannot be read: .*({message})"):
            load_video(tmp_path / "bad")


SEEDS = [
    *((load_image, encoded(NOISE, kind)) for kind in ("JPEG", "PNG", "GIF", "WEBP", "TIFF", "BMP")),
    *((load_audio, recorded(tone(2000), 8000, kind)) for kind in ("WAV", "FLAC", "OGG")),
]


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=200)
@given(st.sampled_from(SEEDS), st.dictionaries(st.integers(0, 200), st.integers(0, 255)), st.integers(1, 5000))
def test_damaged_media_are_decoded_or_named(seed, edits, length):
    load, data = seed
    source = bytes(edits.get(at, byte) for at, byte in enumerate(data[:length]))
    try:
        result = load(source)
    except OptimusError as error:
        assert "in the row cannot be read" in str(error)
    else:
        assert result.mode == "RGB" if load is load_image else np.isfinite(result).all()


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        picture, ok = encoded(NOISE, "PNG"), b"HTTP/1.0 200 OK\r\n"
        start, repeated = {
            "/caf%C3%A9%201.png": (ok + b"\r\n" + picture, b""),
            "/moved": (b"HTTP/1.0 302 Found\r\nLocation: /caf%C3%A9%201.png\r\n\r\n", b"x"),
            "/ftp": (b"HTTP/1.0 302 Found\r\nLocation: ftp://127.0.0.1:%d/\r\n\r\n" % self.server.server_port, b""),
            "/short": (ok + b"Content-Length: 9000\r\n\r\n" + picture, b""),
            "/large": (ok + b"Content-Length: 99999999\r\n\r\n", b""),
            "/endless": (ok + b"\r\n", b"x" * 50_000),
            "/slow-body": (ok + b"\r\n", b"x"),
            "/slow-header": (ok, b"x"),
        }.get(self.path, (b"HTTP/1.0 404 Not Found\r\n\r\n", b""))
        with contextlib.suppress(OSError):
            self.wfile.write(start)
            while repeated and self.server.asked:
                self.wfile.write(repeated)
                time.sleep(0.01)


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        running.asked, running.url = [], f"http://127.0.0.1:{running.server_port}"
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield running
        running.asked.clear()  # which ends the endless answers
        running.shutdown()


def test_urls_are_fetched_only_when_allowed(tmp_path, server):
    path, urls = tmp_path / "data", [f"{server.url}/café 1.png", f"{server.url}/moved"]
    path.write_text(json.dumps({"images": urls, "text": "A"}))
    for refused in (lambda: read_manifest(path), lambda: load_image(urls[0]), lambda: load_audio(urls[0])):
        with pytest.raises(OptimusError, match="allow_urls=true"):
            refused()
    sample = read_manifest(path, allow_urls=True)[0]
    assert not server.asked
    assert [load_image(image).tobytes() for image in sample.images] == [NOISE.tobytes()] * 2


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("gone", "404"),
        ("ftp", "not HTTP"),
        ("short", "not completed"),
        ("large", "limit of 100,000 bytes"),
        ("endless", "limit of 100,000 bytes"),
        ("slow-body", "limit of 0.2 seconds"),
        ("slow-header", "limit of 0.2 seconds"),
    ],
)
def test_a_download_ends_within_its_limits(server, monkeypatch, name, message):
    monkeypatch.setattr(limits, "DOWNLOAD_BYTES", 100_000)
    monkeypatch.setattr(limits, "DOWNLOAD_SECONDS", 0.2 if "slow" in name else 30)
    sample = parse_row({"image": f"{server.url}/{name}", "text": "A"}, None, "here", allow_urls=True)
    with pytest.raises(OptimusError, match=f"{server.url}/{name} cannot be read: .*{message}"):
        load_image(sample.images[0])
