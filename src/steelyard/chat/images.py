"""From an image's file to the tiles of a prompt. Its size is read first, and it is decoded only if its prompt fits."""

import hashlib
import io
import math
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
            return self._sight.frame(Size(width, height) if _orientation(picture) >= 5 else Size(height, width))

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
        with _DECODING, _opened(image) as opened:
            picture = _upright_rgb(opened)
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


def _orientation(picture: "Picture") -> int:
    """EXIF's orientation, as far as the header gives it. `getexif` would decode a PNG to look beyond."""
    import PIL.Image

    exif = PIL.Image.Exif()
    try:
        exif.load(picture.info.get("exif", b""))
        orientation = exif.get(_ORIENTATION)
    except Exception:  # cameras write all sorts, and the pixels may well be whole
        return 1
    return orientation if isinstance(orientation, int) and 1 <= orientation <= 8 else 1


def _upright_rgb(picture: "Picture") -> "Picture":
    """The image as a viewer shows it: turned, in 8 bits, and on white where it is transparent."""
    import PIL.Image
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
    turn = turns.get(_orientation(picture))
    if picture.mode.startswith("I"):  # 16 bits of grey, which converting would clip and not scale
        picture = PIL.Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    if picture.has_transparency_data:
        above = picture if picture.mode == "RGBA" else picture.convert("RGBA")
        picture = PIL.Image.new("RGB", above.size, "white")
        picture.paste(above, mask=above)
        del above
    elif picture.mode != "RGB":
        picture = picture.convert("RGB")
    return picture if turn is None else picture.transpose(turn)
