"""`image-folder` reads an image as a viewer shows it."""

import struct

import numpy as np
import pytest
from PIL import Image, ImageCms

from vbtrain.errors import InputError
from vbtrain.tasks.data import build_data
from vbtrain.tasks.pictures import read_image

RGB = np.random.default_rng(0).integers(256, size=(6, 8, 3), dtype=np.uint8)
GREY = RGB[..., 0]
WIDE = GREY.astype(np.uint16) * 257


def shown(path, image, **options):
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(path, **options)
    result = read_image(str(path))
    assert result.mode == "RGB"
    return np.asarray(result).astype(int)


@pytest.mark.parametrize(
    ("name", "pixels"),
    [
        ("a.png", WIDE),
        ("a.tif", WIDE),
        ("a.tif", WIDE.astype(">u2")),
        ("a.pgm", WIDE),
        ("a.tif", GREY / np.float32(255)),
    ],
)
def test_wide_samples_are_scaled_and_not_clipped(tmp_path, name, pixels):
    assert (shown(tmp_path / name, pixels) == GREY[..., None]).all()


@pytest.mark.parametrize("pixels", [GREY.astype(np.int32), GREY.astype(np.float32), GREY * np.float32("nan")])
def test_an_image_without_a_white_is_refused(tmp_path, pixels):
    with pytest.raises(InputError, match=r"a\.tif holds values from"):
        shown(tmp_path / "a.tif", pixels)


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.webp"])
def test_orientation(tmp_path, name):
    exif = Image.Exif()
    for orientation, stored in [(6, np.rot90(RGB)), (3, np.rot90(RGB, 2)), (2, RGB[:, ::-1])]:
        exif[0x0112] = orientation
        assert (shown(tmp_path / name, stored, exif=exif, lossless=True) == RGB).all()


def test_damaged_metadata_is_passed_over(tmp_path):
    assert (shown(tmp_path / "a.png", RGB, exif=b"Exif\0\0junk", icc_profile=b"junk") == RGB).all()


def test_transparent_parts_are_shown_over_white(tmp_path):
    alpha = RGB[..., 1:2]
    for colours in (RGB, GREY[..., None]):
        expected = colours * (alpha / 255) + (255 - alpha)
        assert np.abs(shown(tmp_path / "a.png", np.concatenate([colours, alpha], 2)) - expected).max() <= 1
    palette = Image.fromarray(np.array([[0, 1]], np.uint8))
    palette.putpalette([10, 20, 30, 40, 50, 60])
    for name in ("a.png", "a.gif"):
        assert shown(tmp_path / name, palette, transparency=1).tolist() == [[[10, 20, 30], [255] * 3]]
    wide = np.array([[2570, 2571]], np.uint16)
    assert shown(tmp_path / "a.png", wide, transparency=2571).tolist() == [[[10] * 3, [255] * 3]]


@pytest.mark.parametrize(("mode", "name"), [("CMYK", "a.jpg"), ("CMYK", "a.tif"), ("LAB", "a.tif"), ("1", "a.png")])
def test_other_colour_modes(tmp_path, mode, name):
    colour = (255, 255, 255) if mode == "1" else (200, 80, 40)
    assert np.abs(shown(tmp_path / name, Image.new("RGB", (8, 8), colour).convert(mode)) - colour).max() <= 3


def test_a_colour_profile_is_applied(tmp_path):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    assert (shown(tmp_path / "a.png", RGB, icc_profile=srgb) == RGB).all()
    swapped = srgb.replace(b"rXYZ", b"temp").replace(b"bXYZ", b"rXYZ").replace(b"temp", b"bXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))
    assert np.abs(shown(tmp_path / "a.png", RGB, icc_profile=swapped) - RGB[..., ::-1]).max() <= 2


def test_a_folder_gives_the_same_tensor_for_8_and_16_bits(tmp_path):
    (tmp_path / "class").mkdir()
    for name, pixels in [("a.png", GREY), ("b.png", WIDE), ("c.GIF", GREY)]:
        Image.fromarray(pixels).save(tmp_path / "class" / name)
    first, second, third = (
        image for image, _ in build_data("image-folder", "train", {"root": str(tmp_path), "size": 8})
    )
    assert first.equal(second) and first.equal(third)


def test_an_image_that_claims_a_huge_size_is_refused(tmp_path):
    Image.fromarray(RGB).save(tmp_path / "a.bmp")
    content = (tmp_path / "a.bmp").read_bytes()
    (tmp_path / "a.bmp").write_bytes(content[:18] + struct.pack("<ii", 60_000, 60_000) + content[26:])
    with pytest.raises(InputError, match=r"a\.bmp cannot be read"):
        read_image(str(tmp_path / "a.bmp"))
