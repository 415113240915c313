"""The command `python -m serve.evaluate`."""

from fp8_format.process.command import run_command


def main() -> None:
    from .tools.evaluate import main

    return main()


if __name__ == "__main__":
    run_command(main)
