"""An image reads as it looks, however it is stored."""

import io

import PIL.Image
import pytest

from sluice._data import chat
from sluice._data.errors import RecordError
from sluice._data.images import Image, placed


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


@pytest.mark.parametrize(("mode", "value"), [("F", 0.5), ("I", 200)])
def test_a_tiff_of_unknown_range_is_refused_and_not_read_as_black(mode, value):
    file = io.BytesIO()
    PIL.Image.new(mode, (3, 2), value).save(file, "TIFF")
    with pytest.raises(RecordError, match="32 bits"):
        Image(file.getvalue()).pixels()


@pytest.mark.parametrize("name", ["[1] cat.png", "~1.png"])
def test_a_name_may_start_as_a_list_or_a_home_folder_does(tmp_path, name):
    (tmp_path / name).write_bytes(b"pixels")
    record = chat.from_record("completion", {"prompt": "q", "completion": "a", "images": name})
    assert placed(record, tmp_path).messages[0].images == (Image(b"pixels", tmp_path / name),)
