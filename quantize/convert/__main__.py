"""The command `python -m quantize.convert`."""

from fp8_format.process.command import run_command


def main() -> None:
    from .rewrite import main

    return main()


if __name__ == "__main__":
    run_command(main)
