"""/v1/responses, through a real server and the openai package's own types."""

import json

import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter
from pydantic_core import from_json

from dictation import dictation, spelled
from scripted import CALLS, TOOLS, WEATHER
from serve.api.errors import ApiError
from serve.api.protocols import responses
from serve.api.protocols.exchange import Context
from serve.api.protocols.responses import Responses
from serve.api.protocols.responses_body import ResponsesBody
from serve.chat.events import CallArguments, CallEnd, CallStart

ROUTE, CHAT = "/v1/responses", "/v1/chat/completions"
ASK = [{"role": "user", "content": "Go"}]
FLAT = [{"type": "function"} | tool["function"] for tool in TOOLS]
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
PATCHER = {"type": "custom", "name": "apply_patch", "description": "Edits.", "format": GRAMMAR}
PATCH = '*** Begin\n+\tsay("é😀\\n")\n'
EVENT = TypeAdapter(ResponseStreamEvent)


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    with dictation(tiny, tmp_path_factory.mktemp("responses")) as server:
        yield server


def answered(server, **body):
    """The response and a stream's events, which must come to the same."""

    def without_ids(response):
        return [item.model_dump(exclude={"id", "call_id"}) for item in response.output]

    whole = Response.model_validate(server.http.post(ROUTE, json=body).json())
    events = [EVENT.validate_python(event) for event in server.events(ROUTE, body)]
    assert [event.sequence_number for event in events] == [*range(len(events))]
    assert (events[0].type, events[-1].type) == ("response.created", f"response.{whole.status}")
    last = events[-1].response
    assert without_ids(last) == without_ids(whole)
    done = [event.item for event in events if event.type == "response.output_item.done"]
    assert [item for item in done if item.status == "completed" or "call" not in item.type] == last.output
    return whole, events


def deltas(events, kind):
    return "".join(event.delta for event in events if event.type == f"response.{kind}.delta")


def test_reasoning_text_and_calls_are_items(server):
    server.say("<think>Hm</think>Wait." + spelled(*CALLS))
    whole, events = answered(server, input="Go", tools=FLAT)
    assert (deltas(events, "reasoning_text"), deltas(events, "output_text")) == ("Hm", "Wait.")
    assert deltas(events, "function_call_arguments") == "".join(item.arguments for item in whole.output[2:])
    with server.live.openai.responses.stream(model="tiny", input="Go", tools=FLAT) as stream:
        streamed = stream.get_final_response()
    for response in (whole, streamed):
        assert [item.type for item in response.output] == ["reasoning", "message", "function_call", "function_call"]
        assert (response.output[0].content[0].text, response.output_text) == ("Hm", "Wait.")
        assert [(item.name, json.loads(item.arguments)) for item in response.output[2:]] == CALLS
        assert {response.status, *(item.status for item in response.output)} == {"completed"}
        assert 0 < response.usage.output_tokens_details.reasoning_tokens < response.usage.output_tokens


def test_items_sent_back_give_the_same_prompt_as_chat(server):
    server.say("<think>Hm</think>Wait." + spelled(*CALLS))
    output = server.http.post(ROUTE, json={"input": "Go", "tools": FLAT}).json()["output"]
    late = {"role": "developer", "content": "Hurry"}
    items, messages, calls = [], [], []
    for call in output[2:]:
        items.append({"type": "function_call_output", "call_id": call["call_id"], "output": "sun"})
        messages.append({"role": "tool", "tool_call_id": call["call_id"], "content": "sun"})
        calls.append({"id": call["call_id"], "function": {"name": call["name"], "arguments": call["arguments"]}})
    turn = {"role": "assistant", "reasoning": "Hm", "content": "Wait.", "tool_calls": calls}
    ours = {"instructions": "Be brief", "input": [*ASK, *output, *items, late], "reasoning": {"effort": "low"}}
    chats = {"messages": [{"role": "system", "content": "Be brief"}, *ASK, turn, *messages, late]}
    prompt = server.prompt(ROUTE, ours | {"tools": FLAT})
    assert prompt == server.prompt(CHAT, chats | {"tools": TOOLS, "reasoning_effort": "low"})
    assert "<think>Hm</think>Wait." in prompt and prompt.endswith("[system]Hurry</s>[assistant]")


