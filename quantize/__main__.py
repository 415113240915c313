"""The command `python -m quantize`."""

from fp8_format.process.checkout import use_checkout
from fp8_format.process.command import run_command


def main() -> None:
    from .cli import main

    return main()


if __name__ == "__main__":
    use_checkout()
    run_command(main)
