"""What the readers refuse, so that no file exhausts memory or time. docs/data.md states the same figures."""

ROW_CHARACTERS = 64 * 2**20
PYTHON_CELL_CHARACTERS = 2**20  # Python's parser needs hundreds of bytes for each.
NESTING = 64
PIXELS = 150_000_000
AUDIO_VALUES = 2**29  # samples of all channels
AUDIO_RATES = range(1_000, 768_001)
DOWNLOAD_BYTES = 256 * 2**20
DOWNLOAD_SECONDS = 60.0
PATTERN_NAMES = 1_000_000
EXPANSION, EXPANDED_BYTES = 200, 2**30  # A compressed file may expand by this factor, or to this size.
