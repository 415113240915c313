"""The name under which the command imports `follow`."""

from ..runtime.worker import follow as follow
