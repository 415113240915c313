"""vLLM's flags that have no setting here: those that change no answer are accepted, and the rest refused by name."""

import argparse
import logging
from collections.abc import Callable

from fp8_format.process.command import Parser

logger = logging.getLogger(__name__)

# They tune vLLM's own speed, memory or logs, or ask for what is always done.
_SWITCHES = (
    "--async-scheduling",
    "--disable-custom-all-reduce",
    "--disable-log-stats",
    "--disable-uvicorn-access-log",
    "--enable-chunked-prefill",
    "--enable-expert-parallel -ep",
    "--enable-flashinfer-autotune",
    "--enable-prompt-tokens-details",
    "--skip-mm-profiling",
)
_VALUES = (
    "--all2all-backend",
    "--attention-backend",
    "--block-size",
    "--distributed-executor-backend",
    "--max-cudagraph-capture-size",
    "--max-seq-len-to-capture",
    "--mm-encoder-tp-mode",
    "--mm-processor-cache-type",
    "--moe-backend",
    "--safetensors-load-strategy",
    "--swap-space",
)
_OBJECTS = ("--compilation-config -cc", "--model-loader-extra-config")
# The values that ask for nothing, and what to do about any other.
_LIMITED = {
    "--data-parallel-size -dp": (("1",), "start a server for each replica, or use --tensor-parallel-size"),
    "--pipeline-parallel-size -pp": (("1",), "use --tensor-parallel-size"),
    "--decode-context-parallel-size -dcp": (("1",), "use --tensor-parallel-size"),
    "--cpu-offload-gb": (("0",), "the weights must fit on the devices"),
    "--load-format": (("auto", "hf", "safetensors", "fastsafetensors"), "weights are read in Hugging Face's layout"),
    "--config-format": (("auto", "hf"), "the model's config.json is read"),
    "--tokenizer-mode": (("auto", "hf"), "the model's own tokenizer and chat template are used"),
    "--chat-template-content-format": (("auto",), "the form is found by trying the template"),
    "--scheduling-policy": (("fcfs",), "requests have no priorities"),
    "--tokenizer": ((), "put the tokenizer's files in the model's folder"),
    "--hf-overrides": ((), "edit config.json in a copy of the model's folder"),
    "--rope-scaling": ((), "edit config.json in a copy of the model's folder"),
    "--mm-processor-kwargs": (("{}",), "edit the processor's settings in a copy of the model's folder"),
    "--allowed-local-media-path": ((), "the server reads no local files, so send them as data URLs"),
    "--lora-modules": ((), "merge the adapter with fp8kit quantize"),
    "--config": ((), "give the file's settings as flags"),
}


def add_vllm_flags(parser: Parser) -> None:
    def add(names: str, **options: object) -> None:
        dest = "unused " + names.split()[0]
        parser.add_argument(*names.split(), dest=dest, help=argparse.SUPPRESS, **options)

    for names in _SWITCHES:
        add(names, action=argparse.BooleanOptionalAction)
    for names in _VALUES:
        add(names)
    for names in _OBJECTS:
        add(names, metavar="JSON")
    for names, (harmless, remedy) in _LIMITED.items():
        parser.add_argument(*names.split(), type=_only(harmless, remedy), metavar="JSON", help=argparse.SUPPRESS)


def note_unused(args: argparse.Namespace) -> None:
    given = [name.split()[1] for name, value in vars(args).items() if name.startswith("unused ") and value is not None]
    if given:
        logger.info("these flags of vLLM's have no effect here: %s", ", ".join(given))


def _only(harmless: tuple[str, ...], remedy: str) -> Callable[[str], str]:
    def checked(value: str) -> str:
        if value not in harmless:
            fault = f"only {' or '.join(harmless)} is supported" if harmless else "it is not supported"
            raise argparse.ArgumentTypeError(f"{fault}: {remedy}")
        return value

    return checked
