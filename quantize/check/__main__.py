"""The command `python -m quantize.check`."""

from fp8_format.process.command import run_command


def main() -> int:
    from .examine import main

    return main()


if __name__ == "__main__":
    run_command(main)