def test_a_request_as_codex_makes_it(server):
    space = {"type": "namespace", "name": "sea", "description": "Of the coast.", "tools": FLAT[1:]}
    body = {
        "instructions": "Code",
        "input": [{"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Go"}]}],
        "tools": [PATCHER, space, {"type": "web_search", "external_web_access": False}],
        "reasoning": {"effort": "medium", "summary": "auto"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "a",
        "text": {"verbosity": "low"},
        "stream_options": {"include_obfuscation": False},
        "client_metadata": {"x-codex-installation-id": "b"},
    }
    server.say(spelled(("apply_patch", {"input": PATCH}), ("sea__tides", CALLS[1][1])))
    whole, events = answered(server, **body)
    patch, tides = whole.output
    assert (patch.type, patch.name, patch.input) == ("custom_tool_call", "apply_patch", PATCH)
    assert deltas(events, "custom_tool_call_input") == PATCH
    assert (tides.namespace, tides.name, json.loads(tides.arguments)) == ("sea", *CALLS[1])

    body["input"] += [item.model_dump(exclude_none=True) for item in whole.output]
    body["input"].append({"type": "custom_tool_call_output", "call_id": patch.call_id, "output": "Patched"})
    prompt = server.prompt(ROUTE, body)
    for shown in ("start: /.+/", "Of the coast.", json.dumps(PATCH, ensure_ascii=False), f"{patch.call_id}Patched"):
        assert shown in prompt
    assert prompt.count('"sea__tides"') == 2 and "web_search" not in prompt


@pytest.mark.parametrize("arguments", [json.dumps({"input": PATCH}, ensure_ascii=flag) for flag in (True, False)])
def test_a_custom_tools_input_streams_with_a_cut_at_every_character(arguments):
    exchange = Responses(ResponsesBody(input="Go", tools=[PATCHER]), Context("tiny", None, []))
    frames = exchange.chunk(0, [CallStart("a", "apply_patch")])
    for character in arguments[:-1]:
        frames += exchange.chunk(0, [CallArguments(character)])
    assert deltas([EVENT.validate_python(frame.data) for frame in frames], "custom_tool_call_input") == PATCH
    frames = exchange.chunk(0, [CallArguments("}"), CallEnd(True)])
    assert [frame.name for frame in frames] == ["response.custom_tool_call_input.done", "response.output_item.done"]
    (failed,) = exchange.closing(ApiError(500, "it failed"))
    assert EVENT.validate_python(failed.data).response.error.message == "it failed"


@pytest.mark.parametrize(("limit", "status"), [(None, "completed"), (45, "incomplete")])
def test_a_call_that_breaks_or_is_cut_is_never_completed(server, limit, status):
    server.say(
        '<tool_call>\n{"name": "weather", "arguments": {"city": "Rome" oh no' if limit is None else spelled(*CALLS)
    )
    body = {"input": "Go", "tools": FLAT, "max_output_tokens": limit}
    whole, events = answered(server, **body)
    assert [(item.type, item.status) for item in whole.output] == [("message", status)]
    assert "weather" in whole.output_text and not any("arguments.done" in event.type for event in events)
    with server.live.openai.responses.stream(model="tiny", **body) as stream:
        assert [*stream][-1].response.output_text == whole.output_text


def test_a_broken_call_holds_nothing_to_run_and_may_be_sent_back(server):
    exchange = Responses(ResponsesBody(input="Go", tools=[PATCHER, *FLAT]), Context("tiny", None, []))
    patch = exchange.chunk(0, [CallStart("a", "apply_patch"), CallArguments('{"input": "ha'), CallEnd(False)])
    tides = exchange.chunk(0, [CallStart("b", "tides"), CallEnd(False)])
    patch, tides = (frames[-1].data["item"] for frames in (patch, tides))
    assert (patch["status"], patch["input"]) == ("incomplete", "")
    assert (tides["status"], tides["arguments"]) == ("incomplete", "{")
    result = {"type": "function_call_output", "call_id": "b", "output": "not JSON"}
    assert "not JSON" in server.prompt(ROUTE, {"input": [*ASK, tides, result], "tools": FLAT})


