"""What applications and operators use, through a real server and the openai package's own types."""

import json
import logging
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

import fp8kit
from benchmarks.harness import server
from conftest import assert_one_line_error, run
from live import eventually, live_server
from models import SMALL, TOKENS, runner_for
from scripted import CALLS, TOOLS, WEATHER, recite, speaking, written
from serve import LLM, SamplingParams
from serve.api import metrics

ASK = [{"role": "user", "content": "Go"}]
FLAT = [{"type": "function", "strict": False} | tool["function"] for tool in TOOLS]


@pytest.fixture(scope="module")
def live(tiny, tmp_path_factory):
    with live_server(
        speaking(tiny(max_position_embeddings=512), tmp_path_factory.mktemp("chat"), thinking="free")
    ) as live:
        yield live


def say(live, text="<think>Hm</think>Wait.", calls=CALLS):
    tokenizer = live.frontend.tokenizer
    recite(
        live.engine,
        tokenizer.encode(text + (written(tokenizer, "hermes", calls) if calls else ""), special_tokens=False),
    )


def events(live, route, **body):
    lines = live.http.post(route, json=body | {"stream": True}).text.splitlines()
    return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]


def test_chat_gives_reasoning_and_calls_in_openais_shapes_streamed_or_not(live):
    say(live)
    whole = ChatCompletion.model_validate(
        live.http.post("/v1/chat/completions", json={"messages": ASK, "tools": TOOLS}).json()
    )
    with live.openai.chat.completions.stream(model="tiny", messages=ASK, tools=TOOLS) as stream:
        streamed = stream.get_final_completion()
    for (choice,) in (whole.choices, streamed.choices):
        message = choice.message
        assert (message.reasoning, message.content, choice.finish_reason) == ("Hm", "Wait.", "tool_calls")
        assert [(each.function.name, json.loads(each.function.arguments)) for each in message.tool_calls] == CALLS
        assert len({each.id for each in message.tool_calls}) == 2
    usage = {"include_usage": True, "continuous_usage_stats": True}
    chunks = [
        *map(
            ChatCompletionChunk.model_validate,
            events(live, "/v1/chat/completions", messages=ASK, tools=TOOLS, stream_options=usage),
        )
    ]
    counts = [chunk.usage.completion_tokens for chunk in chunks]
    assert counts == sorted(counts) and counts[0] < counts[-1] == whole.usage.completion_tokens


def test_responses_has_items_in_openais_shapes_streamed_or_not(live):
    say(live)
    body = {"input": "Go", "tools": FLAT, "instructions": "Be brief"}
    whole = Response.model_validate(live.http.post("/v1/responses", json=body).json())
    raw = [*map(TypeAdapter(ResponseStreamEvent).validate_python, events(live, "/v1/responses", **body))]
    assert [event.sequence_number for event in raw] == [*range(len(raw))]
    assert "".join(event.delta for event in raw if event.type == "response.output_text.delta") == "Wait."
    with live.openai.responses.stream(model="tiny", **body) as stream:
        streamed = stream.get_final_response()
    for response in (whole, streamed):
        assert [item.type for item in response.output] == ["reasoning", "message", "function_call", "function_call"]
        assert (response.output[0].content[0].text, response.output_text, response.status) == (
            "Hm",
            "Wait.",
            "completed",
        )
        assert [(item.name, json.loads(item.arguments)) for item in response.output[2:]] == CALLS
    results = [{"type": "function_call_output", "call_id": item.call_id, "output": "sun"} for item in whole.output[2:]]
    history = [*ASK, *(item.model_dump(exclude_none=True) for item in whole.output), *results]
    cut = live.openai.responses.create(model="tiny", input=history, tools=FLAT, max_output_tokens=2)
    assert cut.incomplete_details.reason == "max_output_tokens" and cut.usage.input_tokens > whole.usage.output_tokens
    with pytest.raises(openai.BadRequestError, match="previous_response_id"):
        live.openai.responses.create(model="tiny", input="a", previous_response_id=whole.id)


