"""Images in `LLM.chat` and in the terminal, on a tiny random Idefics3."""

import io

import pytest
import torch
from transformers import AutoModelForImageTextToText

from census_images import own_processor, picture, save_image_model
from fp8_format import Fp8KitError
from sent_images import b64, data_url, hosting, part, saved, text, user
from serve import LLM, SamplingParams
from serve.chat.images import reader
from serve.chat.terminal import converse

PARAMS = SamplingParams(temperature=0, max_tokens=1, logprobs=5)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_image_model(tmp_path_factory.mktemp("idefics3"), "idefics3", max_position_embeddings=256)


@pytest.fixture(scope="module")
def llm(folder):
    return LLM(folder, dtype="float32")


def best(result):
    return result.outputs[0].logprobs[0].top


def shown(image):
    return {"type": "image", "image": image}


def test_each_form_of_an_image_gives_transformers_logprobs(llm, folder, tmp_path):
    image, other, path = picture(40, 12), picture(20, 30, seed=1), tmp_path / "a b.png"
    image.save(path)
    forms = [
        *map(shown, (image, path, str(path), saved(image), data_url(image))),
        *map(part, (image, path.as_uri())),
        {"type": "image", "path": str(path)},
        {"type": "image", "url": data_url(image)},
        {"type": "image", "base64": b64(image)},
        {"type": "image_pil", "image_pil": image},
        image,
    ]
    results = llm.chat([[user(form, text("Which?"), shown(other))] for form in forms], PARAMS)

    inputs = own_processor(folder, "idefics3").apply_chat_template(
        [user(shown(image), text("Which?"), shown(other))],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )
    with torch.no_grad():
        expected = AutoModelForImageTextToText.from_pretrained(folder)(**inputs).logits[0, -1].log_softmax(0).topk(5)
    for result in results:
        assert result.prompt_token_ids == inputs["input_ids"][0].tolist()
        assert best(result) == pytest.approx(
            dict(zip(expected.indices.tolist(), expected.values.tolist(), strict=True)), abs=1e-4
        )


def test_a_bad_image_is_named_before_any_is_encoded(llm, tmp_path, monkeypatch):
    monkeypatch.setattr(llm._engine.runner.model.encoder, "encode", None)
    with pytest.raises(Fp8KitError, match=r"messages\[1\]\[0\].content\[1\] cannot be read: .*No such file"):
        llm.chat([[user(shown(picture(9, 9)))], [user(text("a"), shown(tmp_path / "a.png"))]], PARAMS)
    with hosting() as host:
        with pytest.raises(Fp8KitError, match="not in --allowed-media-domains"):
            llm.chat([user(shown(host.url("/a.png")))], PARAMS)
        assert host.connections == 0


def test_many_images_are_answered_in_batches_with_no_cache_at_all(llm, folder, monkeypatch):
    chats = [[user(shown(picture(16, 16, seed)))] for seed in range(3)]
    expected = llm.chat(chats, PARAMS)
    monkeypatch.setattr(reader, "MAX_HELD_ROW_BYTES", 1)
    monkeypatch.setattr(reader, "_PIXEL_BYTES", 0)
    small, sizes = LLM(folder, dtype="float32", mm_processor_cache_gb=0), []
    generate = small._generate
    monkeypatch.setattr(small, "_generate", lambda answers, show: sizes.append(len(answers)) or generate(answers, show))
    assert list(map(best, small.chat(chats, PARAMS))) == [pytest.approx(best(result), abs=1e-5) for result in expected]
    assert sizes == [1, 1, 1]


def test_the_terminal_adds_a_picture_to_the_next_line_and_keeps_it_in_later_turns(llm, tmp_path, monkeypatch, capsys):
    path, added, add = tmp_path / "my photo.png", [], llm._engine.add
    picture(16, 16).save(path)
    lines = [f"/image {tmp_path}/none.png", f"/image '{path}'", "What?", "Sure?", f"/image {path}", "/clear", "Hi"]
    monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(lines)))
    monkeypatch.setattr(llm._engine, "add", lambda generation: added.append(generation) or add(generation))
    converse(llm._frontend, llm._engine, None, PARAMS)
    assert [len(generation.images) for generation in added] == [1, 1, 0]
    assert "none.png cannot be read" in capsys.readouterr().err
