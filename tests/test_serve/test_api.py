"""The API, driven by the official client."""

import httpx
import openai
import pytest
import torch

from live import live_server
from models import EOS, TOKENS, assert_tight, transformers_logits
from serve.engine import sampler

HI = [{"role": "user", "content": "Hi"}]
FREE = {"model": "tiny", "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def live(tiny):
    with live_server(tiny(), dtype="float32") as server:
        yield server


@pytest.fixture
def script(monkeypatch):
    """Makes the sampler emit fixed tokens."""
    draw = sampler.Sampler.draw

    def install(tokens):
        def scripted(self, logits, generations):
            chosen = [tokens[len(each.tokens) + each.pending - len(each.prompt)] for each in generations]
            return draw(self, logits, generations)._replace(tokens=torch.tensor(chosen, device=logits.device))

        monkeypatch.setattr(sampler.Sampler, "draw", scripted)

    return install


def both_ways(live, **request):
    """The text and finish reason, which must be the same streamed and unstreamed."""
    (whole,) = live.openai.completions.create(model="tiny", prompt="a", **request).choices
    chunks = [
        chunk.choices[0] for chunk in live.openai.completions.create(model="tiny", prompt="a", stream=True, **request)
    ]
    assert "".join(chunk.text for chunk in chunks) == whole.text
    assert [chunk.finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + [whole.finish_reason]
    return whole.text, whole.finish_reason


def test_models_health_and_metrics(live):
    assert [model.id for model in live.openai.models.list()] == [live.openai.models.retrieve("tiny").id] == ["tiny"]
    names = (
        "time_to_first_token_seconds_count",
        "inter_token_latency_seconds_count",
        "generation_tokens_total",
        "prompt_tokens_total",
    )
    before = [live.metric(name) for name in names]
    live.openai.completions.create(prompt="abc", max_tokens=5, **FREE)
    assert [live.metric(name) - old for name, old in zip(names, before, strict=True)] == [1, 4, 5, 4]
    assert live.http.get("/health").status_code == 200


def test_text_token_and_batched_prompts_agree(live):
    def texts(prompt, n=1):
        answer = live.openai.completions.create(prompt=prompt, n=n, temperature=0, **FREE)
        assert [choice.index for choice in answer.choices] == list(range(len(answer.choices)))
        return [choice.text for choice in answer.choices], answer.usage

    (a,), (b,) = texts("a")[0], texts([256, 98])[0]
    assert a != b and texts([[256, 97], [256, 98]])[0] == [a, b]
    both, usage = texts(["a", "b"], n=2)
    assert both == [a, a, b, b]
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (4, 64, 68)


def test_chat_streams_what_it_would_have_returned(live):
    request = {"n": 2, "seed": 3, "max_completion_tokens": 40, "logprobs": True, "top_logprobs": 2, **FREE}
    whole = live.openai.chat.completions.create(messages=HI, user="whose prefix the stream cannot reuse", **request)
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    *chunks, last = live.openai.chat.completions.create(
        messages=parts, stream=True, stream_options={"include_usage": True}, **request
    )
    assert (last.choices, last.usage) == ([], whole.usage)
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert [piece.delta.role for piece in own] == ["assistant"] + [None] * (len(own) - 1)
        assert "".join(piece.delta.content for piece in own) == choice.message.content
        assert [entry.bytes for piece in own for entry in piece.logprobs.content] == [
            entry.bytes for entry in choice.logprobs.content
        ]
        assert [len(entry.top_logprobs) for entry in choice.logprobs.content] == [2] * 40
        assert own[-1].finish_reason == choice.finish_reason == "length"


@pytest.mark.parametrize("new", [0, 1])
def test_echo_with_logprobs_as_lm_evaluation_harness_reads_it(live, tiny, new):
    (choice,) = live.openai.completions.create(
        prompt=[TOKENS], echo=True, logprobs=1, max_tokens=new, temperature=0, **FREE
    ).choices
    expected, logprobs = transformers_logits(tiny()).log_softmax(dim=1), choice.logprobs
    assert len(logprobs.tokens) == len(logprobs.text_offset) == 40 + new
    assert logprobs.token_logprobs[0] is None and logprobs.top_logprobs[0] is None
    assert_tight(torch.tensor(logprobs.token_logprobs[1:40]), expected[range(39), TOKENS[1:]])
    assert_tight(
        torch.tensor([max(top.values()) for top in logprobs.top_logprobs[1:]]), expected[: 39 + new].amax(dim=1)
    )


def test_echo_offsets_point_into_the_text(live, script):
    script(list(b"cd"))
    (choice,) = live.openai.completions.create(model="tiny", prompt="ab", echo=True, logprobs=0, max_tokens=2).choices
    assert (choice.text, choice.logprobs.tokens, choice.logprobs.text_offset) == (
        "abcd",
        ["<s>", *"abcd"],
        [0, 0, 1, 2, 3],
    )


def test_characters_that_span_tokens_arrive_whole(live, script):
    script([*"é中🙂".encode(), EOS])
    assert both_ways(live, max_tokens=20) == ("é中🙂", "stop")
    assert both_ways(live, max_tokens=7) == ("é中\N{REPLACEMENT CHARACTER}", "length")
    (choice,) = live.openai.chat.completions.create(model="tiny", messages=HI, logprobs=True, max_tokens=9).choices
    assert bytes(byte for entry in choice.logprobs.content for byte in entry.bytes).decode() == "é中🙂"


def test_the_start_of_a_stop_string_does_not_leak(live, script):
    script([ord("x"), 258, 259, ord("z")])  # x, EN, Dy, z
    assert both_ways(live, stop="END", max_tokens=4) == ("x", "stop")
    assert both_ways(live, stop="END", max_tokens=2) == ("xEN", "length")
    assert both_ways(live, stop=["ENX", "yz", ""], max_tokens=4) == ("xEND", "stop")


def test_logit_bias_and_ignore_eos(live):
    assert both_ways(live, logit_bias={"65": 100}, max_tokens=3) == ("AAA", "length")
    assert both_ways(live, logit_bias={str(EOS): 100}, max_tokens=3) == ("", "stop")
    assert both_ways(live, logit_bias={str(EOS): 100}, max_tokens=3, extra_body={"ignore_eos": True}) == ("", "length")


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools"),
        ({"response_format": {"type": "xml"}}, "response_format"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]},
            "takes no images",
        ),
        ({"messages": [{"role": "function", "content": "x"}]}, "function"),
        ({"messages": [{"role": "user"}]}, "content"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user", "content": "x" * 5000}]}, "maximum context length is 256"),
        ({"max_tokens": 250}, "maximum context length is 256"),
        ({"use_beam_search": True}, "use_beam_search"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": "warm"}, "temperature"),
        ({"stop_token_ids": [1] * 1025}, "up to 1024"),
        ({"n": 129}, "n must"),
        ({"stop": ["x"] * 17}, "stop"),
        ({"stop": "x" * 257}, "stop"),
        ({"logit_bias": {"512": 1}}, "logit_bias"),
        ({"logprobs": True, "top_logprobs": 21}, "logprobs"),
    ],
)
def test_what_we_cannot_do_is_refused_by_name(live, fields, named):
    with pytest.raises(openai.BadRequestError, match=named) as caught:
        live.openai.chat.completions.create(model="tiny", messages=HI, extra_body=fields)
    assert caught.value.type == "invalid_request_error"


