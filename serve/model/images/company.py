"""Images are encoded one by one. This checks that a model makes the same of them when a prompt has several."""

from typing import Any

import numpy as np
import torch

from fp8_format.discovery.mixing import Unpackable
from fp8_format.models.processor import Prepared, Processor

from .encoded import ImageLayout, PlacedImage, describe_images
from .tower import Sight, Tower

_SIZES = (256, 64), (64, 224)  # narrow, so that a processor that enlarges a picture makes few tiles of it
_ROUNDING = 0.03  # by which rows may differ: a 16-bit product's last bits depend on the size of its batch


def trial_pictures() -> list[Any]:
    from PIL import Image

    random = np.random.default_rng(0)
    return [Image.fromarray(random.integers(256, size=(height, width, 3), dtype=np.uint8)) for width, height in _SIZES]


def check_tokens(processor: Processor, trial: Prepared) -> None:
    """`trial` is of the first picture."""
    form = "one\n{0}{0} two {0}\nthree"
    whole = processor.whole(form.format(processor.placeholder), trial_pictures()[:1] * 3)
    if whole["input_ids"][0].tolist() != processor.encode(form.format(trial.text)):
        raise Unpackable("its processor makes an image's tokens depend on the rest of the prompt")


def check_company(processor: Processor, tower: Tower, layout: ImageLayout, trial: Prepared) -> None:
    """What the decoder is given for two images in a message must be what a step would make of each one's encoding."""
    pictures = trial_pictures()
    inputs = processor.whole(processor.sample_prompt(), pictures)
    whole = Prepared("", inputs["input_ids"][0].tolist(), inputs)
    with tower.skimming():
        images = [tower.look(prepared).encoded(layout) for prepared in (trial, processor.prepare(pictures[1]))]
        sight = tower.look(whole, embedding=torch.nan)
    placed: list[PlacedImage] = []
    for image in images:
        start = image.find_in(sight.ids, placed[-1].end if placed else 0)
        placed.append(PlacedImage(start, b"", image))
    _compare(sight, placed, layout)


def _compare(sight: Sight, placed: list[PlacedImage], layout: ImageLayout) -> None:
    """The embeddings of the sight's text are NaN."""
    count = len(sight.ids)
    step = describe_images([(0, count, placed)])
    rows = sight.rows(layout).float().cpu()
    if rows[0].isfinite().all(dim=1).nonzero()[:, 0].tolist() != step.tokens.tolist():
        raise Unpackable("its tower's rows do not simply take the place of tokens")
    alone = torch.from_numpy(step.rows.view(np.float32)).view(len(rows), -1, layout.width)
    if (rows[:, step.tokens] - alone).norm() > _ROUNDING * alone.norm():
        raise Unpackable("an image's rows depend on the rest of the prompt")
    places = [] if sight.places is None else sight.places.flatten().tolist()
    if places != step.places.tolist():
        raise Unpackable("an image's positions depend on the rest of the prompt")
    horizons = {layer: last_seen.tolist() for layer, last_seen in sight.horizons.items()}
    if horizons != dict.fromkeys(layout.two_way, step.horizons.tolist()):
        raise Unpackable("it attends both ways beyond one image")
