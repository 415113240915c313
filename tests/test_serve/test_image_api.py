"""Images through each protocol, on a tiny random Gemma 3 with its real processor and tower."""

import itertools
import json
import logging
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from census_images import own_processor, picture, save_image_model
from live import KEY, eventually, live_server
from sent_images import b64, black_png, block, data_url, hosting, part, saved, text, user
from serve.api import images as image_lanes
from serve.chat.images.cache import ImageCache

CHAT = "/v1/chat/completions"
_SEEDS = itertools.count(100)


def new_picture():
    return picture(40, 24, next(_SEEDS))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_image_model(tmp_path_factory.mktemp("gemma3"), "gemma3", max_position_embeddings=256)


@pytest.fixture(scope="module")
def live(folder):
    calls = "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}"
    template = (folder / "chat_template.jinja").read_text().replace("[{{ m.role }}]", "[{{ m.role }}]" + calls)
    settings = {"limit_mm_per_prompt": "image=20", "allowed_media_domains": ["localhost"], "chat_template": template}
    with live_server(folder, **settings) as server:
        yield server


class Watch:
    """Counts the pictures that are prepared and encoded, and notes what the engine is given."""

    def __init__(self, live, monkeypatch):
        self.prepared, self.encoded, self.generations = 0, 0, []
        self.tower_open = threading.Event()
        self.tower_open.set()
        encoder = live.engine.runner.model.encoder
        prepare, encode, add = encoder.processor.prepare, encoder.encode, live.engine.add

        def preparing(image):
            self.prepared += 1
            return prepare(image)

        def encoding(prepared):
            self.encoded += 1
            assert self.tower_open.wait(60)
            return encode(prepared)

        def adding(generation):
            self.generations.append(generation)
            add(generation)

        monkeypatch.setattr(encoder.processor, "prepare", preparing)
        monkeypatch.setattr(encoder, "encode", encoding)
        monkeypatch.setattr(live.engine, "add", adding)


@pytest.fixture
def watch(live, monkeypatch):
    watch = Watch(live, monkeypatch)
    yield watch
    watch.tower_open.set()


def ask(live, *parts, **fields):
    body = {"messages": [user(*parts)], "max_tokens": 2, "temperature": 0, "logprobs": True, "ignore_eos": True}
    return live.http.post(CHAT, json=body | fields)


def scores(response):
    assert response.status_code == 200, response.text
    return [token["logprob"] for token in response.json()["choices"][0]["logprobs"]["content"]]


def refusal(response, status=400):
    assert response.status_code == status, response.text
    return response.json()["error"]["message"]


def test_every_protocol_gives_the_engine_transformers_tokens_and_the_same_images(live, watch, folder):
    first, second = new_picture(), new_picture()

    def turns(image, words):
        answer = {"role": "assistant", "content": [words("Yes.")]}
        return [user(image(first), words("See?")), answer, user(words("And"), image(second), image(first))]

    given = turns(lambda image: {"type": "input_image", "image_url": data_url(image)}, text)
    for route, body in [
        (CHAT, {"messages": turns(part, text), "max_tokens": 1}),
        (CHAT, {"messages": turns(part, text), "max_tokens": 1, "stream": True}),
        ("/v1/responses", {"input": given, "max_output_tokens": 1}),
        ("/v1/messages", {"messages": turns(block, text), "max_tokens": 1}),
    ]:
        assert live.http.post(route, json=body).status_code == 200
    own = turns(lambda image: {"type": "image", "image": image}, text)
    (expected,) = own_processor(folder, "gemma3").apply_chat_template(own, add_generation_prompt=True, tokenize=True)
    assert [generation.prompt for generation in watch.generations] == [expected] * 4
    (placed,) = {tuple(image[:2] for image in generation.images) for generation in watch.generations}
    starts, digests = zip(*placed, strict=True)
    opening = live.frontend.tokenizer.backend.convert_tokens_to_ids("<start_of_image>")
    assert list(starts) == [index + 1 for index, token in enumerate(expected) if token == opening]
    assert digests[0] == digests[2] != digests[1]
    assert (watch.prepared, watch.encoded) == (2, 2)


def test_tokens_are_counted_without_the_tower(live, watch):
    image = new_picture()
    tokens = live.http.post("/tokenize", json={"messages": [user(part(image), text("a"))]}).json()["tokens"]
    counted = live.http.post("/v1/messages/count_tokens", json={"messages": [user(block(image), text("a"))]})
    assert watch.encoded == 0
    usage = ask(live, part(image), text("a")).json()["usage"]
    assert tokens == watch.generations[0].prompt and counted.json()["input_tokens"] == usage["prompt_tokens"]


