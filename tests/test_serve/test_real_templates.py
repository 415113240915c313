"""Each real template writes a thought, an answer and calls, and the format that is derived from it reads them back."""

import pytest

from fp8_format import Fp8KitError
from real_templates import real_templates
from spoken import Answer, Speaker

SCHEMA = {"type": "object", "required": ["code"]}
SCHEMA["properties"] = {
    name: {"type": kind, "description": "A"}
    for name, kind in {"code": "string", "count": "integer", "quick": "boolean", "files": "array"}.items()
}
SCHEMAS = {"ship": SCHEMA, "track.it": SCHEMA}
TOOLS = [{"type": "function", "function": {"name": name, "description": "A", "parameters": SCHEMA}} for name in SCHEMAS]
CALLS = [
    ("ship", {"code": "75011", "count": 2, "files": ["a.txt", {"b": 1}], "quick": True}),
    ("track.it", {"code": "é"}),
]
THINK = {"enable_thinking": True, "thinking": True}
THOUGHT, CONTENT = "An easy sum.", "Nine, all told."


def outcomes(speaker, switches):
    """Of its calls and of its text: read, refused, wrong, or not shown by the template."""
    if not speaker.conventions.reads_reasoning:
        return "refused", "refused"
    has_calls = speaker.conventions.shows_tools and speaker.conventions.reads_calls
    chat = speaker.chat(SCHEMAS if has_calls else {}, variables=switches)
    variables = switches | ({"tools": TOOLS} if has_calls else {})

    def outcome(content, calls):
        text = speaker.written(chat, THOUGHT, content, calls, **variables)
        text = text or speaker.written(chat, "", content, calls, **variables)  # the prompt has closed the thought
        if not text or not all(part in text for part in (content, *(name for name, _ in calls))):
            return "not shown"
        found = speaker.read(chat, text)
        right = Answer(THOUGHT if THOUGHT in text else "", content, calls)
        if found._replace(content=found.content.strip()) == right:
            return "read"
        return f"wrong: {text!r} gave {found}"

    if not has_calls:
        return "refused", outcome(CONTENT, [])
    both, one = outcome("", CALLS), outcome("", CALLS[:1])
    return one if both in ("not shown", "read") else both, outcome(CONTENT, [])


@pytest.mark.slow
def test_none_is_silently_wrong_and_most_calls_are_read(tmp_path, caplog):
    results, others = {}, []
    for template, name in {text: name for name, text in real_templates().items()}.items():
        caplog.clear()
        try:
            speaker = Speaker(template, tmp_path / name)
        except Fp8KitError:
            continue
        if not speaker.tokenizer.has_chat_template:
            continue
        calls, text = outcomes(speaker, THINK)
        if "thinking" in template:
            others += [(name, outcomes(speaker, switches)) for switches in ({}, dict.fromkeys(THINK, False))]
        if speaker.conventions.shows_tools and calls == "refused":
            assert "-parser" in caplog.text, f"{name}: nothing was said at start-up"
        results[name] = (calls if speaker.conventions.shows_tools else "no tools", text)
    calls = {name: found for name, (found, _) in results.items() if found != "no tools"}
    unread = {name: found[:9] for name, found in calls.items() if found != "read"}
    print(f"{len(results)} templates, {len(calls)} show tools, {len(calls) - len(unread)} read. The others: {unread}")
    print("Text not read:", {name: text[:9] for name, (_, text) in results.items() if text != "read"})
    wrong = [
        f"{name}: {found}" for name, both in [*results.items(), *others] for found in both if found.startswith("wrong")
    ]
    assert not wrong, "\n".join(wrong)
    assert len(results) >= 90
    assert len(unread) <= 0.15 * len(calls)
