"""What a release promises, observed through its public interface alone, so that any commit can run this.

To freeze a release, check it out elsewhere and, from that checkout, run: python THIS_FILE FOLDER_FOR_ITS_MODELS
"""

import argparse
import dataclasses
import importlib
import inspect
import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

COMMANDS = ["quantize", "quantize.check", "quantize.convert", "serve", "serve.evaluate", "serve.tune"]
PROMPTS = [[(37 * index + 11 * at) % 256 for at in range(4)] for index in range(16)]
_SHAPE = {"vocab_size": 260, "hidden_size": 64, "num_key_value_heads": 2}
# name: (family, config, recipe, options)
CHECKPOINTS = {
    "dynamic": ("llama", _SHAPE, "dynamic", {"ignore": ["layers.0.mlp.down_proj"]}),
    "static-kv": ("qwen2", _SHAPE, "static", {"kv_cache": True, "samples": 8, "max_length": 64}),
    "block": ("llama", _SHAPE | {"intermediate_size": 160}, "block", {"format": "fp8"}),
    "experts": ("mixtral", _SHAPE | {"intermediate_size": 32, "num_local_experts": 4}, "accurate", {"samples": 8}),
}
_SAMPLING = {"n": 2, "temperature": 0.5, "top_p": 0.9, "top_k": 5, "min_p": 0.01, "seed": 1, "stop": ["END"]}
_SAMPLING |= {"stop_token_ids": [1], "presence_penalty": 0.1, "frequency_penalty": 0.1, "repetition_penalty": 1.1}
_SAMPLING |= {"logit_bias": {"1": -100}, "ignore_eos": True, "skip_special_tokens": False, "model": "tiny"}
_SAMPLING |= {"user": "u", "metadata": {}, "safety_identifier": "s", "prompt_cache_key": "k", "store": False}
_TEXT = _SAMPLING | {"prompt": ["a", [5, 6]], "max_tokens": 2, "echo": True, "logprobs": 0, "best_of": 1, "suffix": ""}
_CHAT = _SAMPLING | {
    "max_completion_tokens": 2,
    "logprobs": True,
    "top_logprobs": 1,
    "tools": [],
    "tool_choice": "none",
}
_CHAT |= {"messages": [{"role": "developer", "content": [{"type": "text", "text": "Hi"}], "name": "n"}]}
_CHAT |= {"chat_template_kwargs": {"enable_thinking": False}, "response_format": {"type": "text"}}
_STREAM = {"stream": True, "stream_options": {"include_usage": True}}
REQUESTS = {
    "completion": ("/v1/completions", _TEXT),
    "streamed completion": ("/v1/completions", _TEXT | _STREAM),
    "chat": ("/v1/chat/completions", _CHAT),
    "streamed chat": ("/v1/chat/completions", _CHAT | _STREAM),
    "refusal": ("/v1/completions", {"prompt": "a", "max_tokens": 10**6}),
    "models": ("/v1/models", None),
    "model": ("/v1/models/tiny", None),
    "health": ("/health", None),
}


def logprobs(folder, weight_only):
    from serve import LLM, SamplingParams

    llm = LLM(folder, weight_only=weight_only, backend="cpu", max_num_seqs=16)
    results = llm.generate(PROMPTS, SamplingParams(max_tokens=0, prompt_logprobs=0))
    return [[round(entry.logprob, 6) for entry in result.prompt_logprobs[1:]] for result in results]


def python_promises():
    """One line for each name, and for each parameter with its place and its default."""
    from serve.settings import Settings

    found = {"serve.LLM keywords": Settings}
    for package in ("fp8_format", "fp8_kernels", "quantize", "serve"):
        module = importlib.import_module(package)
        found |= {f"{package}.{name}": getattr(module, name) for name in module.__all__}
    found["quantize.recipe.load_recipe"] = importlib.import_module("quantize.recipe").load_recipe
    llm = found["serve.LLM"]
    found |= {f"serve.LLM.{name}": method for name, method in vars(llm).items() if not name.startswith("_")}
    lines = [*found, *(f"Fp8KitError is a {base.__name__}" for base in found["fp8_format.Fp8KitError"].__mro__)]
    del found["fp8_format.Fp8KitError"], found["fp8_kernels.PackedWeight"]  # an exception, and an opaque class
    for name, function in found.items():
        for at, parameter in enumerate(inspect.signature(function).parameters.values()):
            place = at if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else parameter.kind.name.lower()
            default = "" if parameter.default is parameter.empty else f" = {parameter.default!r}"
            lines.append(f"{name}({place}: {parameter.name}{default})")
    return lines


