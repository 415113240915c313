"""Measure how far a checkpoint, as served, is from its original model run in float32 by transformers."""

import copy
import json
import logging
from pathlib import Path

import torch

from fp8_format.checkpoint.dialects import find_quant_config
from fp8_format.checkpoint.validation import open_checkpoint
from fp8_format.discovery.optional_kernels import guard_optional_kernels
from fp8_format.errors import Fp8KitError, first_line
from fp8_format.files.source import Source, open_source
from fp8_format.files.text_files import open_text
from fp8_format.models.choice import read_limits
from fp8_format.models.config import with_whole_rope
from fp8_format.models.tokenizer import Tokenizer
from fp8_format.process.command import Parser
from serve.runtime.runner import Runner
from serve.settings import CHOICES, Settings
from serve.tools.windows import window_logits

from ..inputs.data.reader import Reader, unseen_parts
from ..inputs.data.rows import READERS
from .distance import summarise, window_sums

logger = logging.getLogger(__name__)


def read_windows(path: Path, tokenizer: Tokenizer, count: int, length: int) -> list[list[int]]:
    """The first `count` windows of plain text, with no special tokens; or of other data, a row in each."""
    return _windows(Reader("text", str(path)), tokenizer, count, length)


def _is_plain_text(reader: Reader) -> bool:
    path = Path(reader.name).expanduser()
    return path.exists() and not path.is_dir() and path.suffix.lower() not in READERS


def _windows(reader: Reader, tokenizer: Tokenizer, count: int, length: int) -> list[list[int]]:
    if _is_plain_text(reader):
        path = Path(reader.name).expanduser()
        if reader.column:
            raise Fp8KitError(f"--text-column does not apply to {path}, which is plain text")
        return _text_windows(path, tokenizer, count, length)
    rows = reader.samples(tokenizer, count, length)
    for note in reader.notes:
        logger.warning(note)
    if len(rows) < count:
        raise Fp8KitError(f"{reader.name} has {len(rows)} usable rows, short of {count} windows: lower --windows")
    if max(map(len, rows)) < 2:
        raise Fp8KitError(f"{reader.name} has only one token in each row, so there is nothing to predict")
    return [row for row in rows if len(row) > 1]


def _text_windows(path: Path, tokenizer: Tokenizer, count: int, length: int) -> list[list[int]]:
    with open_text(path) as file:
        ids = tokenizer.encode_start(iter(lambda: file.read(1 << 16), ""), count * length)
    if len(ids) < count * length:
        raise Fp8KitError(f"{path} has {len(ids)} tokens, short of {count} windows of {length}: lower --windows")
    return [ids[start : start + length] for start in range(0, count * length, length)]


def load_reference(source: Source) -> torch.nn.Module:
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
    from transformers.utils.logging import disable_progress_bar

    if find_quant_config(source):
        raise Fp8KitError(f"{source.name} is quantized: give the original model as --reference")
    source = source.parts[-1]
    assert source.entries  # fetches the weights, and refuses damaged files
    disable_progress_bar()
    kind = AutoModelForImageTextToText if "text_config" in source.config else AutoModelForCausalLM
    try:
        raw = copy.deepcopy(with_whole_rope(source.config))  # transformers fills in nested dicts
        raw |= {"text_config": with_whole_rope(raw["text_config"])} if "text_config" in raw else {}
        config = AutoConfig.for_model(**raw)
        model = kind.from_pretrained(source.folder, config=config, dtype=torch.float32, trust_remote_code=False)
    except (OSError, ValueError, RuntimeError) as error:
        raise Fp8KitError(f"transformers cannot load {source.name}: {first_line(error)}") from None
    guard_optional_kernels(model)
    return model.eval()


@torch.no_grad()
def main() -> None:
    parser = Parser("quantize.evaluate", __doc__)
    add = parser.add_argument
    add("--model", required=True, metavar="DIR")
    add("--reference", required=True, metavar="ID_OR_DIR", help="the original model")
    add("--text", required=True, metavar="FILE_OR_DATASET", help="in any format that calibration reads")
    add("--text-column", metavar="NAME", help="the column to read")
    add("--text-split", metavar="NAME", help="of a dataset (default: train)")
    add("--text-config", metavar="NAME", help="of a dataset that has several")
    add("--windows", type=int, default=8)
    add("--window-length", type=int, default=512)
    add("--backend", choices=CHOICES["backend"], default="auto")
    add("--weight-only", action="store_true")
    add("--kv-cache-dtype", choices=CHOICES["kv_cache_dtype"], default="auto")
    add("--tensor-parallel-size", type=int, default=1, metavar="N")
    add("--json", action="store_true", help="print one JSON object")
    args = parser.parse_args()
    if args.windows < 1 or args.window_length < 2:
        parser.error("--windows must be at least 1, and --window-length at least 2")

    checkpoint, original = open_checkpoint(args.model), open_source(args.reference)
    limits = read_limits(checkpoint.source.config)
    if read_limits(original.config).vocab != limits.vocab:
        raise Fp8KitError(f"{args.reference} has another vocabulary, so it is not the original of {args.model}")
    if args.window_length > limits.context:
        raise Fp8KitError(f"--window-length is beyond the model's context of {limits.context} tokens")
    reader = Reader("text", args.text, args.text_column, args.text_split, args.text_config)
    windows = _windows(reader, Tokenizer(checkpoint.source), args.windows, args.window_length)
    if max(map(max, windows)) >= limits.vocab:
        raise Fp8KitError(f"the tokenizer gives ids beyond the model's vocabulary of {limits.vocab}")
    parts = [(window, 0) for window in windows] if _is_plain_text(reader) else unseen_parts(windows)
    if repeats := len(windows) - len(parts):
        logger.warning("%d of the %d rows repeat an earlier one once cut, and are not scored", repeats, len(windows))
    reference = load_reference(original)
    options = {
        key: getattr(args, key) for key in ("model", "backend", "weight_only", "kv_cache_dtype", "tensor_parallel_size")
    }
    runner = Runner(
        checkpoint, Settings(**options, max_model_len=args.window_length, max_num_seqs=1, enforce_eager=True)
    )
    sums = torch.zeros(4, dtype=torch.float64)
    for window, first in parts:
        theirs = reference(torch.tensor([window]), use_cache=False).logits[0]
        sums += window_sums(window_logits(runner, window)[first:], theirs[first:], window[first:])
    result = summarise(sums, [window[first:] for window, first in parts])
    text = "perplexity {perplexity:.3f} (original {reference_perplexity:.3f}), KL {kl:.5f}, top-1 {top1:.1%}"
    print(json.dumps(result) if args.json else text.format(**result))
