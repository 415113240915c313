"""One thing that an engine would get wrong about a checkpoint, and what a list of them adds up to."""

from typing import NamedTuple

ENGINES = {
    "vllm": "vLLM 0.35.0",
    "sglang": "SGLang 1.0.1",
    "tgi": "TGI db931fcf",
    "transformers": "transformers 5.27.1",
}
ALL = " ".join(ENGINES)
CONVERT = "run python -m quantize.convert"


class Finding(NamedTuple):
    engines: str  # keys of ENGINES, separated by spaces
    problem: str
    remedy: str = CONVERT
    fatal: bool = True  # otherwise a condition, or a doubt
    covered: bool = True  # False: the engine was not run on this model type, so finding nothing else means nothing
    silent: bool = False  # of a fatal one: the engine gives wrong values with no error, where otherwise it refuses


def not_run(engines: str, model_type: str) -> Finding:
    problem = f"it was not run on {model_type}, so only general rules were applied"
    return Finding(engines, problem, "", fatal=False, covered=False)
