"""From an image's file to the tiles of a prompt. Its size is read first, and it is decoded only if its prompt fits."""

import hashlib
import io
import math
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice, product
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from steelyard.backends.step import ImageTile
from steelyard.chat.request import Image
from steelyard.checkpoint.vision import Vision
from steelyard.errors import BadUsage, Refused
from steelyard.models.vision.common import COLOURS, Frame, Size
from steelyard.planner.allowances import MAX_IMAGE_PIXELS
from steelyard.text.tokenizer import Tokenizer

if TYPE_CHECKING:  # a chat without images should not wait for Pillow
    from PIL.Image import Image as Picture

MAX_IMAGES = 100  # in one request
FORMATS = ("JPEG", "PNG", "WEBP", "GIF")  # no other decoder is ever run on a user's bytes

_ORIENTATION = 0x0112  # EXIF's tag; from 5 on, its values turn the image on its side
_EXIF_BYTES = 1 << 16  # at most, as in a JPEG
_PNG_EXIF = re.compile(rb"eXIf(?=II\*\0|MM\0\*)")  # the chunk, up to its data
_DECODING = threading.Lock()  # the plan has room for one whole image at a time


class ImageProcessor:
    def __init__(self, vision: Vision, tokenizer: Tokenizer) -> None:
        sight = vision.sight
        if tokenizer.markers.ids.get(sight.token) != sight.token_id:
            raise Refused(f"the config's image token is {sight.token_id}, but in the tokenizer {sight.token} is not")
        self.placeholder = sight.placeholder
        self._vision = vision
        self._sight = sight

    def frame(self, image: Image) -> Frame:
        """How an image will be shown, from its header alone."""
        with _opened(image) as picture:
            width, height = picture.size
            return self._sight.frame(Size(width, height) if _orientation(picture, image) >= 5 else Size(height, width))

    def tiles(
        self, images: Sequence[tuple[Image, Frame]], ids: Sequence[int], before_decoding: Callable[[int], None]
    ) -> list[ImageTile]:
        """The tiles of a prompt's images. `before_decoding` is told the bytes that each image's will hold."""
        token_pixels = (self._sight.tower.patch * self._sight.tower.merge) ** 2
        positions = [position for position, token in enumerate(ids) if token == self._sight.token_id]
        if len(positions) * token_pixels != sum(frame.tiles * math.prod(frame.tile) for _, frame in images):
            raise BadUsage(f"the chat template writes {self._sight.token} where there is no image")
        waiting = iter(positions)
        tiles = []
        for image, frame in images:
            before_decoding(frame.tiles * math.prod(frame.tile) * COLOURS)
            for pixels in self._cut(image, frame):
                hasher = hashlib.blake2b(repr(pixels.shape).encode(), digest_size=16)
                hasher.update(pixels.data)
                own = tuple(islice(waiting, math.prod(frame.tile) // token_pixels))
                tiles.append(ImageTile(own, hasher.digest(), bool(self._sight.looks_ahead), pixels))
        return tiles

    def _cut(self, image: Image, frame: Frame) -> list[NDArray[np.uint8]]:
        with _DECODING:
            picture = _upright_rgb(image)
            for size in frame.sizes:
                picture = picture.resize(size[::-1], self._vision.resample)
            height, width = frame.tile
            corners = product(range(0, picture.height, height), range(0, picture.width, width))
            tiles = [np.asarray(picture.crop((x, y, x + width, y + height))) for y, x in corners]
            if frame.overview:
                tiles.append(np.asarray(picture.resize((width, height), self._vision.resample)))
            return tiles


@contextmanager
def _opened(image: Image) -> Iterator["Picture"]:
    """The image with only its header read. Whatever goes wrong with it is refused in its name."""
    import PIL.Image

    too_large = f"it has more than the limit of {MAX_IMAGE_PIXELS:,} pixels; scale it down"
    try:
        with PIL.Image.open(io.BytesIO(image.data), formats=FORMATS) as picture:
            if math.prod(picture.size) > MAX_IMAGE_PIXELS:
                raise BadUsage(too_large)
            yield picture
    except (PIL.Image.DecompressionBombError, PIL.Image.DecompressionBombWarning):
        raise image.refusal(too_large) from None
    except PIL.UnidentifiedImageError:
        raise image.refusal("it is not a JPEG, PNG, WebP or GIF file") from None
    except BadUsage as error:
        raise image.refusal(str(error)) from None
    except Exception as error:  # a decoder fails in any way
        raise image.refusal(f"it is damaged: {error}") from None


def _orientation(picture: "Picture", image: Image) -> int:
    """EXIF's orientation. A PNG may have it after its pixels, and its own `getexif` would decode those to get there."""
    import PIL.Image

    if picture.format == "PNG" and (chunk := _PNG_EXIF.search(image.data)):
        picture.info["exif"] = image.data[chunk.end() : chunk.end() + _EXIF_BYTES]
    try:
        orientation = PIL.Image.Image.getexif(picture).get(_ORIENTATION)
    except Exception:  # cameras write all sorts, and the pixels may well be whole
        return 1
    return orientation if isinstance(orientation, int) and 1 <= orientation <= 8 else 1


def _upright_rgb(image: Image) -> "Picture":
    """The image as a viewer shows it. Its decoder's memory is freed before it is turned."""
    from PIL.Image import Transpose

    turns = {
        2: Transpose.FLIP_LEFT_RIGHT,
        3: Transpose.ROTATE_180,
        4: Transpose.FLIP_TOP_BOTTOM,
        5: Transpose.TRANSPOSE,
        6: Transpose.ROTATE_270,
        7: Transpose.TRANSVERSE,
        8: Transpose.ROTATE_90,
    }
    with _opened(image) as picture:
        turn = turns.get(_orientation(picture, image))
        picture.load()
        picture = _in_rgb(picture)
    return picture if turn is None else picture.transpose(turn)


def _in_rgb(picture: "Picture") -> "Picture":
    """The image in 8 bits, and on white where it is transparent."""
    import PIL.Image

    if picture.mode.startswith("I"):  # 16 bits of grey, which converting would clip and not scale
        grey = np.asarray(picture)
        is_clear = grey == picture.info.get("transparency", -1)
        picture = PIL.Image.fromarray(np.where(is_clear, 255, grey >> 8).astype(np.uint8))
    if not picture.has_transparency_data:
        return picture if picture.mode == "RGB" else picture.convert("RGB")
    above = picture if picture.mode == "RGBA" else picture.convert("RGBA")
    white = PIL.Image.new("RGB", above.size, "white")
    white.paste(above, mask=above)
    return white
