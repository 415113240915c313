"""The part of the card that says where a checkpoint runs. It recommends only what is known to work."""

from fp8_format.checkpoint.dialects import COMPRESSED_TENSORS
from fp8_format.checkpoint.validation import Checkpoint

from ..compat.finding import ENGINES, WORKS, Finding, about, verdict
from .markdown import plain

# The model types that quantize, and that the census finds our server to refuse.
NOT_SERVED = ("bert-generation", "openai-gpt", "prophetnet", "recurrent_gemma", "rwkv", "xlnet")
FIRST_LINE = "To serve it over the OpenAI API:"
FIRST_LINE_IF_NOT_SERVED = "fp8kit's own server cannot run this architecture."
LAST_LINE = "`fp8kit check FOLDER_OR_HUB_ID` says which other engines can load it.\n"
_MODEL = "FOLDER_OR_HUB_ID"
_KV_FLAG = "--kv-cache-dtype fp8"


def working_engines(findings: list[Finding]) -> list[str]:
    unmet = [finding for finding in findings if finding.fatal or _KV_FLAG not in finding.problem]  # the snippet has it
    return [engine for engine in _SNIPPETS if verdict(engine, unmet) == WORKS]


def describe_usage(written: Checkpoint, findings: list[Finding]) -> str:
    if written.inventory.model_type in NOT_SERVED:
        parts = [FIRST_LINE_IF_NOT_SERVED]
    else:
        parts = [FIRST_LINE, f"```sh\nfp8kit serve {_MODEL}\n```"]
    parts += [_SNIPPETS[engine](written) for engine in working_engines(findings)]
    for engine in ENGINES:
        if problems := [finding.problem for finding in about(engine, findings) if finding.fatal]:
            outcome = verdict(engine, findings).partition(": ")[2]
            parts.append(f"**Do not load it in {ENGINES[engine]}**: {outcome}.")
            parts.append("\n".join(f"- {plain(problem)}" for problem in problems))
    return "\n\n".join([*parts, LAST_LINE])


def _vllm(written: Checkpoint) -> str:
    # In the fp8 dialect only this flag makes vLLM use the scales. In compressed-tensors it restates the config.
    flag = f" {_KV_FLAG}" if written.kv_scales else ""
    return f"In {ENGINES['vllm']}:\n\n```sh\nvllm serve {_MODEL}{flag}\n```"


def _transformers(written: Checkpoint) -> str:
    assert written.quant
    package = "compressed-tensors" if written.quant.dialect == COMPRESSED_TENSORS else "accelerate"
    caution = ""
    if written.quant.raw.get("dequantize"):
        caution = " (an older version, such as 5.17, gives wrong values with no error)"
    return f"""In {ENGINES["transformers"]}{caution}, after `pip install {package}`:

```python
import transformers

name = "{_MODEL}"
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
model = transformers.{_auto_class(written)}.from_pretrained(name)
inputs = tokenizer("The capital of France is", return_tensors="pt")
print(tokenizer.decode(model.generate(**inputs, max_new_tokens=20)[0]))
```"""


def _auto_class(written: Checkpoint) -> str:
    """A wrapper must be loaded whole: the ignore list and the scales have their names in it."""
    config = written.source.config
    if "text_config" in config:
        from transformers.models.auto import modeling_auto  # takes seconds

        if config["model_type"] in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
            return "AutoModelForImageTextToText"
        if config["model_type"] in modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES:
            return "AutoModelForSeq2SeqLM"
    return "AutoModelForCausalLM"


_SNIPPETS = {"transformers": _transformers, "vllm": _vllm}
