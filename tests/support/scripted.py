"""A tiny model that speaks each tool format. The templates are model-written, in the makers' layouts."""

import json
import shutil
from typing import NamedTuple

import torch
from transformers import AutoTokenizer

from models import EOS

WEATHER = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 8}, "days": {"enum": [1, 2], "type": "integer"}},
}
WEATHER |= {"required": ["city", "days"], "additionalProperties": False}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": WEATHER}} for name in ("weather", "tides")]
CALLS = [("weather", {"city": "Zürich", "days": 2}), ("tides", {"city": "12", "days": 1})]


class Format(NamedTuple):
    tokens: str  # its control tokens
    call: str  # Jinja, of `f`
    before: str = ""
    between: str = ""
    after: str = ""


_JSON = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}'
_DEEPSEEK = "<｜tool▁calls▁begin｜> <｜tool▁call▁begin｜> <｜tool▁sep｜> <｜tool▁call▁end｜> <｜tool▁calls▁end｜>"
_BEGIN, _CALL, _SEP, _CALL_END, _END = _DEEPSEEK.split()
_NAME, _ARGUMENTS = "{{ f.name }}", "{{ f.arguments | tojson }}"


def _pairs(pair):
    return "{% for k, v in f.arguments.items() %}" + pair + "{% endfor %}"


_QWEN = _pairs("<parameter={{ k }}>\n{{ v }}\n</parameter>\n")
_GLM = _pairs("<arg_key>{{ k }}</arg_key>\n<arg_value>{{ v }}</arg_value>\n")
_DSML = _pairs('<｜DSML｜parameter name="{{ k }}" string="{{ (v is string) | tojson }}">{{ v }}</｜DSML｜parameter>\n')
_FENCED = "\n```json\n{{ '' + f.arguments }}\n```"
_TAGS = "<tool_call> </tool_call>"
FORMATS = {
    "hermes": Format(_TAGS, f"<tool_call>\n{_JSON}\n</tool_call>", between="\n"),
    "qwen3_coder": Format(_TAGS, f"<tool_call>\n<function={_NAME}>\n{_QWEN}</function>\n</tool_call>", between="\n"),
    "glm45": Format(
        f"{_TAGS} <arg_key> </arg_key> <arg_value> </arg_value>", f"\n<tool_call>{_NAME}\n{_GLM}</tool_call>"
    ),
    "mistral": Format("[TOOL_CALLS]", _JSON, "[TOOL_CALLS] [", ", ", "]"),
    "mistral with names": Format("[TOOL_CALLS] [ARGS]", f"[TOOL_CALLS]{_NAME}[ARGS]{_ARGUMENTS}"),
    "granite": Format("<|tool_call|>", _JSON, "<|tool_call|>[", ", ", "]"),
    "llama3_json": Format("<|python_tag|>", _JSON.replace('"arguments"', '"parameters"')),
    "deepseek_v3": Format(_DEEPSEEK, f"{_CALL}function{_SEP}{_NAME}{_FENCED}{_CALL_END}", _BEGIN, "\n", _END),
    "deepseek_v31": Format(_DEEPSEEK, f"{_CALL}{_NAME}{_SEP}{_ARGUMENTS}{_CALL_END}", _BEGIN, "", _END),
    "deepseek_v32": Format(
        "｜DSML｜",
        f'<｜DSML｜invoke name="{_NAME}">\n{_DSML}</｜DSML｜invoke>\n',
        "<｜DSML｜function_calls>\n",
        "",
        "</｜DSML｜function_calls>",
    ),
}
FORMATS["deepseek_v4"] = FORMATS["deepseek_v32"]._replace(
    before="<｜DSML｜tool_calls>\n", after="</｜DSML｜tool_calls>"
)


def speaking(source, folder, name="hermes", thinking="", **config):
    """A copy with the format's tokens and template. `thinking` is `opened` if the prompt opens it, or `free`."""
    form, tokenizer = FORMATS[name], AutoTokenizer.from_pretrained(shutil.copytree(source, folder, dirs_exist_ok=True))
    tokenizer.add_tokens([*form.tokens.split(), "<think>", "</think>"], special_tokens=name != "hermes")
    before, between, after = (f"{{{{ {json.dumps(text, ensure_ascii=False)} }}}}" for text in form[2:])
    call = "{% set f = c.function %}{{ '' }}" + form.call + "{% if not loop.last %}" + between + "{% endif %}"
    calls = (
        "{% if m.tool_calls %}" + before + "{% for c in m.tool_calls %}" + call + "{% endfor %}" + after + "{% endif %}"
    )
    opening = {"": "", "free": "{# </think> #}", "opened": "<think>{{ '\n' }}"}[thinking]
    tools = "{% if tools %}[tools]{{ tools | map(attribute='function.name') | join(' ') }}{% endif %}{{ greeting }}"
    turns = "{% for m in messages %}[{{ m.role }}]{{ m.content }}" + calls + "</s>{% endfor %}"
    tokenizer.chat_template = tools + turns + "{% if add_generation_prompt %}[assistant]" + opening + "{% endif %}"
    for key, value in config.items():
        setattr(tokenizer, key, value)
    tokenizer.save_pretrained(folder)
    return folder


def written(tokenizer, name, calls):
    """The calls as the template writes them."""
    spell = json.dumps if name == "deepseek_v3" else dict
    turn = {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"function": {"name": call, "arguments": spell(arguments)}} for call, arguments in calls],
    }
    return tokenizer.render_chat([turn], reply=False).removeprefix("[assistant]").removesuffix("</s>")


def recite(engine, tokens):
    """From now on the model prefers these tokens, and then its end token. All else in the engine is real."""
    draw = type(engine.sampler).draw

    def scripted(logits, generations):
        logits = logits.clone()
        for row, generation in zip(logits, generations, strict=True):
            row[[*tokens, *[EOS] * 999][len(generation.tokens) - len(generation.prompt)]] = 1000
        return draw(engine.sampler, logits, generations)

    engine.sampler.draw = torch.no_grad()(scripted)
