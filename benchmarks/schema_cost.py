"""Decode speed with a JSON schema, and without."""

import argparse
import statistics
import sys
import tempfile
import time

from quantize import quantize
from serve import LLM, SamplingParams

from .harness import machine, print_table

_PERSON = {"name": {"type": "string"}, "age": {"type": "integer"}, "job": {"enum": ["cook", "pilot", "nurse"]}}
_ITEM = {"type": "object", "properties": _PERSON, "required": [*_PERSON], "additionalProperties": False}
SCHEMA = {"type": "array", "items": _ITEM, "minItems": 50}
_TOKENS, _ROUNDS = 128, 9


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    with tempfile.TemporaryDirectory() as scratch:
        llm = LLM(quantize(parser.parse_args().model, f"{scratch}/out", verify=False), speculative_config=None)

    def rate(schema: dict[str, object] | None) -> float:
        structured = {"json": schema} if schema else None
        params = SamplingParams(temperature=0, max_tokens=_TOKENS, ignore_eos=True, structured_outputs=structured)
        started = time.perf_counter()
        (result,) = llm.generate("People, as JSON:", params, use_tqdm=False)
        return len(result.outputs[0].token_ids) / (time.perf_counter() - started)

    rounds = [(rate(None), rate(SCHEMA)) for _ in range(_ROUNDS + 1)][1:]  # the first reads the vocabulary
    plain, bound = map(statistics.median, zip(*rounds, strict=True))
    cost = 1 - statistics.median(with_schema / without for without, with_schema in rounds)
    print(machine())
    print_table(
        ["no schema", "a schema, compiling included", "cost"], [[f"{plain:.1f}", f"{bound:.1f}", f"{cost:.1%}"]]
    )
    return int(cost > 0.1)


if __name__ == "__main__":
    sys.exit(main())
