"""What a release promises, observed through its public interface alone, so that any commit can run this.

A promise is a line `NAME | FACT`, with the name as a user would write it. freeze.py records them.
"""

import argparse
import importlib
import importlib.util
import inspect
import json
import os
import re
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

SUBCOMMANDS = ["quantize", "serve", "chat", "check", "convert", "evaluate", "tune"]
MODULES = ["quantize", "quantize.check", "quantize.convert", "serve", "serve.evaluate", "serve.tune"]
PACKAGES = ["fp8kit", "fp8_format", "fp8_kernels", "quantize", "serve"]
RECIPES = ["dynamic", "static", "accurate", "accurate-static", "block", "weight-only"]
PROMPTS = [[(37 * index + 11 * at) % 256 for at in range(4)] for index in range(16)]
LONG_PROMPT = [at * at % 251 for at in range(40)]  # past a window, and a recurrent layer's chunk
LLM_KEYWORDS = {
    "backend": "cpu",
    "chat_template": "{{ messages }}",
    "dtype": "float32",
    "enable_prefix_caching": False,
    "enforce_eager": True,
    "gpu_memory_utilization": 0.5,
    "kv_cache_dtype": "fp8",
    "kv_cache_memory_bytes": 1 << 24,
    "max_model_len": 64,
    "max_num_batched_tokens": 64,
    "max_num_seqs": 4,
    "model_impl": "transformers",
    "reasoning_parser": "qwen3",
    "revision": None,  # a folder has none
    "seed": 1,
    "speculative_config": {
        "method": "ngram",
        "num_speculative_tokens": 2,
        "prompt_lookup_min": 1,
        "prompt_lookup_max": 2,
    },
    "tensor_parallel_size": 1,
    "tool_call_parser": "hermes",
    "weight_only": True,
}
PARSERS = {
    "tool_call_parser": "hermes qwen3_coder qwen3_xml llama3_json llama4_json mistral granite glm45 glm47 "
    "deepseek_v3 deepseek_v31 deepseek_v32 deepseek_v4",
    "reasoning_parser": "deepseek_r1 qwen3 glm45 mistral seed_oss gemma4 none",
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
    "version": ("/version", None),
    "description": ("/openapi.json", None),
    "response": ("/v1/responses", {"input": "Hi", "max_output_tokens": 2, "temperature": 0}),
    "tokens": ("/tokenize", {"prompt": "Hi"}),
    "text": ("/detokenize", {"tokens": [72, 105]}),
}


def name_of(promise):
    return promise.partition(" | ")[0]


def values(folder, weight_only, dtype="float32"):
    """The first releases computed in float32 throughout."""
    from fp8kit import LLM, SamplingParams

    llm = LLM(folder, weight_only=weight_only, backend="cpu", dtype=dtype, max_num_seqs=16)
    results = llm.generate([*PROMPTS, LONG_PROMPT], SamplingParams(max_tokens=0, prompt_logprobs=0))
    llm.close()
    *short, long = [[round(entry.logprob, 6) for entry in result.prompt_logprobs[1:]] for result in results]
    # With FP8 activations, a long prompt would most often meet a rounding that another processor does otherwise.
    return {"weight-only": short, "long": long} if weight_only else {"fp8": short}


def observe(checkpoint):
    from live import live_server

    with live_server(checkpoint) as live:
        flags = subprocess.check_output([sys.executable, __file__], text=True)
        return {*http_promises(live.http), *python_promises(), *command_promises(flags)}


def python_promises():
    """Each name, and each parameter with its place and its default."""
    from quantize.recipe import load_recipe

    found = {"quantize.recipe.load_recipe": load_recipe}
    for package in PACKAGES:
        module = importlib.import_module(package)
        found |= {f"{package}.{name}": getattr(module, name) for name in module.__all__}
    llm = found["serve.LLM"]
    found |= {f"serve.LLM.{name}": getattr(llm, name) for name in ("generate", "chat") if hasattr(llm, name)}
    yield from (f"{name} | exists" for name in found)
    if issubclass(found["fp8_format.Fp8KitError"], ValueError):
        yield "fp8_format.Fp8KitError | is a ValueError"
    for name, function in found.items():
        if callable(function) and not name.endswith(("Error", "PackedWeight")):  # the last is opaque
            yield from _parameters(name, function)
    yield from _llm_keywords(llm)
    for name in RECIPES:
        recipe = load_recipe(name)
        yield f"recipe {name} | has {recipe.weights} weights and {recipe.activations} activations"


