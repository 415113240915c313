"""From bytes to a picture, and images through chat templates."""

import base64
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from transformers.image_transforms import convert_to_rgb
from transformers.image_utils import load_image

from census_images import own_processor, picture, save_image_model
from conftest import ROOT
from fp8_format import Fp8KitError
from fp8_format.files.source import open_source
from fp8_format.models import pictures
from fp8_format.models.control import image_mark
from fp8_format.models.pictures import data_url_bytes, decode_picture
from fp8_format.models.processor import Processor
from fp8_format.models.tokenizer import Tokenizer
from sent_images import black_png, data_url, saved, text, user

PICTURE = picture(24, 16)


@pytest.mark.parametrize(
    ("mode", "format"),
    [
        *(("RGB", format) for format in pictures.FORMATS),
        *(("L", "JPEG"), ("CMYK", "JPEG"), ("1", "PNG"), ("P", "PNG")),
    ],
)
def test_an_opaque_picture_is_the_one_that_transformers_loads(mode, format):
    content = saved(PICTURE.convert(mode), format)
    assert np.array_equal(decode_picture(content), load_image(data_url(content)))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_photo_is_turned_as_its_exif_says(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    content = saved(PICTURE, "JPEG", exif=exif)
    assert decode_picture(content).size == ((16, 24) if orientation > 4 else (24, 16))
    assert np.array_equal(decode_picture(content), load_image(data_url(content)))


@pytest.mark.parametrize(("mode", "format"), [("RGBA", "PNG"), ("LA", "PNG"), ("RGBA", "WEBP"), ("RGBA", "GIF")])
def test_what_is_transparent_is_white_as_in_transformers_processors(tmp_path, mode, format):
    image = PICTURE.copy()
    image.putalpha(picture(24, 16, seed=1).convert("L"))
    image.paste((0, 0, 0, 0), (0, 0, 8, 8))
    path = tmp_path / "image"
    image.convert(mode).save(path, format)
    decoded = decode_picture(path.read_bytes())
    assert decoded.getpixel((0, 0)) == (255, 255, 255)
    with Image.open(path) as opened:
        assert np.array_equal(decoded, convert_to_rgb(opened))


def test_sixteen_bits_of_grey_give_the_same_picture_as_eight():
    grey = PICTURE.convert("L")
    deep = Image.fromarray(np.array(grey).astype(np.uint16) * 257)
    assert np.array_equal(decode_picture(saved(deep)), grey.convert("RGB"))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "none of the formats"),
        (b"<svg/>", "none of the formats"),
        (saved(PICTURE, "TIFF"), "none of the formats"),
        (saved(picture(200, 200))[:4000], "is broken"),
        (saved(picture(200, 200), "JPEG")[:4000], "is broken"),
        (saved(picture(200, 200), "WEBP")[:4000], "is broken"),
        (saved(PICTURE, "JPEG") + b"\xff\xda" * 1000, "more scans"),
        (black_png(8193, 8192), "more pixels than the limit"),
        (black_png(2010, 10), "at most 200 times"),
        (saved(PICTURE) + bytes(pictures.MAX_BYTES), "limit of 20 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_is_refused_with_its_cause(content, words):
    with pytest.raises(Fp8KitError, match=words):
        decode_picture(content)


def test_400_million_pixels_are_refused_under_a_cap_on_memory():
    """The cap is less than the picture would take, on the processor's time too."""
    code = """
import resource, sys, time
import PIL.Image, PIL.ImageOps
from fp8_format.models.pictures import decode_picture
content = sys.stdin.buffer.read()
mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (mapped + (128 << 20),) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 2,) * 2)
for PIL.Image.MAX_IMAGE_PIXELS in (PIL.Image.MAX_IMAGE_PIXELS, None):  # libraries turn Pillow's own check off
    try:
        decode_picture(content)
    except ValueError as error:
        print(error)
"""
    content = black_png(20_000, 20_000)
    assert len(content) < 100_000
    result = subprocess.run([sys.executable, "-c", code], input=content, capture_output=True, cwd=ROOT, check=True)
    assert result.stdout.decode().count("more pixels than the limit") == 2


def test_data_urls_are_read_as_clients_write_them():
    content = bytes(range(256))
    wrapped, bare = base64.encodebytes(content).decode(), base64.b64encode(content).decode().rstrip("=")
    for url in (f"data:image/jpg;base64,{wrapped}", f"DATA:image/png;name=a.png;BASE64,{bare}"):
        assert data_url_bytes(url) == content
    for url, words in [("data:image/png,abc", "does not start like"), ("data:;base64,b'abcd'", "not valid base64")]:
        with pytest.raises(Fp8KitError, match=words):
            data_url_bytes(url)


@pytest.fixture(scope="module", params=["idefics3", "gemma3"])
def model(request, tmp_path_factory):
    return save_image_model(tmp_path_factory.mktemp("model"), request.param), request.param


def test_the_tokens_are_those_of_transformers_processor(model):
    source, images = open_source(str(model[0])), [picture(40, 12), picture(16, 16), picture(30, 60)]
    tokenizer, processor = Tokenizer(source), Processor(source)
    first, second, third = map(image_mark, range(3))
    turns = [("user", f"{first}{second}Compare\n"), ("assistant", "No."), ("user", f"And\n{third}\nthis?")]
    messages = [{"role": role, "content": content} for role, content in turns]
    prompt = tokenizer.conversations.render(messages, True, {}, "", processor.placeholder)
    prompt = prompt.with_images(processor.placeholder, [processor.prepare(image).text for image in images])

    first, second, third = ({"type": "image", "image": image} for image in images)
    answer = {"role": "assistant", "content": [text("No.")]}
    messages = [user(first, second, text("Compare\n")), answer, user(text("And\n"), third, text("\nthis?"))]
    expected = own_processor(*model).apply_chat_template(messages, add_generation_prompt=True, tokenize=True)
    assert tokenizer.encode(prompt, special_tokens=False) == expected[0]


def test_a_clients_placeholder_stays_text(model):
    source = open_source(str(model[0]))
    tokenizer, processor = Tokenizer(source), Processor(source)
    placeholder, prepared = processor.placeholder, processor.prepare(PICTURE)
    messages = [{"role": "user", "content": f"{prepared.text}{placeholder}{image_mark(0)}{placeholder}"}]
    prompt = tokenizer.conversations.render(messages, True, {}, "", placeholder)
    ids = tokenizer.encode(prompt.with_images(placeholder, [prepared.text]), special_tokens=False)
    for token in set(prepared.ids) & set(tokenizer.control_tokens):
        assert ids.count(token) == prepared.ids.count(token)
    assert f"{prepared.text}{placeholder}{prepared.text}{placeholder}" in tokenizer.decode(ids, skip_special=False)


def _template(image="(<image>)", tool="parts(m.content)", words="{{ p.text }}"):
    return (
        "{% macro parts(content) %}{% if content is string %}{{ content }}{% else %}{% for p in content %}"
        f"{{% if p.type == 'image' %}}{image}{{% else %}}{words}{{% endif %}}"
        "{% endfor %}{% endif %}{% endmacro %}{% for m in messages %}[{{ m.role }}]"
        f"{{{{ {tool} if m.role == 'tool' else parts(m.content) }}}}"
        "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}{% endfor %}"
    )


@pytest.fixture(scope="module")
def render(tmp_path_factory):
    folder = save_image_model(tmp_path_factory.mktemp("model"), "idefics3")

    def rendered(template, messages):
        conversations = Tokenizer(open_source(str(folder)), template).conversations
        return conversations.render(messages, True, {}, "", "<image>")

    return rendered


@pytest.mark.parametrize(
    ("template", "words"),
    [
        (_template(image=""), "drops images"),
        (_template(image="<image><image>"), "repeats images"),
        ("{% for m in messages %}{{ m.content }}{% endfor %}", "drops images"),
        (_template(words="{{ p.text if loop.first }}"), "leaves message 1"),
    ],
    ids=["dropped", "doubled", "only strings", "text after an image"],
)
def test_a_template_that_would_lose_a_part_is_refused(render, template, words):
    with pytest.raises(Fp8KitError, match=words):
        render(template, [{"role": "user", "content": f"a{image_mark(0)}b"}])


@pytest.mark.parametrize("tool", ["parts(m.content)", "m.content | string", "'' + m.content"])
def test_images_stay_in_their_tool_results_which_follow_the_order_of_the_calls(render, tool):
    calls = [{"id": name, "function": {"name": "look", "arguments": "{}"}} for name in "ab"]
    messages = [
        {"role": "user", "content": "Go"},
        {"role": "assistant", "content": "", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "b", "content": f"second {image_mark(0)}"},
        {"role": "tool", "tool_call_id": "a", "content": f"first {image_mark(1)}"},
    ]
    prompt = render(_template(tool=tool), messages).with_images("<image>", ["B", "A"])
    assert prompt.endswith("[tool]first (A)[tool]second (B)") and prompt.images == (1, 0)
