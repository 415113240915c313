"""What a CPU's 16-bit defaults cost: the KL of a checkpoint served weight-only, from the same with --dtype float32."""

import argparse
from pathlib import Path

import torch

from fp8_format.files.source import open_source
from fp8_format.models.tokenizer import Tokenizer
from serve import LLM
from serve.tools.windows import window_logits

from .harness import machine, print_table

WAYS = {
    "a float16 cache": {"dtype": "float32", "kv_cache_dtype": "float16"},
    "the defaults": {},
}
_WINDOW = 512


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, required=True, help="an FP8 checkpoint")
    parser.add_argument("--text", type=Path, required=True)
    args = parser.parse_args()
    tokens = Tokenizer(open_source(str(args.model))).encode(args.text.read_text()[: 20 * _WINDOW])[:_WINDOW]

    def logprobs(settings: dict[str, str]) -> torch.Tensor:
        llm = LLM(args.model, backend="cpu", weight_only=True, **settings)
        return window_logits(llm._engine.runner, tokens).double().log_softmax(dim=1)

    exact = logprobs({"dtype": "float32"})
    rows = [[name, f"{(exact.exp() * (exact - logprobs(way))).sum(dim=1).mean():.1e}"] for name, way in WAYS.items()]
    print(f"{args.model} on {machine()}; the first {len(tokens)} tokens\n")
    print_table(["", "KL"], rows)


if __name__ == "__main__":
    main()
