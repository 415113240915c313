"""A second name for the package `serve`, for when the first is a user's own serve.py."""

from fp8_format.process.packages import HOME

__path__ = [str(HOME / "serve")]
