"""Photos as people have them, opened as the RGB picture that a viewer shows."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from pillow_heif import register_heif_opener

from valid_ext.errors import InputError

Size = tuple[int, int]  # width, height

_SIDEWAYS = (5, 6, 7, 8)  # the EXIF orientations that swap width and height

_SUFFIXES = {
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".heic", ".heif", ".avif"),
    *(".gif", ".bmp", ".tif", ".tiff", ".jp2", ".ppm", ".pgm"),
}

register_heif_opener()


def photos_in(folder: Path) -> list[Path]:
    """By name, with those in the folders within it. Hidden files and folders are passed over."""
    return sorted(
        path
        for path in folder.rglob("*")
        if path.suffix.lower() in _SUFFIXES and not path.is_dir()
        if not any(part.startswith(".") for part in path.relative_to(folder).parts)
    )


def open_photo(source: Path | bytes, size: Size | None = None) -> Image.Image:
    """Decode a photo: upright, 8-bit RGB, white wherever it was transparent, and scaled to any `size`."""
    with _opened(source) as stored:
        if size:  # A JPEG decodes straight to a half, a quarter or an eighth.
            stored.draft(None, (min(size),) * 2)
        ImageOps.exif_transpose(stored, in_place=True)
        photo = _to_rgb(stored)
        return photo.resize(size, Image.Resampling.LANCZOS, reducing_gap=3) if size else photo


def photo_size(source: Path | bytes) -> Size:
    """The size that `open_photo` gives, from the file's header."""
    with _opened(source) as stored:
        # Pillow turns a TIFF's size itself.
        sideways = stored.format != "TIFF" and stored.getexif().get(ExifTags.Base.Orientation) in _SIDEWAYS
        return (stored.height, stored.width) if sideways else stored.size


@contextmanager
def _opened(source: Path | bytes) -> Iterator[Image.Image]:
    name = "the embedded photo" if isinstance(source, bytes) else source
    try:
        with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source) as stored:
            yield stored
    except FileNotFoundError:
        raise InputError(f"there is no photo at {name}") from None
    except UnidentifiedImageError:
        raise InputError(f"{name} is not a picture in a format that Pillow reads") from None
    except Image.DecompressionBombError as error:
        raise InputError(f"{name} is too large; scale it down. {error}") from None
    except MemoryError:  # no fault of the photo's
        raise
    except Exception as error:  # Each of Pillow's decoders has its own errors for a damaged file.
        raise InputError(f"{name} cannot be opened: {error}") from error


def _to_rgb(photo: Image.Image) -> Image.Image:
    if photo.mode.startswith(("I", "F")):  # `convert` alone would clip these at 255.
        photo = _to_grey(photo)
    elif photo.has_transparency_data:
        photo = Image.alpha_composite(Image.new("RGBA", photo.size, "white"), photo.convert("RGBA"))
    return photo.convert("RGB")


def _to_grey(photo: Image.Image) -> Image.Image:
    """Deep grey states no white. It is the usual one that the values come near, or else their largest."""
    values = np.asarray(photo)
    if photo.mode == "I" and photo.format == "TIFF":
        signed = photo.getexif().get(ExifTags.Base.SampleFormat) == 2
        values = values if signed else values.view(np.uint32)  # Pillow takes both for signed
    values = values.astype(np.float64)
    finite = values[np.isfinite(values)]
    black, white = (finite.min(), finite.max()) if finite.size else (0, 0)
    # A dark 16-bit photo stays dark, unless it fits in the 12 bits that many sensors fill.
    least_for_16_bits = 4095 if photo.mode.startswith("I;16") else 65535 / 4
    for least, usual in ((1 / 4, 1), (255 / 4, 255), (least_for_16_bits, 65535)):
        if black >= 0 and least < white <= usual:
            black, white = 0, usual
    shades = (np.nan_to_num(values, nan=black).clip(black, white) - black) * (255 / (white - black or 1))
    return Image.fromarray(shades.round().astype(np.uint8))
