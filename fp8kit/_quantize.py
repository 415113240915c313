"""A second name for the package `quantize`, for when the first is a user's own quantize.py."""

from fp8_format.process.packages import HOME

__path__ = [str(HOME / "quantize")]
