import io
import struct

import numpy as np
import pytest
from PIL import ExifTags, Image

from valid_ext.errors import InputError
from valid_ext.photos import open_photo, photo_size


def encoded(photo, kind="PNG", **options):
    buffer = io.BytesIO()
    photo.save(buffer, kind, **options)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("mode", "colour", "kind", "expected"),
    [
        ("L", 100, "JPEG", (100, 100, 100)),
        ("1", 1, "PNG", (255, 255, 255)),
        ("I;16", 100 * 257, "PNG", (100, 100, 100)),
        ("I;16B", 100 * 257, "TIFF", (100, 100, 100)),
        ("CMYK", (0, 255, 255, 0), "JPEG", (255, 0, 0)),
        ("P", (10, 20, 30), "GIF", (10, 20, 30)),
        ("RGBA", (0, 0, 0, 0), "PNG", (255, 255, 255)),
        ("RGBA", (255, 0, 0, 128), "PNG", (255, 127, 127)),
        ("LA", (0, 0), "PNG", (255, 255, 255)),
    ],
)
def test_every_mode_becomes_the_colour_that_a_viewer_shows(mode, colour, kind, expected):
    photo = open_photo(encoded(Image.new(mode, (8, 8), colour), kind))
    assert photo.mode == "RGB"
    assert photo.getpixel((0, 0)) == expected


def test_a_transparent_palette_entry_is_white():
    photo = open_photo(encoded(Image.new("P", (8, 8), (10, 20, 30)), transparency=0))
    assert photo.getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize(
    ("dtype", "black", "white"),
    [
        ("f4", 0, 1),
        ("f4", 0, 1.02),
        ("f4", 0, 255),
        ("f4", -3, 3),
        ("f4", 0, 1e-3),
        ("i4", 0, 255),
        ("i4", 0, 65535),
        ("i4", -1020, 3060),
        ("i4", 0, 2**31 - 128),
        ("u2", 0, 255),
        ("u2", 0, 4080),
    ],
)
def test_deep_grey_keeps_every_shade(dtype, black, white):
    stored = Image.fromarray(np.linspace([black], [white], 256).T.astype(dtype))
    assert np.asarray(open_photo(encoded(stored, "TIFF")))[0, :, 0].tolist() == list(range(256))


def test_deep_grey_that_is_unsigned_has_gaps_or_stops_short_of_white():
    def shades(values, dtype):
        data = encoded(Image.fromarray(np.array([values], dtype)), "TIFF")
        if dtype == "u4":  # Pillow writes SampleFormat as signed.
            data = data.replace(struct.pack("<HHII", 339, 3, 1, 2), struct.pack("<HHII", 339, 3, 1, 1))
        return np.asarray(open_photo(data))[0, :, 0].tolist()

    assert shades([0, 2**30, 2**32 - 1], "u4") == [0, 64, 255]
    assert shades([0.2, 0.4, np.nan, np.inf], "f4") == [51, 102, 0, 255]
    assert shades([20 * 257, 30 * 257], "u2") == [20, 30]


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "TIFF", "WEBP", "HEIF"])
@pytest.mark.parametrize("size", [None, (16, 32)])
def test_photos_come_upright_at_any_size(kind, size):
    stored, exif = Image.new("RGB", (128, 64), "blue"), Image.Exif()
    stored.paste("red", (0, 0, 64, 32))
    exif[ExifTags.Base.Orientation] = 6
    data = encoded(stored, kind, exif=exif.tobytes())
    photo = open_photo(data, size)
    assert photo_size(data) == (64, 128)
    assert photo.size == (size or (64, 128))
    assert photo.getpixel((photo.width - 2, 1)) == pytest.approx((255, 0, 0), abs=8)
    assert photo.getpixel((1, 1)) == pytest.approx((0, 0, 255), abs=8)


def test_a_bad_photo_is_named(tmp_path, monkeypatch):
    noise = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)
    whole = encoded(Image.fromarray(noise), "JPEG")
    (tmp_path / "cut.jpg").write_bytes(whole[: len(whole) // 2])
    (tmp_path / "page.jpg").write_text("<html>")
    for name in ("cut.jpg", "page.jpg", "absent.jpg"):
        for size in (None, (8, 8)):
            with pytest.raises(InputError, match=name):
                open_photo(tmp_path / name, size)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    with pytest.raises(InputError, match="too large"):
        open_photo(whole)
