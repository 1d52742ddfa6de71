"""An image reads as it looks, however it is stored."""

import io

import PIL.Image
import pytest

from sluice._data.images import Image


@pytest.mark.parametrize(
    ("mode", "stored", "seen"),
    [
        ("I;16", 128 * 257, (128, 128, 128)),
        ("RGBA", (0, 0, 0, 0), (255, 255, 255)),
        ("LA", (7, 255), (7, 7, 7)),
        ("1", 1, (255, 255, 255)),
    ],
)
def test_a_png_of_any_mode_keeps_its_colour(mode, stored, seen):
    file = io.BytesIO()
    PIL.Image.new(mode, (3, 2), stored).save(file, "PNG")
    assert Image(file.getvalue()).pixels().getpixel((0, 0)) == seen
