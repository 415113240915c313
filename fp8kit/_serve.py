"""A second name for the package `serve`, for when the first is a user's own serve.py."""

from .packages import HOME

__path__ = [str(HOME / "serve")]
