"""Quantizes a model with llm-compressor. Run it with the Python of an environment that has llmcompressor."""

import argparse
from pathlib import Path

SCHEMES = {"dynamic": "FP8_DYNAMIC", "static": "FP8", "static-kv": "FP8", "block": "FP8_BLOCK", "gptq": "FP8_DYNAMIC"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--out", required=True)
    parser.add_argument("--recipe", choices=[*SCHEMES, "model-free"], required=True)
    parser.add_argument("--calibration", type=Path, help="a text file, of which 32 x 256 tokens are used")
    args = parser.parse_args()

    if args.recipe == "model-free":  # its fastest route, which never builds the model
        from llmcompressor import model_free_ptq

        ignore = ["lm_head", "model.embed_tokens"]
        model_free_ptq(args.model, args.out, scheme="FP8_DYNAMIC", ignore=ignore, max_workers=2, device="cpu")
        return

    import torch
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import GPTQModifier, QuantizationModifier
    from transformers import AutoModelForCausalLM, AutoTokenizer

    calibrated = args.recipe not in ("dynamic", "block")
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32 if calibrated else "auto")
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    options: dict[str, object] = {}
    if args.recipe == "static-kv":
        options["kv_cache_scheme"] = {"type": "float", "num_bits": 8, "strategy": "tensor", "dynamic": False}
    modifier = GPTQModifier if args.recipe == "gptq" else QuantizationModifier
    recipe = modifier(targets="Linear", scheme=SCHEMES[args.recipe], ignore=["lm_head", "re:.*router.*"], **options)
    data: dict[str, object] = {}
    if calibrated:
        ids = tokenizer.encode(args.calibration.read_text()[:100_000], add_special_tokens=False)
        rows = [{"input_ids": ids[start : start + 256], "attention_mask": [1] * 256} for start in range(0, 8192, 256)]
        data = {"dataset": Dataset.from_list(rows), "num_calibration_samples": 32, "max_seq_length": 256}
    oneshot(model=model, processor=tokenizer, recipe=recipe, **data)
    model.save_pretrained(args.out, save_compressed=True)
    tokenizer.save_pretrained(args.out)


if __name__ == "__main__":
    main()
