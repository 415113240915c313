"""/v1/messages, through a real server and the anthropic package's own types."""

import json
import re

import anthropic
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from pydantic import TypeAdapter

from dictation import CONTEXT, dictation, spelled
from live import KEY
from scripted import CALLS, TOOLS, WEATHER

ROUTE, CHAT = "/v1/messages", "/v1/chat/completions"
ASK = [{"role": "user", "content": "Go"}]
BODY = {"model": "tiny", "max_tokens": 64_000, "messages": ASK}
OWN = [{"name": tool["function"]["name"], "input_schema": WEATHER} for tool in TOOLS]
SEARCH = {"type": "web_search_20250305", "name": "web_search"}
CACHED = {"cache_control": {"type": "ephemeral"}}
EVENT = TypeAdapter(RawMessageStreamEvent)


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    with dictation(tiny, tmp_path_factory.mktemp("messages")) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    return anthropic.Anthropic(base_url=str(server.http.base_url), api_key=KEY, max_retries=0, timeout=120)


def answered(server, client, **fields):
    """The message, to which the client must also put a stream together."""

    def said(message):
        blocks = [block.model_dump(exclude={"id", "parsed_output"}, exclude_none=True) for block in message.content]
        return blocks, message.stop_reason, message.stop_sequence, message.usage.output_tokens

    whole = Message.model_validate(server.http.post(ROUTE, json=BODY | fields).json())
    with client.messages.stream(**BODY | fields) as stream:
        assert said(stream.get_final_message()) == said(whole)
    return whole


def test_thinking_text_and_calls_are_blocks(server, client):
    server.say("<think>Hm</think>Wait." + spelled(*CALLS))
    message = answered(server, client, tools=OWN, thinking={"type": "adaptive"})
    thought, text, *calls = message.content
    assert (thought.thinking, text.text, message.stop_reason) == ("Hm", "Wait.", "tool_use") and thought.signature
    assert [(call.name, call.input) for call in calls] == CALLS
    events = [EVENT.validate_python(event) for event in server.events(ROUTE, BODY | {"tools": OWN})]
    frame = [(event.type, getattr(event, "index", None)) for event in events if event.type != "content_block_delta"]
    blocks = [(f"content_block_{edge}", index) for index in range(4) for edge in ("start", "stop")]
    assert frame == [("message_start", None), *blocks, ("message_delta", None), ("message_stop", None)]
    single = {"type": "auto", "disable_parallel_tool_use": True}
    blocks = client.messages.create(**BODY, tools=OWN, tool_choice=single).content
    assert [block.name for block in blocks if block.type == "tool_use"] == ["weather"]


def test_a_tool_loop_gives_the_same_prompt_as_chat_and_is_counted(server, client):
    server.say("<think>Hm</think>Wait." + spelled(*CALLS))
    content = server.http.post(ROUTE, json=BODY | {"tools": OWN}).json()["content"]
    first, second = (block["id"] for block in content[2:])
    results = [
        {"type": "tool_result", "tool_use_id": first, "content": [{"type": "text", "text": "sun"}], **CACHED},
        {"type": "tool_result", "tool_use_id": second, "content": "no sea", "is_error": True},
        {"type": "text", "text": "Well?"},
    ]
    late = {"role": "system", "content": "Hurry"}
    ours = {
        "system": [{"type": "text", "text": "Be brief", **CACHED}],
        "messages": [*ASK, {"role": "assistant", "content": content}, {"role": "user", "content": results}, late],
        "tools": [OWN[0], OWN[1] | CACHED, SEARCH],
    }
    calls = [
        {"id": block["id"], "function": {"name": block["name"], "arguments": block["input"]}} for block in content[2:]
    ]
    messages = [
        {"role": "system", "content": "Be brief"},
        *ASK,
        {"role": "assistant", "reasoning": "Hm", "content": "Wait.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": first, "content": "sun"},
        {"role": "tool", "tool_call_id": second, "content": "Error:\nno sea"},
        {"role": "user", "content": "Well?"},
        late,
    ]
    prompt = server.prompt(ROUTE, BODY | ours)
    assert prompt == server.prompt(CHAT, {"messages": messages, "tools": TOOLS}) and "<think>Hm</think>" in prompt
    usage = client.beta.messages.create(**BODY | ours).usage
    counted = client.beta.messages.count_tokens(model="tiny", **ours).input_tokens
    assert counted == usage.input_tokens + usage.cache_read_input_tokens > usage.cache_read_input_tokens > 0


def test_a_billing_line_spoils_no_prefix_and_users_share_none(server, client):
    def cached(request, user):
        texts = (f"x-anthropic-billing-header: cc_version=2; cch={request};", "secret" * 20)
        system = [{"type": "text", "text": text} for text in texts]
        with client.messages.stream(**BODY, system=system, metadata={"user_id": user}) as stream:
            return stream.get_final_message().usage.cache_read_input_tokens

    server.say("")
    assert (cached(1, "a"), cached(1, "b")) == (0, 0) and cached(2, "a") > 100
    assert server.prompt(ROUTE, BODY | {"system": "x-anthropic-billing-header: a\nKept"}).startswith("[system]Kept")


@pytest.mark.parametrize(
    ("fields", "start"),
    [
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, "[thinking True][user]"),
        ({"thinking": {"type": "adaptive"}, "output_config": {"effort": "low"}}, "[thinking True][effort low][user]"),
        ({"thinking": {"type": "disabled"}}, "[thinking False][user]"),
        ({}, "[user]"),
    ],
)
def test_thinking_reaches_the_template(server, fields, start):
    assert server.prompt(ROUTE, BODY | fields).startswith(start)


