"""Errors that a user can mend."""

import contextlib
import importlib.util
import re
from collections.abc import Iterator, Sequence


class Fp8KitError(ValueError):
    """Bad input. The message names the cause and, where there is one, the remedy."""

    def __str__(self) -> str:
        return printable(super().__str__())


class UnknownModel(Fp8KitError):
    """A model of a kind that fp8kit does not take."""


class ContextOverflow(Fp8KitError):
    """LiteLLM recognises it by its first words, and LangChain by its last."""

    def __init__(self, context: int, prompt: int, need: str, parameter: str | None = None) -> None:
        """The prompt has at least `prompt` tokens. `parameter` is the one to lower, if the prompt alone would fit."""
        self.context = context
        self.prompt = prompt
        self.parameter = parameter
        super().__init__(
            f"This model's maximum context length is {context} tokens, and {need} (context_length_exceeded)"
        )


class FormatError(Fp8KitError):
    """Everything that is wrong with one checkpoint."""

    def __init__(self, model: str, faults: Sequence[str]) -> None:
        model, self.faults = printable(model), [printable(fault) for fault in faults]
        if len(faults) == 1:
            super().__init__(f"{model}: {self.faults[0]}")
        else:
            super().__init__("\n  ".join([f"{model} has {len(faults)} faults:", *self.faults]))

    def __str__(self) -> str:
        return str(self.args[0])  # a line for each fault


@contextlib.contextmanager
def file_errors() -> Iterator[None]:
    """Any look at a user's path can fail: its name is too long, a folder above it is private, or the disk is bad."""
    try:
        yield
    except OSError as error:
        raise Fp8KitError(os_reason(error)) from None


def require(feature: str, *packages: str) -> None:
    """Call before importing a package that only one feature needs. Each has the same name in pip and in Python."""
    specs = {package: importlib.util.find_spec(package) for package in packages}
    # A user's folder of that name, such as datasets/, is found too, but has no origin.
    missing = [package for package, spec in specs.items() if spec is None or spec.origin is None]
    if missing:
        verb = "is" if len(missing) == 1 else "are"
        raise Fp8KitError(
            f"{feature} needs {', '.join(missing)}, which {verb} not installed: run pip install {' '.join(missing)}"
        )


def os_reason(error: OSError) -> str:
    return f"{error.filename}: {error.strerror}" if error.filename else error.strerror or str(error)


def printable(text: object) -> str:
    """One line with no control characters, so that a file's text cannot drive the terminal or forge a log."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", lambda found: repr(found[0])[1:-1], str(text))


def first_line(error: BaseException) -> str:
    """A library's error, cut down to be quoted in ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)[:300]


def some(names: Sequence[str], shown: int = 3) -> str:
    return ", ".join(names[:shown]) + (f" and {len(names) - shown} more" if len(names) > shown else "")
