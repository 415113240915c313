"""vLLM's parser names. Some stand for sample calls as the model writes them, since a template may show none."""

import json

# Formats are derived from these two calls, whether a template writes them or the table below.
# Their keys are in order, since some templates sort them.
FIRST_CALL = ("first_sample", {"place": "Sample town", "size": 731})
SECOND_CALL = ("second_sample", {"place": "Sample town", "size": 7319})
SAMPLE_ID = "sampleid"  # and a digit


def _sample(call: str, start: str = "", between: str = "", end: str = "", pair: str = "", comma: str = "") -> str:
    """`call` has NAME and ARGUMENTS. Those are JSON, or each a `pair` with KEY, VALUE, QUOTED or IS_STRING."""
    calls = []
    for name, arguments in (FIRST_CALL, SECOND_CALL):
        pairs = [
            pair.replace("KEY", key)
            .replace("VALUE", str(value))
            .replace("QUOTED", json.dumps(value))
            .replace("IS_STRING", json.dumps(isinstance(value, str)))
            for key, value in arguments.items()
        ]
        text = comma.join(pairs) if pair else json.dumps(arguments)
        calls.append(call.replace("NAME", name).replace("ARGUMENTS", text))
    return start + between.join(calls) + end


def _listed(start: str = "", end: str = "") -> str:
    return _sample(_OBJECT, start + "[", ", ", "]" + end)


def _pythonic(start: str, between: str, end: str) -> str:
    return _sample("NAME(ARGUMENTS)", start, between, end, "KEY=QUOTED", ", ")


def _deepseek(call: str) -> str:
    return _sample(
        f"<｜tool▁call▁begin｜>{call}<｜tool▁call▁end｜>", "<｜tool▁calls▁begin｜>", "", "<｜tool▁calls▁end｜>"
    )


def _invocations(outer: str, prefix: str = "", stated: str = "") -> str:
    call = f'<{prefix}invoke name="NAME">ARGUMENTS</{prefix}invoke>'
    pair = f'<{prefix}parameter name="KEY"{stated}>VALUE</{prefix}parameter>'
    return _sample(call, f"<{prefix}{outer}>", "", f"</{prefix}{outer}>", pair)


def _gemma(start: str, end: str, quote: str) -> str:
    return _sample(f"{start}call:NAME{{ARGUMENTS}}{end}", pair="KEY:QUOTED", comma=",").replace('"', quote)