def test_a_schema_in_each_routes_spelling(live):
    text = json.dumps(CALLS[1][1])
    say(live, f"{text} and more", [])
    form, client = {"name": "weather", "schema": WEATHER, "strict": True}, live.openai
    for chosen in ({"type": "json_schema", "json_schema": form}, {"type": "json_object"}):
        assert (
            client.chat.completions.create(model="tiny", messages=ASK, response_format=chosen)
            .choices[0]
            .message.content
            == text
        )
    assert (
        client.responses.create(model="tiny", input="a", text={"format": {"type": "json_schema"} | form}).output_text
        == text
    )
    assert (
        client.completions.create(
            model="tiny", prompt="a", max_tokens=99, extra_body={"structured_outputs": {"json": WEATHER}}
        )
        .choices[0]
        .text
        == text
    )
    with pytest.raises(openai.BadRequestError, match="uniqueItems"):
        client.completions.create(
            model="tiny", prompt="a", extra_body={"structured_outputs": {"json": {"uniqueItems": True}}}
        )


def test_slow_grammars_hold_up_no_other_request(live, monkeypatch):
    grammars, waiting, release = live.frontend._grammars, [], threading.Event()
    real = grammars.compile
    monkeypatch.setattr(grammars, "compile", lambda *given: (waiting.append(1), release.wait(60), real(*given))[-1])
    with ThreadPoolExecutor(3) as pool:
        slow = [pool.submit(live.events, structured_outputs={"choice": ["a"]}) for _ in range(3)]
        eventually(lambda: len(waiting) == 3)
        assert live.events(max_tokens=2) and not any(each.done() for each in slow)
        release.set()
        assert all(each.result()[-1]["choices"][0]["finish_reason"] == "stop" for each in slow)


def test_tokenize_and_the_templates_options(live):
    def rendered(**body):
        tokens = live.http.post("/tokenize", json=body).json()
        assert (tokens["count"], tokens["max_model_len"]) == (len(tokens["tokens"]), 512)
        return live.http.post("/detokenize", json={"tokens": tokens["tokens"]}).json()["prompt"]

    assert rendered(prompt="é" * 900) == "<s>" + "é" * 900
    assert (
        rendered(messages=ASK, chat_template_kwargs={"greeting": "Hi"}, add_generation_prompt=False) == "Hi[user]Go</s>"
    )
    begun = [*ASK, {"role": "assistant", "content": "Well"}]
    assert rendered(messages=begun, add_generation_prompt=False, continue_final_message=True).endswith(
        "[assistant]Well"
    )
    for route, body in (("/tokenize", {}), ("/detokenize", {"tokens": [-1]}), ("/detokenize", {"tokens": ["a"]})):
        assert live.http.post(route, json=body).status_code == 400
    assert httpx.post(live.http.base_url.join("/tokenize"), json={"prompt": "a"}).status_code == 401


def test_version_and_openapi(live):
    assert live.http.get("/version").json() == {"version": fp8kit.__version__}
    document = live.http.get("/openapi.json")
    body = document.json()["paths"]["/v1/chat/completions"]["post"]["requestBody"]["content"]["application/json"][
        "schema"
    ]
    assert {"tools", "min_tokens"} <= body["properties"].keys() and "$defs" not in document.text


@pytest.mark.parametrize("body", [{"prompt": "a" * 600}, {"prompt": "a" * 60_000}, {"prompt": "a", "max_tokens": 600}])
def test_an_overflow_has_the_words_of_litellm_and_the_code_of_langchain(live, body):
    error = live.http.post("/v1/completions", json=body).json()["error"]
    assert (
        error["message"].startswith("This model's maximum context length is 512 tokens")
        and error["code"] in error["message"]
    )


