"""Images in chats: where they stand, how they are read, and the tokens that a model gives them.

A token file keeps a record's images as its attachment: a line of their checksums, and a list in
JSON of each one's path or bytes. Pixels are made only when the record is trained.
"""

import base64
import dataclasses
import hashlib
import io
import json
import os
import re
import urllib.parse
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sluice._data import library
from sluice._data.chat import Chat
from sluice._data.errors import InputError, RecordError, excerpt, summary
from sluice._data.parts import IMAGE_MARK
from sluice._data.turns import Transcript

MAX_BYTES = 64 << 20
MAX_PIXELS = 100_000_000
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
TAG = "<image>"  # LLaMA-Factory's and ms-swift's
BASE64_STARTS = ("/9j/", "iVBORw0KGg", "UklGR", "R0lGOD")  # of JPEG, PNG, WebP and GIF
ADDRESS = re.compile(r"[a-z][a-z0-9+.-]*://", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class Image:
    """An image file's bytes, and its path if it has one."""

    content: bytes
    path: Path | None = None

    @classmethod
    def find(cls, given: object, folder: Path) -> "Image":
        """A relative path starts from the data file's `folder`, or else from the current one."""
        if isinstance(given, dict):
            if given.get("type") == "base64":
                return cls(_decoded(str(given.get("data"))))
            inner = next((given[key] for key in ("bytes", "url", "path") if given.get(key)), None)
            is_encoded = isinstance(inner, str) and inner is given.get("bytes")
            return cls(_decoded(str(inner))) if is_encoded else cls.find(inner, folder)
        if isinstance(given, bytes):
            return cls(given)
        if not isinstance(given, str) or not given.strip():
            raise RecordError(
                f"has the image {excerpt(given)}; expected a path, bytes or a data: URL"
            )
        if given.startswith("data:"):
            return cls(_decoded(given.partition(",")[2]))
        if given.startswith(BASE64_STARTS) and "." not in given:
            return cls(_decoded(given))
        if given.startswith("file://"):
            given = urllib.parse.unquote(given.removeprefix("file://"))
        elif ADDRESS.match(given):
            raise RecordError(
                f"has the image {excerpt(given)}, and Sluice fetches no address. Download it, and "
                "give its path"
            )
        try:
            # Path.expanduser() would raise for a name such as ~1.png.
            places = [folder / given, Path(os.path.expanduser(given))]  # noqa: PTH111
            return cls.read(next(filter(Path.exists, places), places[0]).absolute())
        except (OSError, ValueError) as problem:
            raise RecordError(
                f"has the image {excerpt(given)}, which cannot be read: {summary(problem)}"
            ) from None

    @classmethod
    def read(cls, path: Path) -> "Image":
        if not path.is_file():
            raise FileNotFoundError(f"{path} is not a file")
        with path.open("rb") as file:
            return cls(file.read(MAX_BYTES + 1), path)

    def pixels(self) -> Any:
        """Upright, and in RGB."""
        import PIL.Image
        import PIL.ImageOps

        name = f'the image "{self.path}"' if self.path else "an image"
        if len(self.content) > MAX_BYTES:
            raise RecordError(
                f"has {name}, which is over the limit of {MAX_BYTES >> 20} MiB. Shrink it"
            )
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", PIL.Image.DecompressionBombWarning)
                image = PIL.Image.open(io.BytesIO(self.content), formats=FORMATS)
            if image.mode in ("I", "F"):
                raise RecordError(
                    f"has {name}, whose 32 bits a pixel have no known range. Save it with 8 or 16"
                )
            if image.width * image.height <= MAX_PIXELS:
                return _in_rgb(PIL.ImageOps.exif_transpose(image))
        except PIL.Image.DecompressionBombError:
            pass
        except PIL.UnidentifiedImageError:
            raise RecordError(
                f"has {name}, which is none of {', '.join(FORMATS)}. Convert it"
            ) from None
        except (OSError, SyntaxError, ValueError) as problem:
            raise RecordError(f"has {name}, which is broken: {summary(problem)}") from None
        raise RecordError(
            f"has {name}, which is over the limit of {MAX_PIXELS:,} pixels. Shrink it"
        )

    def reference(self) -> dict[str, str]:
        if self.path is None:
            return {"bytes": base64.b64encode(self.content).decode()}
        return {"path": str(self.path)}

    def checksum(self) -> str:
        return hashlib.sha256(self.content).hexdigest()


def _in_rgb(image: Any) -> Any:
    """Plain converting would leave 16 bits nearly all white, and a transparent ground black."""
    import PIL.Image

    if image.mode.startswith("I"):
        image = image.convert("I").point(lambda value: value / 257)
    if image.has_transparency_data:
        ground = PIL.Image.new("RGBA", image.size, "white")
        image = PIL.Image.alpha_composite(ground, image.convert("RGBA"))
    return image.convert("RGB")


def _decoded(text: str) -> bytes:
    try:
        return base64.b64decode(text)
    except ValueError:
        raise RecordError(f"has the image {excerpt(text)}, which is not base64") from None


def attachment_of(images: Sequence[Image]) -> str:
    checksums = " ".join(it.checksum() for it in images)
    return checksums and f"{checksums}\n{json.dumps([it.reference() for it in images])}"


def attached(attachment: str) -> list[Image]:
    """An InputError if a file is no longer what was tokenized."""
    checksums, references = attachment.split("\n")
    try:
        images = [Image.find(it, Path()) for it in json.loads(references)]
    except RecordError as problem:
        raise InputError(f"a record {problem}") from None
    for image, checksum in zip(images, checksums.split(), strict=True):
        if image.checksum() != checksum:
            raise InputError(
                f'the image "{image.path}" has changed since the data was prepared. Put it back, '
                "and run the command again"
            )
    return images


def placed(chat: Chat, folder: Path) -> Chat:
    """With every image read, and in its message.

    Those of the `images` column fill the parts that have none, or else the tags in the text. With
    neither, they open the first question, as in TRL.
    """
    messages = list(chat.messages)
    open_parts = sum(it is None for message in messages for it in message.images)
    if chat.images and not open_parts:
        if any(message.images for message in messages):
            raise RecordError("has images both in its messages and in a column. Keep one of them")
        asking = [at for at, it in enumerate(messages) if it.role != "assistant" and TAG in it.text]
        first = next((at for at, it in enumerate(messages) if it.role == "user"), 0)
        for at in asking or [first]:
            text = messages[at].text
            text = text.replace(TAG, IMAGE_MARK) if asking else IMAGE_MARK * len(chat.images) + text
            messages[at] = dataclasses.replace(
                messages[at], text=text, images=(None,) * text.count(IMAGE_MARK)
            )
            open_parts += len(messages[at].images)
    if open_parts != len(chat.images):
        raise RecordError(
            f"has places for {open_parts} image(s), but {len(chat.images)} in its images column"
        )
    column = iter(chat.images)
    for at, message in enumerate(messages):
        found = (Image.find(next(column) if it is None else it, folder) for it in message.images)
        messages[at] = dataclasses.replace(message, images=tuple(found))
    return dataclasses.replace(chat, messages=messages, images=())


class Processor:
    """A model's own, from the folder of its tokenizer."""

    def __init__(self, folder: Path) -> None:
        try:
            self.own = library.transformers().AutoProcessor.from_pretrained(
                folder, trust_remote_code=False
            )
        except ImportError as problem:
            raise InputError(
                f"{summary(problem)} `pip install 'sluice[images]'` has what processors need"
            ) from None
        except (OSError, TypeError, ValueError) as problem:
            raise InputError(
                f'cannot load the image processor of "{folder}": {summary(problem)}'
            ) from None
        if not getattr(self.own, "image_token", None):
            raise InputError(
                f'"{folder}" has no processor for images. Copy its preprocessor_config.json there'
            )
        named = (it for key, it in vars(self.own).items() if key.endswith("_token"))
        marks = (*named, getattr(self.own.tokenizer, "image_token", None))
        self._marks = {it for it in marks if isinstance(it, str)}
        self._tokens_by_size: dict[tuple[int, int], str] = {}

    def _call(self, pixels: list[Any], **options: Any) -> Any:
        text = self.own.image_token * len(pixels)
        return self.own(text=[text], images=[pixels], add_special_tokens=False, **options)

    def inputs(self, images: Sequence[Image]) -> dict[str, Any]:
        """Tensors for the model. Those with a number for each token are of no use as they are."""
        return dict(self._call([it.pixels() for it in images], return_tensors="pt"))

    def _tokens(self, image: Image) -> str:
        pixels = image.pixels()
        if pixels.size not in self._tokens_by_size:
            try:
                made = self._call([pixels], return_text_replacement_offsets=True)
            except ValueError as problem:
                raise RecordError(
                    f"has an image that the model's processor refuses: {summary(problem)}"
                ) from None
            if "text_replacement_offsets" not in made:
                raise InputError(
                    f"{type(self.own).__name__} does not put an image's tokens into the text, so "
                    "this model cannot be trained on images. Set data.leave_out=media"
                )
            [[found]] = made["text_replacement_offsets"]
            self._tokens_by_size[pixels.size] = found["replacement"]
        return self._tokens_by_size[pixels.size]

    def expanded(self, transcript: Transcript, chat: Chat) -> tuple[Transcript, list[Image]]:
        """With each image's tokens in the place of the template's one, and those images."""
        said = "".join(it.thought + it.text for it in chat.messages)
        if marks := sorted(it for it in self._marks if it in said):
            raise RecordError(
                f"has images, and in its text {marks[0]}, which marks one. Remove that"
            )
        text, turns = transcript
        places = list(re.finditer(re.escape(self.own.image_token), text))
        images = [it for message in chat.messages for it in message.images]
        shown = (
            sum(len(it.images) for it in chat.messages[: turns[-1].message])
            if turns
            else len(images)
        )
        if len(places) not in (shown, len(images)):
            raise RecordError(
                f"has {shown} image(s), for which the chat template writes {self.own.image_token} "
                f"{len(places)} time(s). Use the model's own template"
            )
        pairs = list(zip(places, map(self._tokens, images), strict=False))

        def moved(at: int) -> int:
            return at + sum(
                len(tokens) - len(place[0]) for place, tokens in pairs if place.end() <= at
            )

        def trained(start: int, end: int) -> list[tuple[int, int]]:
            """No image is ever a target."""
            edges = [
                edge for place, _ in pairs if start <= place.start() < end for edge in place.span()
            ]
            bounds = list(map(moved, [start, *edges, end]))
            return list(zip(bounds[::2], bounds[1::2], strict=True))

        for place, tokens in reversed(pairs):
            text = text[: place.start()] + tokens + text[place.end() :]
        turns = [
            it._replace(
                start=moved(it.start),
                end=moved(it.end),
                trained=[each for span in it.trained for each in trained(*span)],
            )
            for it in turns
        ]
        return Transcript(text, turns), images[: len(pairs)]