def _parameters(name, function):
    for at, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.name == "self" or parameter.kind is parameter.VAR_KEYWORD:
            continue
        yield f"{name}({parameter.name}) | exists"
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            yield f"{name}({parameter.name}) | has place {at}"
        if parameter.default is not parameter.empty:
            yield f"{name}({parameter.name}) | defaults to {parameter.default!r}"


def _llm_keywords(llm):
    """A keyword is taken if the error is then still that of the empty folder."""

    def error(folder, **keywords):
        try:
            llm(folder, **keywords)
        except (TypeError, ValueError) as refusal:
            return str(refusal)

    with tempfile.TemporaryDirectory() as empty:
        plain = error(empty)
        assert error(empty, no_such_keyword=1) != plain
        for keyword, value in LLM_KEYWORDS.items():
            if error(empty, **{keyword: value}) == plain:
                yield f"serve.LLM({keyword}) | exists"
        for keyword, names in PARSERS.items():
            for name in names.split():
                if error(empty, **{keyword: name}) == plain:
                    yield f"serve.LLM({keyword}) {name} | exists"


def command_promises(flags):
    """`flags` is what this file prints when it is run."""
    yield from flags.splitlines()
    for target in re.findall(r"^([a-z-]+):.*## ", Path("Makefile").read_text(), re.M):
        yield f"make {target} | exists"


def _print_flags():
    """Each command runs in a child, as far as its parser."""
    parse = argparse.ArgumentParser.parse_known_args

    def describe(parser, *arguments):
        if parser._subparsers or len(parser._actions) < 2:  # it only chooses the command
            return parse(parser, *arguments)
        lines = [f"{command} | exists", *_flags(command, parser)]
        os.write(1, "".join(f"{line}\n" for line in lines).encode())
        os._exit(0)

    commands = {f"fp8kit {name}": ["fp8kit", name] for name in SUBCOMMANDS}
    commands |= {f"python -m {module}": [module] for module in MODULES if importlib.util.find_spec(module)}
    from fp8kit import LLM, quantize  # noqa: F401  (once, for all the children)

    for variable in ("FP8KIT_API_KEY", "VLLM_API_KEY"):
        os.environ.pop(variable, None)
    argparse.ArgumentParser.parse_known_args = describe
    for command in commands:
        if not os.fork():
            sys.argv = commands[command]
            runpy.run_module(sys.argv[0], run_name="__main__")
            os._exit(0)  # it had no parser
        os.wait()


def _flags(command, parser):
    for action in parser._actions:
        if not action.option_strings:
            yield f"{command} | takes a bare argument"
        for flag in action.option_strings:
            yield f"{command} {flag} | {'is a switch' if action.nargs == 0 else 'takes a value'}"
            if action.nargs in ("+", "*"):
                yield f"{command} {flag} | takes several"
            yield from (f"{command} {flag} {choice} | exists" for choice in action.choices or ())
            if action.nargs != 0 and _default(action) not in (None, argparse.SUPPRESS):
                yield f"{command} {flag} | defaults to {_default(action)!r}"


def _default(action):
    """An engine flag that is not given takes its setting's default."""
    from serve.settings import FLAGS, Settings

    is_setting = action.dest in FLAGS and (action.help or "").startswith(FLAGS[action.dest].help)
    return getattr(Settings, action.dest, None) if is_setting and action.default is None else action.default


def http_promises(client):
    """For a server of the model `tiny`: each request's status, the fields that go in and out, and the metrics."""
    for name, (route, body) in REQUESTS.items():
        response = client.post(route, json=body) if body else client.get(route)
        shown = route.replace("tiny", "{model}")
        yield f"{shown} | {name} gives {response.status_code} {response.headers['content-type']}"
        if route == "/openapi.json":
            yield from _request_fields(response.json())
            continue
        for document in re.findall(r"^(?:data: )?(\{.*)", response.text, re.M):
            yield from (f"{shown} | {name} has {field}" for field in _fields(json.loads(document), ""))
    metrics = client.get("/metrics").text
    for metric, kind in re.findall(r"^# TYPE (fp8kit_\w+) (\w+)", metrics, re.M):
        yield f"{metric} | is a {kind}"
    for metric, label in re.findall(r"^(fp8kit_\w+)\{(\w+)=", metrics, re.M):
        yield f"{metric} | has the label {label}"


def _request_fields(description):
    """That a request is answered proves nothing of them, since an unknown one is ignored."""
    for route, methods in description["paths"].items():
        if body := methods.get("post", {}).get("requestBody"):
            for field in body["content"]["application/json"]["schema"]["properties"]:
                yield f"{route} {field} | exists"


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


if __name__ == "__main__":
    _print_flags()
