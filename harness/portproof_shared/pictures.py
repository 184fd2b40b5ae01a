"""The probe images for `preprocess`, made with NumPy and the standard library alone."""

import os
import struct
import zlib
from typing import Dict, List, NamedTuple, Optional, Sequence, Tuple

import numpy as np

Size = Tuple[int, int]  # rows, columns
Header = NamedTuple("Header", [("size", Size), ("grey", bool), ("lossy", bool)])

# Twice the colours that a linear map needs, so that the rest test it.
FLAT_COLOURS = {
    "black": (0, 0, 0),
    "white": (255, 255, 255),
    "red": (255, 0, 0),
    "green": (0, 255, 0),
    "blue": (0, 0, 255),
    "orange": (230, 128, 20),
    "teal": (70, 170, 200),
    "plum": (150, 40, 110),
}
# Patterns along one axis show where each output pixel comes from, and through which kernel.
PATTERNS = ("across", "down", "columns", "rows", "texture")
ODD_FILES = {
    "greyscale.png": "a greyscale file",
    "alpha.png": "a file with an alpha channel",
    "tiny.png": "a file of 5 x 7 pixels",
    "photo.jpg": "a JPEG file",
    "rotated.jpg": "a JPEG file with an EXIF rotation",
}
_PNG = b"\x89PNG\r\n\x1a\n"
_EXIF_QUARTER_TURN = b"Exif\0\0MM\0*" + struct.pack(">IHHHIHHI", 8, 1, 0x0112, 3, 1, 6, 0, 0)


def ramp(length: int) -> np.ndarray:
    return np.round(np.linspace(0, 255, length))


def stripes(length: int) -> np.ndarray:
    """Detail at every scale, so that some survives any shrinking; mid-range, so that no overshoot is clipped."""
    state = np.random.RandomState(length)
    signal = sum(np.repeat(state.uniform(-1, 1, length), width)[:length] for width in (1, 3, 11, 29))
    return np.round(np.interp(signal, np.percentile(signal, [5, 95]), [48, 208]))


def pattern(kind: str, size: Sequence[int], grey: bool = False) -> np.ndarray:
    """One of FLAT_COLOURS or PATTERNS, as (rows, columns, channels) of uint8."""
    rows, columns = size
    if kind in FLAT_COLOURS:
        values = np.array(FLAT_COLOURS[kind])
    elif kind == "texture":
        values = np.random.RandomState(0).randint(-32, 33, (rows, columns, 3))
        values = values + (stripes(rows)[:, None, None] + stripes(columns)[:, None]) // 2 + [12, 0, -12]
    else:
        signal = ramp if kind in ("across", "down") else stripes
        values = signal(columns)[:, None] if kind in ("across", "columns") else signal(rows)[:, None, None]
    pixels = np.broadcast_to(values, (rows, columns, 3)).astype(np.uint8)
    return pixels[..., :1] if grey else pixels


def encode_png(pixels: np.ndarray) -> bytes:
    def chunk(kind: bytes, body: bytes) -> bytes:
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    rows, columns, channels = pixels.shape
    header = struct.pack(">IIBBBBB", columns, rows, 8, {1: 0, 3: 2, 4: 6}[channels], 0, 0, 0)
    unfiltered = np.concatenate([np.zeros((rows, 1), np.uint8), pixels.reshape(rows, -1)], axis=1)
    return _PNG + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(unfiltered.tobytes(), 1)) + chunk(b"IEND", b"")


def probe_name(kind: str, size: Sequence[int]) -> str:
    return "{}-{}x{}.png".format(kind, *size)


def probe_files(sizes: List[Size], grey: bool) -> Dict[str, bytes]:
    """Every probe's contents, by file name."""
    if not sizes:
        return {}
    wanted = [(kind, sizes[0]) for kind in FLAT_COLOURS] + [(kind, size) for size in sizes for kind in PATTERNS]
    files = {probe_name(kind, size): encode_png(pattern(kind, size, grey)) for kind, size in wanted}
    with open(os.path.join(os.path.dirname(__file__), "probe.jpg"), "rb") as file:
        photo = file.read()
    exif = b"\xff\xe1" + struct.pack(">H", len(_EXIF_QUARTER_TURN) + 2) + _EXIF_QUARTER_TURN
    with_alpha = np.concatenate([pattern("texture", sizes[0]), pattern("across", sizes[0], grey=True)], axis=2)
    files["greyscale.png"] = encode_png(pattern("texture", sizes[0], grey=True))
    files["alpha.png"] = encode_png(with_alpha)
    files["tiny.png"] = encode_png(pattern("texture", (5, 7), grey))
    files["photo.jpg"] = photo
    files["rotated.jpg"] = photo[:2] + exif + photo[2:]
    return files


def read_header(path: str) -> Optional[Header]:
    """What an 8-bit PNG, JPEG or BMP file holds; None for any other file, which our probes would not resemble."""
    try:
        with open(path, "rb") as file:
            data = file.read(1 << 20)
        if data.startswith(_PNG):
            columns, rows, depth, colour_type = struct.unpack_from(">IIBB", data, 16)
            return Header((rows, columns), colour_type in (0, 4), False) if depth == 8 else None
        if data.startswith(b"BM") and path.lower().endswith(".bmp"):
            columns, rows, _, bits = struct.unpack_from("<iiHH", data, 18)
            return Header((abs(rows), columns), bits == 8, False)
        return _jpeg_header(data) if data.startswith(b"\xff\xd8") else None
    except (OSError, struct.error):
        return None  # the user's own function will say what is wrong with the file


def _jpeg_header(data: bytes) -> Header:
    position = 2
    while True:
        marker, length = struct.unpack_from(">xBH", data, position)
        if marker in (0xC0, 0xC1, 0xC2):
            rows, columns, channels = struct.unpack_from(">HHB", data, position + 5)
            return Header((rows, columns), channels == 1, True)
        position += 2 + length
