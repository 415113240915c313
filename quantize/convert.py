"""The command `python -m quantize.convert`."""

from fp8_format.process.command import run_module

if __name__ == "__main__":
    run_module("quantize.compat.convert")
