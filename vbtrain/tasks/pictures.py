"""Read an image file as a viewer would show it."""

import functools
import io
from contextlib import suppress

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps

from vbtrain.errors import InputError

EXTENSIONS = (".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")


def read_image(path: str) -> Image.Image:
    """Return the image upright, in 8-bit sRGB, and with any transparent parts over white."""
    try:
        with Image.open(path) as image:
            image.load()
            return _as_shown(image, path)
    except InputError:
        raise
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"{path} cannot be read as an image ({type(error).__name__}). Replace or remove it.") from None


def _as_shown(image: Image.Image, path: str) -> Image.Image:
    with suppress(Exception):  # damaged EXIF data raises errors of many types, and viewers pass over it
        ImageOps.exif_transpose(image, in_place=True)
    profile = image.info.get("icc_profile")
    if image.mode == "F" or image.mode.startswith("I"):
        image = _to_eight_bits(image, path)
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    colours = _to_srgb(image, profile)
    return Image.composite(colours, Image.new("RGB", image.size, "white"), alpha) if alpha else colours


def _to_eight_bits(image: Image.Image, path: str) -> Image.Image:
    """Scale a grey image with wider samples so that its white becomes 255. PIL's own conversion would clip it."""
    pixels = np.asarray(image)
    tags = getattr(image, "tag_v2", {})  # only TIFF has them
    bits = tags.get(ExifTags.Base.BitsPerSample, (16,))[0]
    levels = pixels / np.float32(1 if image.mode == "F" else 2**bits - 1)
    if (image.mode == "I" and tags) or not -0.01 <= levels.min() <= levels.max() <= 1.01:
        raise InputError(
            f"{path} holds values from {pixels.min():g} to {pixels.max():g}, and does not say which of them is white. "
            "Save it with 8 or 16 unsigned bits, or as floats from 0 to 1."
        )
    if tags.get(ExifTags.Base.PhotometricInterpretation) == 0:  # zero is white
        levels = 1 - levels
    grey = Image.fromarray((levels.clip(0, 1) * 255).round().astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(pixels != image.info["transparency"]))
    return grey


def _to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """Return the image's colours, without its transparency."""
    image.info.pop("transparency", None)
    mode = {"L": "L", "LA": "L", "1": "L", "CMYK": "CMYK"}.get(image.mode, "RGB")
    transform = _transform_to_srgb(profile, mode) if profile else None
    return transform.apply(image.convert(mode)) if transform else image.convert("RGB")


@functools.lru_cache(maxsize=16)
def _transform_to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return None if the profile is sRGB already, or is damaged or does not fit the image."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if "srgb" in (source.profile.profile_description or "").lower():
            return None
        return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, ImageCms.PyCMSError):
        return None
