"""From an image's bytes to the RGB picture that a processor is given, alike in calibration and in serving.

An error's message goes on from the image's name, as in f"{name} {error}".
"""

import base64
import io
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import Fp8KitError, first_line

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_BYTES = 20 << 20
MAX_PIXELS = 8192 * 8192
MAX_ASPECT = 200  # a processor that enlarges the short side would make a thinner picture huge
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
TOO_MANY_BYTES = f"is larger than the limit of {MAX_BYTES >> 20} MiB"

_TOO_MANY_PIXELS = f"has more pixels than the limit of {MAX_PIXELS:,}"
_JPEG_SCAN = b"\xff\xda"
_MAX_JPEG_SCANS = 1000  # a photo has about ten. Each may take a few bytes, and a pass over all the pixels


def decode_picture(data: bytes) -> "Image":
    """Limits are checked on the header alone. An animation gives its first frame."""
    import PIL.Image

    if len(data) > MAX_BYTES:
        raise Fp8KitError(TOO_MANY_BYTES)
    try:
        image = PIL.Image.open(io.BytesIO(data), formats=FORMATS)
    except (PIL.Image.DecompressionBombError, PIL.Image.DecompressionBombWarning):
        raise Fp8KitError(_TOO_MANY_PIXELS) from None
    except PIL.UnidentifiedImageError:
        raise Fp8KitError(f"is broken, or in none of the formats {', '.join(FORMATS)}") from None
    except Exception as error:  # Pillow raises many types
        raise Fp8KitError(f"is broken: {first_line(error)}") from None
    if image.format in ("JPEG", "MPO") and data.count(_JPEG_SCAN) > _MAX_JPEG_SCANS:
        raise Fp8KitError(f"is a JPEG with more scans than the limit of {_MAX_JPEG_SCANS}")
    return upright_rgb(image)


def upright_rgb(image: "Image") -> "Image":
    """A new picture, turned as its EXIF says, and on white where it is transparent, as transformers' processors do."""
    import PIL.Image
    import PIL.ImageOps

    width, height = image.size
    if width * height > MAX_PIXELS:
        raise Fp8KitError(f"{_TOO_MANY_PIXELS}: it is {width} by {height}")
    if not 0 < max(width, height) <= MAX_ASPECT * min(width, height):
        raise Fp8KitError(f"is {width} by {height} pixels, but one side may be at most {MAX_ASPECT} times the other")
    try:
        image = PIL.ImageOps.exif_transpose(image)
        if image.mode.startswith("I;16"):  # Pillow would clip it to white, though it scales 16-bit colour
            image = image.convert("I").point(lambda value: value / 256).convert("L")
        if image.has_transparency_data:
            image = PIL.Image.alpha_composite(PIL.Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image if image.mode == "RGB" else image.convert("RGB")
    except Exception as error:
        raise Fp8KitError(f"is broken: {first_line(error)}") from None


def is_data_url(url: str) -> bool:
    return url[:5].lower() == "data:"


def data_url_bytes(url: str) -> bytes:
    """The media type is not heeded, since clients often name the wrong one."""
    header, comma, _ = url[:256].partition(",")
    if not comma or not header.lower().endswith(";base64"):
        raise Fp8KitError("is a data URL that does not start like data:image/png;base64,")
    return base64_bytes(url[len(header) + 1 :])


def base64_bytes(text: str) -> bytes:
    """It may be wrapped into lines, or lack its padding."""
    if len(text) > 3 * MAX_BYTES // 2:
        raise Fp8KitError(TOO_MANY_BYTES)
    try:
        letters = text.encode("ascii").translate(None, b" \t\r\n").rstrip(b"=")
        data = base64.b64decode(letters + b"=" * (-len(letters) % 4), validate=True)
    except ValueError:
        raise Fp8KitError("is not valid base64") from None
    if len(data) > MAX_BYTES:
        raise Fp8KitError(TOO_MANY_BYTES)
    return data


def file_bytes(path: Path) -> bytes:
    """Only for a path that is the user's own. An error leaves it out, for the caller to name or not."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise Fp8KitError(f"cannot be read: {error.strerror}") from None
    except ValueError as error:  # a null in its name
        raise Fp8KitError(f"cannot be read: {error}") from None
    if len(data) > MAX_BYTES:
        raise Fp8KitError(TOO_MANY_BYTES)
    return data