_OBJECT = '{"name": "NAME", "arguments": ARGUMENTS}'
_FUNCTION = "<function=NAME>ARGUMENTS</function>"
_STATED = ' string="IS_STRING"'
_HEADERS = (
    "<|channel|>commentary to=functions.NAME",
    "<|channel|>analysis to=functions.NAME",
    " to=functions.NAME<|channel|>commentary",
)
FORCED_SAMPLE = _listed()  # as the grammar has forced calls written
# A model that writes one of a name's samples may write the others too.
_SAMPLES = {
    "hermes granite4 qwen3_json": [_sample(f"<tool_call>{_OBJECT}</tool_call>")],
    "qwen3_coder qwen3_xml step3p5": [
        _sample(f"<tool_call>{_FUNCTION}</tool_call>", pair="<parameter=KEY>\nVALUE\n</parameter>")
    ],
    "seed_oss": [_sample(f"<seed:tool_call>{_FUNCTION}</seed:tool_call>", pair="<parameter=KEY>VALUE</parameter>")],
    "glm45 glm47": [
        _sample("<tool_call>NAME ARGUMENTS</tool_call>", pair="<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>")
    ],
    "mistral": [
        _listed("[TOOL_CALLS]"),
        _sample("[TOOL_CALLS]NAME[ARGS]ARGUMENTS"),
        _sample(f"[TOOL_CALLS]NAME[CALL_ID]{SAMPLE_ID}0[ARGS]ARGUMENTS"),
        _sample("[TOOL_CALLS]NAME ARGUMENTS"),
    ],
    "deepseek_v3": [_deepseek("function<｜tool▁sep｜>NAME\n```json\nARGUMENTS\n```")],
    "deepseek_v31": [_deepseek("NAME<｜tool▁sep｜>ARGUMENTS")],
    "deepseek_v32": [_invocations("function_calls", "｜DSML｜", _STATED)],
    "deepseek_v4": [_invocations("tool_calls", "｜DSML｜", _STATED)],
    "minimax_m2": [_invocations("minimax:tool_call")],
    "granite": [_listed("<|tool_call|>"), _listed("<tool_call>"), _listed()],
    "llama3_json llama4_json": [_sample(_OBJECT, "", ";"), _sample(_OBJECT, "<|python_tag|>", ";")],
    "gemma4": [_gemma("<|tool_call>", "<tool_call|>", '<|"|>')],
    "functiongemma": [_gemma("<start_function_call>", "<end_function_call>", "<escape>")],
    "openai": [
        _sample(f"{header}{kind}<|message|>ARGUMENTS<|call|>", between="<|start|>assistant")
        for header in _HEADERS
        for kind in (" <|constrain|>json", " json", "")
    ],
    "kimi_k2": [
        _sample(
            "<|tool_call_begin|>functions.NAME:0<|tool_call_argument_begin|>ARGUMENTS<|tool_call_end|>",
            start="<|tool_calls_section_begin|>",
            end="<|tool_calls_section_end|>",
        )
    ],
    "lfm2": [_pythonic("<|tool_call_start|>[", ", ", "]<|tool_call_end|>")],
    "olmo3": [_pythonic("<function_calls>", "\n", "</function_calls>")],
    "pythonic llama4_pythonic": [_pythonic("[", ", ", "]"), _pythonic("<|python_start|>[", ", ", "]<|python_end|>")],
    "phi4_mini_json": [_listed("functools")],
    "longcat": [_sample(f"<longcat_tool_call>{_OBJECT}</longcat_tool_call>")],
}
_THOUGHTS = {
    "deepseek_r1 deepseek_v3 deepseek_v4 qwen3 glm45 glm47 kimi_k2 minimax_m2 nemotron_v3 olmo3": (
        "<think>",
        "</think>",
    ),
    "mistral": ("[THINK]", "[/THINK]"),
    "seed_oss": ("<seed:think>", "</seed:think>"),
    "gemma4": ("<|channel>thought", "<channel|>"),
    "openai_gptoss": ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
}
SAMPLES = {name: samples for names, samples in _SAMPLES.items() for name in names.split()}
THOUGHTS = {name: markers for names, markers in _THOUGHTS.items() for name in names.split()}
# The labels and the ending that models write around content though no earlier turn shows them, by a template's cue.
LABELS = {
    "<response></response>": (("<response>",), "</response>"),
    "<|channel|>analysis": (("<|channel|>final<|message|>", "<|channel|>commentary<|message|>"), ""),
}

# With these names, the format comes from the template as it does with none.
_OTHER_TOOL_PARSERS = """apertus beam cohere_command3 cohere_command4 deepseek_v41 dots ergo ernie45 gigachat3
granite-20b-fc granite_toolcall_parser hf hunyuan_a13b hy_v3 hy_v4 inkling internlm k2_horizon kimi_k3 ling3 mimo
minicpm5 minimax_m3 muse muse_glimmer musespark plamo3 poolside_v1 qwen4 ripple step3 step5 xlam zaya zaya_xml"""
_OTHER_REASONING_PARSERS = """beam cohere_command3 cohere_command4 deepseek_v41 ergo ernie45 granite
granite_thinking_parser hf holo2 hunyuan_a13b hy_v3 hy_v4 inkling k2_horizon kimi_k3 ling3 mimo minicpmv
minimax_m2_append_think minimax_m3 muse muse_glimmer musespark plamo3 poolside_v1 qwen4 ripple step3 step3p5 step5
zaya"""
TOOL_PARSERS = (*SAMPLES, *_OTHER_TOOL_PARSERS.split())
REASONING_PARSERS = (*THOUGHTS, *_OTHER_REASONING_PARSERS.split(), "none")
