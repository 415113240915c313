"""Proves by value that the server shows a tiny model two images as transformers does."""

import contextlib

import torch

from census import weights_in_transformers
from census_images import own_processor, picture, save_image_model
from census_serving import assert_rows_close
from census_towers import NEED_EXTRA, TOWERS
from fp8_kernels.operands import PAGE, ceil_div
from models import TOKENS, config_of, runner_for
from quantize import quantize
from serve.model.caches import spread
from serve.model.images.encoded import PlacedImage
from serve.runtime.sequence import Chunk, Sequence

PICTURES = [picture(48, 24, seed=1), picture(24, 40, seed=2)]
PROMPT = "Look: {0} and then at {0}, and say how they differ."
_DECODED = 20  # tokens
_CHUNK = 7  # tokens, which is fewer than an image has


def placed_images(encoder, tokens, pictures):
    placed = []
    for shown in pictures:
        image = encoder.encode(encoder.processor.prepare(shown))
        start = image.find_in(tokens, placed[-1].end if placed else 0)
        placed.append(PlacedImage(start, shown.tobytes(), image))
    return tuple(placed)


def prompt_with(encoder, model_type, pictures=PICTURES, prompt=PROMPT):
    """As the server makes it: its tokens, and its images."""
    processor = encoder.processor
    written = TOWERS[model_type].written
    texts = [written.replace(processor.placeholder, processor.prepare(shown).text) for shown in pictures]
    tokens = processor.encode(prompt.replace("{0}", "{}").format(*texts))
    return tokens, placed_images(encoder, tokens, pictures)


def plain_inputs(out, pictures=PICTURES, prompt=PROMPT):
    """As transformers' own processor makes them."""
    model_type = config_of(out)["model_type"]
    text = prompt.format(TOWERS[model_type].written)
    processor = own_processor(out, model_type)
    inputs = processor(text=[text], images=[pictures], add_special_tokens=False, return_tensors="pt")
    return dict(inputs.to(torch.float32))


@torch.no_grad()
def plain_logits(model, inputs, more=()):
    """Of the prompt, and of `more` tokens of text after it."""
    longer = dict(inputs)
    for name, value in inputs.items():
        if name.endswith("type_ids") or name in ("input_ids", "attention_mask"):
            added = {"input_ids": list(more), "attention_mask": [1] * len(more)}.get(name, [0] * len(more))
            longer[name] = torch.cat([value, torch.tensor([added], dtype=value.dtype)], dim=1)
    return model(**longer, use_cache=False).logits[0].float()


def stepped_logits(runner, tokens, images):
    """Of the prompt in chunks, and its last tokens one by one. Then those of a text that shares every step."""
    sequence = Sequence(tokens, images=images)
    ends = [end for end in range(_CHUNK, len(tokens) - _DECODED, _CHUNK) if not sequence.two_way_run(end)]
    ends += range(len(tokens) - _DECODED, len(tokens) + 1)
    pages = ceil_div(len(tokens), PAGE)
    blocks = [spread(list(range(row, 2 * pages, 2)), runner.groups) for row in range(2)]
    beside = (TOKENS * 2)[: len(ends) + 2]
    seen, read, start, done = [], [], 0, 0
    for end in ends:
        count, sent = (1, len(blocks[0])) if start else (3, 0)
        text = Chunk(beside[done : done + count], done, blocks[0], count, row=0, sent=sent)
        shown = Chunk(tokens[start:end], start, blocks[1], end - start, row=1, sent=sent, images=images)
        logits = runner.run([text, shown]).to("cpu", copy=True)
        read.append(logits[:count])
        seen.append(logits[count:])
        start, done = end, done + count
    return torch.cat(seen), beside, torch.cat(read)


@torch.no_grad()
def assert_sees(runner, out, tolerance=5e-4):
    model, inputs = weights_in_transformers(out), plain_inputs(out)
    tokens, images = prompt_with(runner.model.encoder, config_of(out)["model_type"])
    assert tokens == inputs["input_ids"][0].tolist()
    expected = plain_logits(model, inputs)
    others = [picture(*shown.size, seed=3) for shown in PICTURES]
    moved = (plain_logits(model, plain_inputs(out, others)) - expected).norm(dim=1) / expected.norm(dim=1)
    assert moved[images[-1].end :].max() > 0.01, "the text after the images hardly depends on them"
    seen, beside, read = stepped_logits(runner, tokens, images)
    assert_rows_close(seen, expected, tolerance)
    assert_rows_close(read, model(input_ids=torch.tensor([beside]), use_cache=False).logits[0], tolerance)


def image_runner(out, **settings):
    return runner_for(out, **{"weight_only": True, "max_model_len": 256, "backend": "cpu"} | settings)


@torch.no_grad()
def image_cell(model_type, folder):
    """What the census says of a type. One that refuses images must still serve text."""
    out = quantize(save_image_model(folder / "source", model_type), folder / "out")
    with contextlib.closing(image_runner(out)) as runner:
        if not runner.model.spec.no_images:
            assert runner.model.spec.traced, runner.model.spec.faults
            assert_sees(runner, out)
            return "yes, with the extra" if model_type in NEED_EXTRA else "yes"
        assert not runner.model.encoder
        logits = runner.run([Chunk(TOKENS, 0, spread([0, 1, 2], runner.groups), len(TOKENS))])
        assert_rows_close(logits, weights_in_transformers(out)(input_ids=torch.tensor([TOKENS])).logits[0])
        return "refused"
