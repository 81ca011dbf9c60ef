import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from ppcomo.data.images import UnreadableImage, find_images, read_image

ORANGE, GREY, WHITE = (250, 120, 10), (100, 100, 100), (255, 255, 255)


def filled(mode, colour):
    return Image.new(mode, (6, 4), colour)


@pytest.mark.parametrize(
    ("image", "options", "seen"),
    [
        (filled("RGB", ORANGE), {"format": "PNG"}, ORANGE),
        (filled("RGB", ORANGE), {"format": "BMP"}, ORANGE),
        (filled("RGB", ORANGE), {"format": "GIF"}, ORANGE),
        (filled("RGB", ORANGE), {"format": "WEBP", "lossless": True}, ORANGE),
        (filled("RGB", ORANGE).convert("CMYK"), {"format": "JPEG", "quality": 100}, ORANGE),
        (filled("RGBA", (*ORANGE, 255)), {"format": "PNG"}, ORANGE),
        (filled("RGBA", (*ORANGE, 0)), {"format": "PNG"}, WHITE),
        (filled("P", 0), {"format": "PNG", "transparency": 0}, WHITE),
        (filled("L", 100), {"format": "JPEG"}, GREY),
        (filled("LA", (100, 255)), {"format": "PNG"}, GREY),
        (filled("1", 1), {"format": "PNG"}, WHITE),
        (filled("I;16", 100 * 257), {"format": "PNG"}, GREY),
        (filled("I;16", 100 * 257), {"format": "TIFF"}, GREY),
        (filled("F", 100 / 255), {"format": "TIFF"}, GREY),
    ],
)
def test_any_mode_under_any_suffix_is_what_a_viewer_shows(image, options, seen):
    image.save("photo.jpg", **options)
    pixels = read_image("photo.jpg")
    assert (pixels.shape, pixels.dtype) == ((4, 6, 3), np.uint8)
    np.testing.assert_allclose(pixels, np.broadcast_to(seen, (4, 6, 3)), atol=1)


def test_the_orientation_tag_is_followed():
    upright = np.random.default_rng(0).integers(256, size=(6, 4, 3), dtype=np.uint8)
    exif = Image.Exif()
    exif[0x0112] = 6  # To be turned a quarter clockwise.
    Image.fromarray(np.rot90(upright)).save("photo.png", exif=exif)
    np.testing.assert_array_equal(read_image("photo.png"), upright)


@pytest.mark.parametrize("suffix", [".jpg", ".png"])
def test_a_cut_off_image_is_refused(suffix):
    path = Path("photo" + suffix)
    Image.effect_noise((64, 64), 50).save(path)
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(UnreadableImage, match=path.name):
        read_image(path)


def test_an_absurd_size_is_refused_from_the_header():
    filled("L", 0).save("huge.png")
    data = Path("huge.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", 50_000, 50_000) + data[24:29]
    Path("huge.png").write_bytes(
        data[:12] + header + zlib.crc32(header).to_bytes(4, "big") + data[33:]
    )
    with pytest.raises(UnreadableImage, match="limit of 178956970 pixels"):
        read_image("huge.png")


def test_litter_is_ignored():
    litter = [".DS_Store", "Thumbs.db", "._a.jpg", ".ipynb_checkpoints/a.jpg", "__MACOSX/a.jpg"]
    for name in ["a.JPG", "deep/b.Png", *litter]:
        Path("cats", name).parent.mkdir(exist_ok=True)
        Path("cats", name).touch()
    Path("cats/deep/loop").symlink_to("..")
    assert list(find_images("cats")) == ["cats/a.JPG", "cats/deep/b.Png"]
