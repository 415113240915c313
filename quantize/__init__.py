"""Quantizes a Hugging Face language model to FP8."""

from .api import quantize

__all__ = ["quantize"]