def test_stops_a_prefill_and_a_schema(server, client):
    server.say("one, two")
    for fields, expected in (
        ({}, ("one, two", "end_turn", None)),
        ({"stop_sequences": [", "]}, ("one", "stop_sequence", ", ")),
        ({"max_tokens": 2}, ("on", "max_tokens", None)),
    ):
        message = answered(server, client, **fields)
        assert (message.content[0].text, message.stop_reason, message.stop_sequence) == expected
    warmed = answered(server, client, max_tokens=0)
    assert (warmed.content, warmed.stop_reason) == ([], "max_tokens")
    begun = [*ASK, {"role": "assistant", "content": "Well"}]
    assert server.prompt(ROUTE, BODY | {"messages": begun}) == "[user]Go</s>[assistant]Well"
    text = json.dumps(CALLS[1][1])
    server.say(f"{text} and more")
    form = {"format": {"type": "json_schema", "schema": WEATHER}}
    assert answered(server, client, output_config=form).content[0].text == text


def test_the_choice_of_tools(server, client):
    server.say(spelled(CALLS[0]))
    assert client.messages.create(**BODY, tools=OWN, tool_choice={"type": "none"}).stop_reason == "end_turn"
    server.say("No. " * 20)
    for choice, names in (({"type": "any"}, ("weather", "tides")), ({"type": "tool", "name": "tides"}, ("tides",))):
        choice["disable_parallel_tool_use"] = True
        message = client.messages.create(**BODY, tools=OWN, tool_choice=choice, extra_body={"temperature": 0})
        assert message.stop_reason == "tool_use" and message.content[-1].name in names


@pytest.mark.parametrize(("limit", "reason"), [(200, "end_turn"), (45, "max_tokens")])
def test_a_call_that_breaks_or_is_cut_never_stops_as_a_block(server, client, limit, reason):
    server.say('<tool_call>\n{"name": "weather", "arguments": {"city": "Rome" oh no')
    body = BODY | {"tools": OWN, "max_tokens": limit}
    whole = client.messages.create(**body)
    assert [block.type for block in whole.content] == ["text"] and whole.stop_reason == reason
    with client.messages.stream(**body) as stream:
        assert [event.content_block.text for event in stream if event.type == "content_block_stop"] == [
            whole.content[0].text
        ]
        assert stream.get_final_message().stop_reason == reason


@pytest.mark.parametrize("excess", [0, 500, 100_000])
def test_an_overflow_has_the_numbers_that_agents_compact_by(server, client, excess):
    frame = client.messages.count_tokens(model="tiny", messages=[{"role": "user", "content": "a"}]).input_tokens - 1
    messages = [{"role": "user", "content": "a" * (CONTEXT + excess - frame)}]
    with pytest.raises(anthropic.BadRequestError) as raised:
        client.messages.create(model="tiny", max_tokens=10, messages=messages)
    found = re.fullmatch(r"prompt is too long: (\d+) tokens > (\d+) maximum", raised.value.body["error"]["message"])
    assert int(found[2]) == CONTEXT - 1
    assert CONTEXT + min(excess, 500) <= int(found[1]) <= CONTEXT + excess


def test_results_that_come_as_they_finish_are_shown_in_the_order_of_their_calls(server):
    calls = [{"type": "tool_use", "id": name, "name": "weather", "input": {"city": name}} for name in ("Rome", "Oslo")]
    results = [{"type": "tool_result", "tool_use_id": call["id"], "content": "."} for call in calls]
    prompts = []
    for given in (results, results[::-1]):
        messages = [*ASK, {"role": "assistant", "content": calls}, {"role": "user", "content": given}]
        prompts.append(server.prompt("/v1/messages", BODY | {"messages": messages}))
    assert prompts[0] == prompts[1] and "[tool]Rome.</s>[tool]Oslo.</s>" in prompts[0]


def test_errors_have_anthropics_shape(server, client):
    long = [{"role": "user", "content": "a" * 2 * CONTEXT}]
    for asker, fields, failure, kind, words in (
        (client.with_options(api_key="b"), {}, anthropic.AuthenticationError, "authentication_error", "key"),
        (client, {"model": "claude"}, anthropic.NotFoundError, "not_found_error", "tiny"),
        (client, {"messages": long}, anthropic.BadRequestError, "invalid_request_error", "^prompt is too long"),
    ):
        with pytest.raises(failure) as raised:
            asker.messages.create(**BODY | fields)
        error = ErrorResponse.model_validate(raised.value.body).error
        assert error.type == kind and re.search(words, error.message)
    assert client.messages.count_tokens(model="tiny", messages=long).input_tokens > 2 * CONTEXT


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "role"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "image"),
        ({"messages": [{"role": "user", "content": [{"type": "tool_result"}]}]}, "tool_use_id"),
        ({"messages": [*ASK, {"role": "assistant", "content": [{"type": "tool_use"}]}]}, "input"),
        ({"system": 1}, "system"),
        ({"tools": [{"name": "a"}]}, "input_schema"),
        ({"tools": [SEARCH], "tool_choice": {"type": "tool", "name": "web_search"}}, "tool_choice"),
        ({"mcp_servers": [{"name": "a"}]}, "mcp_servers"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(server, fields, words):
    for route in (ROUTE, f"{ROUTE}/count_tokens"):
        response = server.http.post(route, json=BODY | fields)
        assert response.status_code == 400 and words in ErrorResponse.model_validate(response.json()).error.message