def command_promises():
    """Each command runs in a child, as far as its parser."""
    code = f"import runpy; runpy.run_path({__file__!r})['_print_flags']()"
    lines = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()
    return lines + [f"make {target}" for target in re.findall(r"^([a-z-]+):.*## ", Path("Makefile").read_text(), re.M)]


def _print_flags():
    def describe(parser, *_):
        for action in parser._actions:
            for flag in action.option_strings or [f"positional {action.dest}"]:
                facts = [f"takes {action.nargs}"] if action.option_strings else []
                facts += [f"may be {choice}" for choice in action.choices or ()]
                facts += [] if action.default in (None, argparse.SUPPRESS) else [f"defaults to {action.default!r}"]
                os.write(1, "".join(f"{command} {flag} {fact}\n" for fact in ["exists", *facts]).encode())
        os._exit(0)

    importlib.import_module("torch")  # once, for all the children
    os.environ.pop("FP8KIT_API_KEY", None)
    argparse.ArgumentParser.parse_known_args = describe
    for command in COMMANDS:
        if not os.fork():
            runpy.run_module(command, run_name="__main__")
        os.wait()


def http_promises(client):
    """For a server of the model `tiny`: each request's status, the fields of its answer, and the metrics."""
    lines = set()
    for name, (route, body) in REQUESTS.items():
        response = client.post(route, json=body) if body else client.get(route)
        lines.add(f"{name}: {route} gives {response.status_code} {response.headers['content-type']}")
        for document in re.findall(r"^(?:data: )?(\{.*)", response.text, re.M):
            lines |= {f"{name}: {field}" for field in _fields(json.loads(document), "")}
    metrics = client.get("/metrics").text
    lines |= {f"metric {each}" for each in re.findall(r"^# TYPE (fp8kit_.*)", metrics, re.M)}
    return sorted(lines | {f"metric {each}" for each in re.findall(r"^(fp8kit_\w+\{reason)=", metrics, re.M)})


def _fields(value, path):
    if isinstance(value, dict) and path != ".choices[].logprobs.top_logprobs[]":  # there the keys are tokens
        return {field for key, inner in value.items() for field in _fields(inner, f"{path}.{key}")}
    if isinstance(value, list):
        return {field for inner in value for field in _fields(inner, f"{path}[]")}
    if value is None:  # in a stream, which fields are still empty depends on timing
        return set()
    return {
        f"{path} is {value!r}" if path.endswith((".object", ".role", ".code")) else f"{path} is {type(value).__name__}"
    }


def freeze(models):
    sys.path += ["tests", "tests/support"]
    from live import live_server
    from models import save_tiny
    from quantize import quantize
    from quantize.recipe import load_recipe

    commit = subprocess.check_output(["git", "rev-parse", "--short=7", "HEAD"], text=True).strip()
    folder, values = Path(__file__).with_name(commit), {}
    for name, (family, config, recipe, options) in CHECKPOINTS.items():
        out = quantize(save_tiny(models / name, family, **config), folder / name, recipe, **options)
        values[name] = {"recipe": dataclasses.asdict(load_recipe(out / "fp8kit-recipe.yaml"))}
        values[name] |= {"weight-only": logprobs(out, True), "fp8": logprobs(out, False)}
    (folder / "values.json").write_text(json.dumps(values) + "\n")
    with live_server(folder / "dynamic") as live:
        promises = {"python": python_promises(), "commands": command_promises(), "http": http_promises(live.http)}
    for name, lines in promises.items():
        (folder / f"{name}.txt").write_text("\n".join(sorted(lines)) + "\n")


if __name__ == "__main__":
    freeze(Path(sys.argv[1]))
