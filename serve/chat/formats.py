"""How models write tool calls and reasoning, as data for transformers' response parser. The names are vLLM's."""

import re
from typing import Any, NamedTuple

from fp8_format.models.conversation import WRITTEN_CALLS

Field = dict[str, Any]  # of a response template

FORCED = "\ufdd3"  # a key that no model writes
_GAP = r"\s{0,8}"
_NAME = r"(?P<name>[\w.-]+)"


class ToolFormat(NamedTuple):
    fields: tuple[Field, ...]  # each gives a call, or a list of them
    marker: str = ""  # what a call starts with
    plain_json: bool = False  # a call is the marker and its JSON

    @property
    def written(self) -> str:
        """A call's JSON goes in here, for a template that has no way to show earlier calls."""
        return WRITTEN_CALLS[self.marker] if self.plain_json else ""


class Thinking(NamedTuple):
    open: str
    close: str


def _field(start: str, end: str | None, pair: str | None = None) -> Field:
    """Its body is JSON, or else `pair` finds each key and value."""
    field: Field = {"open_pattern": start, "content": "json", "repeats": True}
    field |= {"close_pattern": end} if end else {}
    if pair:
        return field | {"content": "text", "transform": {"name": "{name}", "pairs": "{content}", "pattern": pair}}
    return field | ({"transform": {"name": "{name}", "arguments": "{content}"}} if _NAME in start else {})


def bound_after(marker: str) -> ToolFormat:
    """Beside a schema, a model's own marker is followed by calls as the grammar forces them."""
    field = {"open_pattern": f"^{_GAP}{re.escape(marker)}", "transform": {FORCED: "{content}"}}
    return ToolFormat((field,), marker)


def _deepseek(head: str, tail: str) -> ToolFormat:
    start = f"{_GAP}(?:<｜tool▁calls▁begin｜>)?<｜tool▁call▁begin｜>{head}"
    end = f"{tail}<｜tool▁call▁end｜>(?:{_GAP}<｜tool▁calls▁end｜>)?"
    return ToolFormat((_field(start, end),), "<｜tool▁calls▁begin｜>")


def _dsml(outer: str) -> ToolFormat:
    start = f'{_GAP}(?:<｜DSML｜{outer}>{_GAP})?<｜DSML｜invoke name="{_NAME}">'
    pair = '<｜DSML｜parameter name="(?P<key>[^"]+)"(?: string="(?P<string>true|false)")?>(?P<value>.*?)'
    pair += "</｜DSML｜parameter>"
    return ToolFormat((_field(start, f"</｜DSML｜invoke>(?:{_GAP}</｜DSML｜{outer}>)?", pair),), f"<｜DSML｜{outer}>")


_QWEN_PAIR = r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>(?:(?!\n<parameter=).)*?)\n?</parameter>"
_GLM_PAIR = r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>"
_MISTRAL = rf"{_GAP}\[TOOL_CALLS\]"
# In the order in which they are tried on a template's sample call.
_TOOLS = {
    "hermes": ToolFormat((_field(f"{_GAP}<tool_call>", "</tool_call>"),), "<tool_call>", plain_json=True),
    "qwen3_coder qwen3_xml": ToolFormat(
        (_field(f"{_GAP}<tool_call>{_GAP}<function={_NAME}>", f"</function>{_GAP}</tool_call>", _QWEN_PAIR),),
        "<tool_call>",
    ),
    "glm45 glm47": ToolFormat((_field(f"{_GAP}<tool_call>{_NAME}", "</tool_call>", _GLM_PAIR),), "<tool_call>"),
    "mistral": ToolFormat(
        (
            _field(rf"{_MISTRAL}{_GAP}(?=\[)", None),
            _field(rf"{_MISTRAL}{_NAME}(?:\[CALL_ID\]\w+)?(?:\[ARGS\])?(?=\{{)", r"(?=\[TOOL_CALLS\])"),
        ),
        "[TOOL_CALLS]",
    ),
    "deepseek_v3": _deepseek(f"function<｜tool▁sep｜>{_NAME}\n```json", f"```{_GAP}"),
    "deepseek_v31": _deepseek(f"{_NAME}<｜tool▁sep｜>", ""),
    "deepseek_v32": _dsml("function_calls"),
    "deepseek_v4": _dsml("tool_calls"),
    "granite": ToolFormat(
        (_field(rf"{_GAP}<\|tool_call\|>|^{_GAP}(?:<tool_call>{_GAP})?(?=\[)", None),),
        "<|tool_call|>",
        plain_json=True,
    ),
    "llama3_json llama4_json": ToolFormat((_field(rf"^{_GAP}(?:<\|python_tag\|>)?(?=\{{)", None),)),
}
_THINKING = {
    "deepseek_r1 deepseek_v3 qwen3 glm45 kimi_k2 minimax_m2 nemotron_v3 olmo3": Thinking("<think>", "</think>"),
    "mistral": Thinking("[THINK]", "[/THINK]"),
    "seed_oss": Thinking("<seed:think>", "</seed:think>"),
    "gemma4": Thinking("<|channel>thought", "<channel|>"),
}
TOOL_FORMATS = {name: value for names, value in _TOOLS.items() for name in names.split()}
THINKING = {name: value for names, value in _THINKING.items() for name in names.split()}
PAIRS = {field.get("transform", {}).get("pattern") for each in _TOOLS.values() for field in each.fields} - {None}