def test_screenshots_in_tool_results_follow_their_calls(live, watch):
    """The results come in the other order than the calls, and the prompt has them in that of the calls."""
    first, second = new_picture(), new_picture()
    assert ask(live, part(first), part(second)).status_code == 200
    calls = [{"type": "tool_use", "id": name, "name": "look", "input": {}} for name in "ab"]
    results = [
        {"type": "tool_result", "tool_use_id": name, "content": [block(image)]}
        for name, image in [("b", second), ("a", first)]
    ]
    messages = [user(text("Go")), {"role": "assistant", "content": calls}, user(*results)]
    items = [{"type": "function_call", "call_id": name, "name": "look", "arguments": "{}"} for name in "ab"]
    for name, image in [("b", second), ("a", first)]:
        output = [{"type": "input_image", "image_url": data_url(image)}]
        items.append({"type": "function_call_output", "call_id": name, "output": output})
    for route, body in [
        ("/v1/messages", {"messages": messages, "max_tokens": 1}),
        ("/v1/responses", {"input": items, "max_output_tokens": 1}),
    ]:
        response = live.http.post(route, json=body)
        assert response.status_code == 200, response.text
    plain, *agents = ([image.digest for image in generation.images] for generation in watch.generations)
    assert agents == [plain] * 2


def test_a_picture_is_decoded_and_encoded_once_for_each_client(live, watch):
    image = part(new_picture())
    first, again = ask(live, image, text("a" * 40), user="ann"), ask(live, image, text("a" * 40), user="ann")
    assert (watch.prepared, watch.encoded) == (1, 1)
    assert again.json()["usage"]["prompt_tokens_details"]["cached_tokens"] > 16
    assert scores(ask(live, image, text("a" * 40), user="bob")) == pytest.approx(scores(first), abs=1e-5)
    assert (watch.prepared, watch.encoded) == (2, 2)
    other = ask(live, part(new_picture()), text("a" * 40), user="ann")
    assert scores(other) != pytest.approx(scores(first), abs=1e-5)


def test_the_cache_drops_the_least_recently_used_beyond_its_bytes():
    cache = ImageCache(10)
    for key in "abc":
        cache.put(key, key.upper(), 4)
        cache.get("a")
    cache.put("d", "D", 11)
    assert [cache.get(key) for key in "abcd"] == ["A", None, "C", None] and cache.size == 8


def test_a_broken_image_is_named_in_each_protocols_terms(live):
    broken, sound = saved(picture(200, 200))[:4000], new_picture()
    result = {"type": "tool_result", "tool_use_id": "a", "content": [text("a"), block(broken)]}
    for route, body, place in [
        (CHAT, {"messages": [user(text("a")), user(part(sound), part(broken))]}, "messages[1].content[1]"),
        ("/tokenize", {"messages": [user(part(broken))]}, "messages[0].content[0]"),
        ("/v1/messages", {"messages": [user(text("a")), user(result)]}, "messages[1].content[0].content[1]"),
        (
            "/v1/responses",
            {"input": [user({"type": "input_image", "image_url": data_url(broken)})]},
            "input[0].content[0]",
        ),
    ]:
        assert refusal(live.http.post(route, json=body)).startswith(f"the image at {place} is broken")


@pytest.mark.parametrize(
    ("parts", "fields", "words"),
    [
        ([part(black_png(9000, 9000))], {}, "more pixels than the limit"),
        ([{"type": "image_url", "image_url": {}}], {}, "needs a url"),
        ([{"type": "input_audio", "input_audio": {}}], {}, "'input_audio' is not supported"),
        ([{"type": "video_url", "video_url": {}}], {}, "'video_url' is not supported"),
        ([part(picture(8, 8))] * 20, {}, "there are 21 images, and --limit-mm-per-prompt allows 20"),
        ([part(picture(8, 8))] * 19, {}, "the prompt's images have at least"),
        ([text("a" * 250)], {}, "context_length_exceeded"),
        ([], {"max_tokens": 250}, "context_length_exceeded"),
        ([text("a" * 40)], {"truncate_prompt_tokens": 60}, "would cut the image at messages[0].content[0]"),
        ([text("a" * 40)], {"truncate_prompt_tokens": 20}, "would cut the image at messages[0].content[0]"),
        ([], {"mm_processor_kwargs": {"do_pan_and_scan": True}}, "'mm_processor_kwargs' is not supported"),
    ],
)
def test_a_request_is_refused_before_the_tower_runs(live, watch, parts, fields, words):
    assert words in refusal(ask(live, part(new_picture()), *parts, **fields))
    assert watch.encoded == 0


def test_text_before_an_image_may_be_truncated(live, watch):
    assert ask(live, text("a" * 400), part(new_picture()), truncate_prompt_tokens=50).status_code == 200
    (generation,) = watch.generations
    (placed,) = generation.images
    assert len(generation.prompt) == 50 and generation.prompt[placed.start : placed.end] == placed.image.ids


def test_a_link_is_fetched_only_from_a_named_host(live):
    image = new_picture()
    with hosting() as host:
        host.routes["/a.png"] = saved(image)
        assert "not in --allowed-media-domains" in refusal(ask(live, part(host.url("/a.png"))))
        assert host.connections == 0
        linked = host.url("/a.png", "localhost")
        assert scores(ask(live, part(linked))) == pytest.approx(scores(ask(live, part(image))), abs=1e-5)
        by_url = {"type": "image", "source": {"type": "url", "url": linked}}
        assert live.http.post("/v1/messages", json={"messages": [user(by_url)], "max_tokens": 1}).status_code == 200
        assert len(host.asked) == 2 and KEY not in str(host.asked)


