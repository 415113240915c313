"""The command `python -m serve.tune`."""

from fp8_format.process.command import run_module

if __name__ == "__main__":
    run_module("serve.tools.tune")
