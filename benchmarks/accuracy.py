"""Accuracy, time and memory of the recipes on one model, beside llm-compressor's on the same tokens."""

import argparse
import itertools
import json
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from quantize.inputs.data.rows import text_pieces
from quantize.recipe import built_in_recipes, load_recipe

from .processes import measured


def score(
    model: str, folders: dict[str, Path], text: Path, count: int, gguf: Path | None
) -> dict[str, dict[str, float]]:
    """As `fp8kit evaluate`, but with each window of the original computed once for all."""
    import torch

    from fp8_format.checkpoint.validation import open_checkpoint
    from fp8_format.files.source import open_source
    from fp8_format.models.tokenizer import Tokenizer
    from quantize.inputs.data.reader import Reader
    from quantize.quality.distance import summarise, window_sums
    from quantize.quality.evaluate import Reference, read_windows
    from serve.runtime.runner import start_runner
    from serve.settings import Settings
    from serve.tools.windows import window_logits

    source = open_source(model)
    windows = read_windows(Reader("text", str(text), verbatim=True), Tokenizer(source), count, 512)
    originals = [*map(Reference(source).logits, windows)]
    scores = {}

    def add(name: str, logits_of: Callable[[list[int]], Any]) -> None:
        pairs = zip(map(logits_of, windows), originals, windows, strict=True)
        scores[name] = summarise(torch.stack([window_sums(*each) for each in pairs]).sum(dim=0), windows)
        print(f"{name}: {scores[name]}", file=sys.stderr, flush=True)

    for name, folder in folders.items():
        settings = Settings(model=str(folder), max_model_len=512, max_num_seqs=1, weight_only="--weight-only" in name)
        add(name, partial(window_logits, start_runner(open_checkpoint(folder), settings)))
    if gguf:
        add("llama.cpp Q8_0", q8_logits(gguf))
    return scores


def q8_logits(gguf: Path) -> Callable[[list[int]], Any]:
    """llama.cpp's own, through llama-cpp-python."""
    import torch
    from llama_cpp import Llama

    threads = torch.get_num_threads()
    model = Llama(str(gguf), n_ctx=512, n_threads=threads, n_threads_batch=threads, logits_all=True, verbose=False)

    def logits(window: list[int]) -> Any:
        model.reset()
        model.eval(window)
        return torch.tensor(model.scores[: len(window)])

    return logits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--calibration", type=Path, required=True, help="a text file; 32 x 256 tokens of it are used")
    parser.add_argument("--text", type=Path, required=True, help="to score; other text than the calibration's")
    parser.add_argument("--windows", type=int, default=32)
    parser.add_argument("--recipes", nargs="+", default=list(built_in_recipes()))
    parser.add_argument(
        "--built-in", nargs="*", default=[], metavar="RECIPE", help="also calibrate these on the built-in corpus"
    )
    parser.add_argument("--budgets", nargs="*", default=[], metavar="NATS", help="also run `accurate` with each")
    parser.add_argument("--gguf", type=Path, help="the same model in Q8_0; it needs llama-cpp-python")
    parser.add_argument("--peer-python", help="of an environment with llmcompressor")
    parser.add_argument("--peer-recipes", nargs="+", default=["dynamic", "static", "gptq"])
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        calibration = Path(scratch) / "calibration.txt"  # without blank lines, as fp8kit reads it
        calibration.write_text("".join(itertools.islice(text_pieces(args.calibration), 2000)))
        ours, data = [sys.executable, "-m", "quantize", "--config"], ["--calibration", calibration]
        commands: dict[str, list[object]] = {name: [*ours, name, "--no-verify"] for name in args.recipes}
        for name in args.recipes:
            if load_recipe(name).weights == "block":  # also where vLLM could not use them
                commands[name] += ["--format", "fp8"]
            if load_recipe(name).calibrates:
                commands[name] += [*data, "--samples", 32, "--max-length", 256]
        budgeted = [*ours, "accurate", *data, "--samples", 32, "--max-length", 256, "--max-kl"]
        commands |= {f"accurate, --max-kl {limit}": [*budgeted, limit] for limit in args.budgets}
        commands |= {f"{name}, built-in corpus": [*ours, name, "--no-verify"] for name in args.built_in}
        peer_recipes = args.peer_recipes if args.peer_python else []
        for name in peer_recipes:
            commands[f"llm-compressor {name}"] = [
                args.peer_python,
                Path(__file__).with_name("llm_compressor_peer.py"),
                "--recipe",
                name,
                *data,
            ]
        folders, costs = {name: Path(scratch) / str(index) for index, name in enumerate(commands)}, {}
        for name, command in commands.items():
            costs[name] = "{:.1f} s, {:.2f} GB".format(
                *measured(*command, "--model", args.model, "--out", folders[name])
            )
            if "--max-kl" in command:
                report = json.loads((folders[name] / "fp8kit-report.json").read_text())
                shares = "FP8 activations {fp8_activations:.0%}, weights {fp8_weights:.0%}; verdict {kl:.4f}"
                costs[name] += "; " + shares.format(**report["budget"]["chosen"])
            print(f"{name}: {costs[name]}", file=sys.stderr, flush=True)
        if "accurate" in folders:
            folders["accurate, served --weight-only"] = folders["accurate"]
        scores = score(args.model, folders, args.text, args.windows, args.gguf)

    from .harness import machine, print_table

    original = next(iter(scores.values()))["reference_perplexity"]
    print(f"{args.model} on {machine()}; {args.windows} windows, original perplexity {original:.2f}\n")
    rows = [
        [name, f"{s['kl']:.4f}", f"{s['top1']:.1%}", f"{s['perplexity']:.2f}", costs.get(name, "")]
        for name, s in scores.items()
    ]
    print_table(["", "KL", "top-1", "perplexity", "time, peak memory"], rows)


if __name__ == "__main__":
    main()