def test_values_that_ask_for_nothing_are_accepted(live):
    harmless = {"tools": [], "response_format": {"type": "text"}, "user": "u", "stop": None, "audio": None}
    assert live.openai.chat.completions.create(model="tiny", messages=HI, max_tokens=1, extra_body=harmless).choices


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (b"{", 400),
        (b"[]", 400),
        (b"{}", 400),
        (b"[" * 100_000, 400),
        (b'{"prompt": []}', 400),
        (b'{"prompt": [-1]}', 400),
        (b'{"prompt": [1, "a"]}', 400),
        (b'{"prompt": [[1.5]]}', 400),
        (b'{"prompt": "\\ud800"}', 400),
        (b'{"prompt": "a", "top_p": NaN}', 400),
        (b'{"prompt": ["a", "a", "a", "a", "a", "a", "a", "a", "a"], "n": 128}', 400),
        (b'{"prompt": "a", "model": "other"}', 404),
        (b" " * (8 << 20) + b"{}", 413),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_bodies_get_openai_shaped_errors(live, body, status):
    for content in (body, iter([body])):  # with a length, and chunked
        response = live.http.post("/v1/completions", content=content)
        assert response.status_code == status
        assert response.json()["error"].keys() == {"message", "type", "param", "code"}


def test_a_request_for_millions_of_logprobs_is_refused(live):
    with pytest.raises(openai.BadRequestError, match="split it"):
        live.openai.completions.create(model="tiny", prompt=[[1] * 200] * 8, n=128, echo=True, logprobs=20)


def test_the_key_guards_the_api_but_not_health(live):
    with pytest.raises(openai.AuthenticationError):
        live.openai.with_options(api_key="wrong").models.list()
    statuses = [
        httpx.get(f"http://127.0.0.1:{live.port}{path}").status_code for path in ("/v1/models", "/health", "/nowhere")
    ]
    assert statuses == [401, 200, 404]
    assert (
        live.http.post(
            "/v1/completions", json={"prompt": "a"}, headers={"Authorization": "Bearer é".encode()}
        ).status_code
        == 401
    )
