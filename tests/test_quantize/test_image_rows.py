"""Rows with images, in the layouts that people have, give the tokens of transformers' own processor."""

import base64
import io
import json
import socket

import datasets
import pytest

from census_images import own_processor, picture, save_image_model
from fp8_format import Fp8KitError
from fp8_format.files.source import open_source
from fp8_format.models.choice import Limits
from fp8_format.models.tokenizer import Tokenizer
from quantize.calibration.samples import load_samples
from quantize.inputs.data.reader import unseen_parts
from quantize.inputs.data.vision import ImageSample, Vision, identity, without_images
from quantize.recipe import Recipe

FIRST, SECOND = picture(40, 24), picture(24, 56, seed=1)
BARE = {"type": "image"}


def png(image):
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def letters(image):
    return base64.b64encode(png(image)).decode()


def text(words):
    return {"type": "text", "text": words}


def chat(*parts):
    return {"messages": [{"role": "user", "content": [*parts]}, {"role": "assistant", "content": [text("Two.")]}]}


def two(first, second):
    return chat(first, text("and"), second, text("How many?"))


def jsonl(path, *rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_image_model(tmp_path_factory.mktemp("rows") / "model", "idefics3")


@pytest.fixture(scope="module")
def load(model):
    def load(context=512, folder=model, **options):
        tokenizer = Tokenizer(source := open_source(folder))
        return load_samples(Recipe(**options), tokenizer, Limits(512, 512), False, Vision(source, tokenizer, context))

    return load


@pytest.fixture(scope="module")
def assert_is_the_row(model):
    processor = own_processor(model, "idefics3")

    def check(loaded, row=None, images=(FIRST, SECOND)):
        (sample,), notes = loaded
        prompt = processor.apply_chat_template((row or two(BARE, BARE))["messages"])
        assert sample == processor(text=[prompt], images=[[*images]], add_special_tokens=False)["input_ids"][0]
        assert [shown.open().tobytes() for shown in sample.pictures] == [image.tobytes() for image in images]
        assert not notes

    return check


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "pictures").mkdir()
    FIRST.save(tmp_path / "pictures/a.png")
    SECOND.save(tmp_path / "pictures/b.png")
    return tmp_path


