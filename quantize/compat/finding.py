"""One thing that an engine would get wrong about a checkpoint, and what a list of them adds up to."""

from typing import NamedTuple

ENGINES = {
    "vllm": "vLLM 0.36.0",
    "sglang": "SGLang 1.0.1",
    "tgi": "TGI db931fcf",
    "transformers": "transformers 5.27.1",
}
ALL = " ".join(ENGINES)
CONVERT = "run python -m quantize.convert"
FROM_THE_ORIGINAL = "use another engine, or quantize the 16-bit original with the dynamic recipe"

MISREADS = "WILL NOT WORK: it can give wrong values with no error"
REFUSES = "WILL NOT WORK: it stops with an error"
NOT_KNOWN, MAY_WORK, WORKS = "not known", "may work", "no known problem"


class Finding(NamedTuple):
    engines: str  # keys of ENGINES, separated by spaces
    problem: str
    remedy: str = CONVERT
    fatal: bool = True  # otherwise a condition, or a doubt
    covered: bool = True  # False: the engine was not run on this model type, so finding nothing else means nothing
    silent: bool = False  # of a fatal one: the engine gives wrong values with no error, where otherwise it refuses

    def __str__(self) -> str:
        return "; ".join(filter(None, [self.problem, self.remedy]))


def about(engine: str, findings: list[Finding]) -> list[Finding]:
    return [finding for finding in findings if engine in finding.engines.split()]


def verdict(engine: str, findings: list[Finding]) -> str:
    own = about(engine, findings)
    if any(finding.fatal and finding.silent for finding in own):
        return MISREADS
    if any(finding.fatal for finding in own):
        return REFUSES
    if not all(finding.covered for finding in own):
        return NOT_KNOWN
    return MAY_WORK if own else WORKS


def not_run(engines: str, model_type: str) -> Finding:
    problem = f"it was not run on {model_type}, so only general rules were applied"
    return Finding(engines, problem, "", fatal=False, covered=False)