def test_a_local_file_is_never_read(live, tmp_path):
    path = tmp_path / "a.png"
    new_picture().save(path)
    for given in (part(str(path)), part(path.as_uri()), {"type": "image", "path": str(path)}):
        assert "reads no local files" in refusal(ask(live, given))


def test_a_body_has_room_for_photos_but_no_more_for_text(live):
    photo = saved(new_picture()) + bytes(9 << 20)
    assert ask(live, part(photo)).status_code == 200
    assert "not counting images" in refusal(ask(live, part(new_picture()), text(b64(photo))), 413)
    assert "not counting images" in refusal(live.http.post(CHAT, content=b"[" + b"1," * (5 << 20)), 413)


def test_a_busy_tower_holds_up_neither_text_nor_known_pictures_nor_counting(live, watch):
    known = part(new_picture())
    ask(live, known)
    watch.tower_open.clear()
    with ThreadPoolExecutor(4) as pool:
        waiting = [pool.submit(ask, live, part(new_picture())) for _ in range(4)]
        eventually(lambda: watch.prepared == 5)
        assert ask(live, text("a")).status_code == ask(live, known).status_code == 200
        assert live.http.post("/tokenize", json={"messages": [user(part(new_picture()))]}).status_code == 200
        assert not any(future.done() for future in waiting)
        watch.tower_open.set()
        assert [future.result().status_code for future in waiting] == [200] * 4


def test_a_client_that_leaves_stops_the_work_on_its_other_images(live, watch, caplog):
    body = json.dumps({"messages": [user(*(part(new_picture()) for _ in range(3)))]}).encode()
    head = f"POST {CHAT} HTTP/1.0\r\nAuthorization: Bearer {KEY}\r\nContent-Length: {len(body)}\r\n\r\n"
    watch.tower_open.clear()
    with caplog.at_level(logging.INFO, "serve"):
        with socket.create_connection(("127.0.0.1", live.port)) as client:
            client.sendall(head.encode() + body)
            eventually(lambda: watch.encoded == 1)
        eventually(lambda: "status=499" in caplog.text)
    watch.tower_open.set()
    assert ask(live, part(new_picture())).status_code == 200
    assert watch.encoded == 2 and len(watch.generations) == 1


def test_waiting_images_hold_bounded_bytes(live, watch, monkeypatch):
    monkeypatch.setattr(image_lanes, "MAX_HELD_IMAGE_BYTES", 400_000)
    watch.tower_open.clear()
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(ask, live, part(new_picture()))
        eventually(lambda: watch.encoded == 1)
        assert "too many images are waiting" in refusal(ask(live, part(new_picture())), 429)
        assert ask(live, text("a")).status_code == 200
        watch.tower_open.set()
        assert first.result().status_code == 200
    eventually(lambda: ask(live, part(new_picture())).status_code == 200)


def test_the_tower_waits_while_unfinished_requests_hold_too_many_rows(live, watch, monkeypatch):
    monkeypatch.setattr(image_lanes, "MAX_HELD_ROW_BYTES", 1)
    stepping, step = threading.Event(), live.engine.step
    monkeypatch.setattr(live.engine, "step", lambda: step() if stepping.wait(0.01) else [])
    with ThreadPoolExecutor(2) as pool:
        try:
            asked = [pool.submit(ask, live, part(new_picture())) for _ in range(2)]
            eventually(lambda: watch.prepared == 2 and len(watch.generations) == 1)
            with pytest.raises(AssertionError):
                eventually(lambda: watch.encoded == 2, seconds=0.5)
        finally:
            stepping.set()
        assert [future.result().status_code for future in asked] == [200, 200]


def test_by_default_no_link_is_fetched_and_the_start_up_line_tells_of_images(folder, caplog, monkeypatch):
    with caplog.at_level(logging.INFO, "serve"), live_server(folder, max_num_batched_tokens=12) as server:
        watch = Watch(server, monkeypatch)
        with hosting() as host:
            for name in ("127.0.0.1", "localhost"):
                assert "not in --allowed-media-domains" in refusal(ask(server, part(host.url("/a.png", name))))
            assert host.connections == 0
        assert "16 tokens that must be computed in one step" in refusal(ask(server, part(new_picture())))
        assert watch.encoded == 0
    assert "it takes images, up to 100 a request" in caplog.text


def test_a_model_that_takes_no_images_says_why(folder, caplog):
    with caplog.at_level(logging.INFO, "serve"), live_server(folder, limit_mm_per_prompt={"image": 0}) as server:
        assert server.engine.runner.model.encoder is None
        message = refusal(ask(server, part(new_picture())))
        assert "'gemma3'" in message and "told to take none" in message
        assert ask(server, text("a")).status_code == 200
    assert "it takes no images, since the server was told" in caplog.text