PATHS = ["pictures/a.png", "pictures/b.png"]
PARTS = {
    "openai": lambda image, _: {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{letters(image)}"}},
    "responses": lambda image, _: {"type": "input_image", "image_url": f"data:image/png;base64,{letters(image)}"},
    "anthropic": lambda image, _: BARE | {"source": {"type": "base64", "data": letters(image)}},
    "base64": lambda image, _: BARE | {"base64": letters(image)},
    "image": lambda _, path: BARE | {"image": path},
    "url": lambda _, path: BARE | {"url": path, "text": None},
    "windows": lambda _, path: BARE | {"path": path.replace("/", "\\")},
}


@pytest.mark.parametrize("form", PARTS)
def test_parts_hold_their_images(load, assert_is_the_row, folder, form):
    row = two(*map(PARTS[form], (FIRST, SECOND), PATHS))
    assert_is_the_row(load(calibration=jsonl(folder / "data.jsonl", row)))


def test_a_column_fills_bare_parts_or_tags_or_else_opens_the_question(load, assert_is_the_row, folder):
    assert_is_the_row(load(calibration=jsonl(folder / "data.jsonl", two(BARE, BARE) | {"images": PATHS})))
    turns = [{"from": "human", "value": "<image>\nand <image>\nHow many?"}, {"from": "gpt", "value": "Two."}]
    assert_is_the_row(load(calibration=jsonl(folder / "data.jsonl", {"conversations": turns, "image": PATHS})))
    (folder / "data.csv").write_text(f"Image,Question,Answer\n{PATHS[0]},How many?,Two.\n")
    assert_is_the_row(load(calibration=str(folder / "data.csv")), chat(BARE, text("How many?")), [FIRST])
    assert_is_the_row(
        load(rows=[{"prompt": chat(BARE)["messages"][:1], "completion": "Two.", "image": FIRST}]), chat(BARE), [FIRST]
    )


def test_pillow_datasets_and_parquet(load, assert_is_the_row, tmp_path):
    assert_is_the_row(load(rows=[two(BARE | {"image": FIRST}, BARE | {"image": SECOND})]))
    dataset = datasets.Dataset.from_list([two(BARE, BARE) | {"images": [FIRST, SECOND]}])
    assert_is_the_row(load(rows=dataset))
    dataset.to_parquet(tmp_path / "data.parquet")
    assert_is_the_row(load(calibration=str(tmp_path / "data.parquet")))
    dataset.save_to_disk(tmp_path / "saved")
    assert_is_the_row(load(calibration=str(tmp_path / "saved")))


def test_a_link_is_an_error_and_is_never_followed(load, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        link = f"http://127.0.0.1:{listener.getsockname()[1]}/a.png"
        dataset = datasets.Dataset.from_list([{"text": "Look", "image": link}]).cast_column("image", datasets.Image())
        for rows in ([chat({"type": "image_url", "image_url": {"url": link}})], dataset):
            with pytest.raises(Fp8KitError, match="row 1: image 1 is a link, which is never fetched"):
                load(rows=rows)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize(
    ("images", "reason"),
    [
        ([PATHS[0], "pictures/private.png"], "image 2 cannot be read"),
        ([PATHS[0], "pictures/cut.png"], "image 2 is broken"),
        ([PATHS[0], 7], "image 2 is not a path"),
        (PATHS[:1], "its images do not match their places: its column has 1, and its text wants 2"),
        (None, "its images do not match their places: its column has 0"),
    ],
)
def test_a_bad_image_names_its_row_and_no_file(load, folder, images, reason):
    (folder / "pictures/cut.png").write_bytes(png(FIRST)[:80])
    rows = [two(BARE, BARE) | {"images": given} for given in (PATHS, images)]
    samples, (note,) = load(calibration=jsonl(folder / "data.jsonl", *rows))
    assert len(samples) == 1 and f"row 2: {reason}" in note and ".png" not in note and str(folder) not in note


def test_max_length_counts_text_and_never_cuts_inside_an_image(load):
    rows = [two(BARE, BARE) | {"images": [FIRST, SECOND]}]
    ((whole,), _), counts = load(rows=rows), set()
    for length in range(2, len(without_images(whole)) + 1, 2):
        (sample,), notes = load(rows=rows, max_length=length)
        spans = getattr(sample, "spans", [])
        assert sample == whole[: length + sum(map(len, spans))] and spans == whole.spans[: len(spans)]
        assert not any(span.start < len(sample) for span in whole.spans[len(spans) :])
        assert any("images that come after --max-length" in note for note in notes) == (len(spans) < 2)
        counts.add(len(spans))
    assert counts == {0, 1, 2}
    (sample,), (note,) = load(context=whole.spans[1].stop - 1, rows=rows)
    assert sample == whole[: whole.spans[1].start] and "beyond the model's context" in note
    with pytest.raises(Fp8KitError, match=r"row 1: an image of \d+ tokens does not fit"):
        load(context=whole.spans[0].stop - 1, rows=rows)


def test_a_rows_text_never_becomes_a_placeholder(load, model):
    token = own_processor(model, "idefics3").image_token_id
    plain, spelled = load(rows=[chat(BARE | {"image": FIRST}, text(words)) for words in ("tag", "an <image> tag")])[0]
    assert spelled.count(token) == plain.count(token) > 0


def test_another_picture_of_the_same_size_is_no_repeat_and_only_what_follows_it_is_scored(load):
    images = FIRST, picture(*FIRST.size, seed=5), FIRST
    seen, other, again = load(rows=[chat(BARE | {"image": image}, text("What?")) for image in images])[0]
    assert seen == other and identity(seen) != identity(other)
    ((window, first),) = unseen_parts([again, other], [seen])
    assert window is other and first == other.spans[0].stop - 1


def test_a_model_that_takes_no_images_counts_them_and_opens_none(load, tiny, census):
    rows = [chat(BARE | {"url": "missing.png"}, text("What?")), chat(text("What?")) | {"image": FIRST}]
    samples, notes = load(folder=tiny(), rows=rows)
    assert samples == load(folder=tiny(), rows=[chat(text("What?"))] * 2)[0]
    assert notes == [
        "left out of 1 of the calibration rows: content of type 'image'",
        "columns of the calibration rows that were not used: 'image' in 1",
    ]
    samples, notes = load(folder=census("gemma3"), rows=rows)
    assert not any(isinstance(sample, ImageSample) for sample in samples)
    assert "2 of the calibration rows: images, which the model cannot be given: it has no processor_config" in notes[1]