def test_each_request_has_an_id_a_log_line_without_its_text_and_is_counted(live, caplog, monkeypatch):
    caplog.set_level(logging.INFO)
    monkeypatch.setattr(metrics, "REPORT_SECONDS", 0)
    errors, queries, hits = (
        live.metric(f"{name}_total") for name in ("http_errors", "prefix_cache_queries", "prefix_cache_hits")
    )
    body = {"prompt": "secret" * 6, "max_tokens": 3, "ignore_eos": True}
    named, odd = (
        live.http.post("/v1/completions", json=body, headers={"X-Request-Id": name}) for name in ("mine-1", "secret id")
    )
    assert named.headers["x-request-id"] == "mine-1" and re.fullmatch("[0-9a-f]{32}", odd.headers["x-request-id"])
    assert (
        live.http.get("/secret").headers["x-request-id"]
        and "access-control-allow-origin" not in live.http.get("/version", headers={"Origin": "http://a"}).headers
    )
    eventually(lambda: "status=404" in caplog.text and re.search(r"answers [\d.]+ tokens/s, \d+ running", caplog.text))
    ours = "\n".join(record.getMessage() for record in caplog.records if record.name.startswith("serve"))
    assert (
        re.search(r"POST /v1/completions id=mine-1 status=200 prompt_tokens=37 tokens=3 first_token=\S+s total=", ours)
        and "secret" not in ours
    )
    assert live.metric("http_errors_total") == errors + 1
    assert (live.metric("prefix_cache_queries_total") - queries, live.metric("prefix_cache_hits_total") - hits) == (
        74,
        32,
    )


@pytest.mark.slow
def test_a_vllm_command_line(tiny, quantized):
    flags = "-tp 1 --seed 3 -q fp8 --enable-auto-tool-choice --tool-call-parser hermes --no-enable-prefix-caching"
    flags += ' --dtype half --kv-cache-dtype fp8_e4m3 --trust-remote-code --allowed-origins ["http://a"]'
    with server(quantized(tiny()), *flags.split()) as (_, port):
        for origin, allowed in (("http://a", "http://a"), ("http://b", None)):
            asking = {
                "Origin": origin,
                "Access-Control-Request-Method": "POST",
                "Access-Control-Request-Headers": "authorization",
            }
            assert (
                httpx.options(f"http://127.0.0.1:{port}/v1/completions", headers=asking).headers.get(
                    "access-control-allow-origin"
                )
                == allowed
            )
    assert_one_line_error(run("serve", tiny(), "-q", "fp8", "--prompt", "a"), "needs an FP8 checkpoint")
    assert (
        "never runs a model's own code"
        in run("serve", tiny(), "--trust-remote-code", "--prompt", "a", "--max-tokens", 1).stderr
    )


def test_the_seed_the_prefix_cache_and_the_fp8_cache_can_be_set(tiny, quantized):
    def answers(llm):
        return [
            each.outputs[0].token_ids for _ in range(2) for each in llm.generate(TOKENS, SamplingParams(max_tokens=8))
        ]

    first, second = LLM(tiny(), seed=1), LLM(tiny(), seed=1, enable_prefix_caching=False)
    assert (same := answers(first)) == answers(second) and same[0] != same[1]
    assert first._engine.scheduler.reused_tokens > second._engine.scheduler.reused_tokens == 0
    out = quantized(tiny(), "static", kv_cache=True, **SMALL)
    assert runner_for(out).cache_dtype.itemsize == 1
    assert runner_for(out, kv_cache_dtype="bfloat16").cache_dtype.itemsize == 2


@pytest.mark.slow
def test_chat_in_the_terminal_keeps_the_conversation_until_it_is_cleared(tiny):
    result = run(
        "fp8kit", "chat", tiny(), "--temperature", 0, "--max-tokens", 8, input=f"Hi\nHi\n{'x' * 300}\n/clear\nHi\n"
    )
    first, second, third = result.stdout.splitlines()
    assert result.returncode == 0 and first == third != second and "maximum context length" in result.stderr


def test_generate_shows_a_progress_bar_on_a_terminal_alone(tiny, capsys, monkeypatch):
    llm = LLM(tiny())
    for terminal, wanted in ((False, True), (True, False), (True, True)):
        monkeypatch.setenv("TTY_COMPATIBLE", str(int(terminal)))
        monkeypatch.setenv("TERM", "xterm")
        llm.generate("a", SamplingParams(max_tokens=2), use_tqdm=wanted)
        assert ("Generating" in capsys.readouterr().err) == (terminal and wanted)