def test_a_schema_and_the_choice_of_tools(server):
    text = json.dumps(CALLS[1][1])
    server.say(f"{text} and more")
    form = {"type": "json_schema", "name": "weather", "schema": WEATHER}
    assert answered(server, input="Go", text={"format": form})[0].output_text == text
    server.say(spelled(CALLS[1]))
    named = {"type": "function", "name": "tides"}
    for choice in (named, {"type": "allowed_tools", "mode": "required", "tools": [named]}):
        request = ResponsesBody(input="Go", tools=FLAT, tool_choice=choice).request().conversation
        assert request.tool_choice == "required"
        assert [tool.name for tool in request.tools if request.only_tool in (None, tool.name)] == ["tides"]


@pytest.mark.parametrize("field", ["user", "cache_salt"])
def test_a_prefix_is_reused_by_its_owner_alone(server, field):
    def cached(owner):
        usage = server.http.post(ROUTE, json={"input": "secret" * 20, field: owner}).json()["usage"]
        return usage["input_tokens_details"]["cached_tokens"]

    server.say("")
    assert (cached("a"), cached("b")) == (0, 0) and cached("a") > 100


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"background": True}, "background"),
        ({"truncation": "auto"}, "truncation"),
        ({"include": ["message.output_text.logprobs"]}, "logprobs"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "web_search"),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tool_choice"),
        ({"tools": [{"type": "function"}]}, "name"),
        ({"tools": [{"type": "namespace", "name": "a", "tools": 1}]}, "list of tools"),
        ({"tools": [{"type": "namespace", "name": "a" * 200, "tools": FLAT}]}, "126 characters"),
        ({"text": {"format": {"type": "json_schema"}}}, "schema"),
        ({"input": []}, "input"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "item_reference"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input_image"),
        ({"input": [{"type": ["a"]}]}, "not supported"),
        ({"max_output_tokens": 5000}, "maximum context length"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(server, fields, words):
    response = server.http.post(ROUTE, json={"input": "Go"} | fields)
    assert response.status_code == 400 and words in response.json()["error"]["message"]


def test_a_long_patch_is_decoded_once_as_it_streams(monkeypatch):
    decoded = []
    monkeypatch.setattr(responses, "from_json", lambda text: decoded.append(len(text)) or from_json(text))
    exchange = Responses(ResponsesBody(input="Go", tools=[PATCHER]), Context("tiny", None, []))
    events = [CallStart("a", "apply_patch"), CallArguments('{"input": "'), *[CallArguments("+ a line\\n")] * 500]
    frames = [frame for event in events for frame in exchange.chunk(0, [event])]
    assert "".join(frame.data.get("delta", "") for frame in frames) == "+ a line\n" * 500
    assert max(decoded) < 20


def test_chat_takes_back_the_broken_call_that_it_streamed(server):
    server.say('<tool_call>\n{"name": "weather", "arguments": {"city": "Rome" oh no')
    stream = server.live.openai.chat.completions.create(model="tiny", messages=ASK, tools=TOOLS, stream=True)
    arguments = "".join(call.function.arguments for chunk in stream for call in chunk.choices[0].delta.tool_calls or ())
    assert arguments == '{"city": "Rome"'

    def sent_back(arguments):
        call = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": arguments}}
        turns = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "a", "content": "Error"}]
        return {"messages": ASK + turns}

    assert server.prompt(CHAT, sent_back(arguments)) == server.prompt(CHAT, sent_back("{}"))
    assert server.http.post(CHAT, json=sent_back("city=Rome")).status_code == 400
