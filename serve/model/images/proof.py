"""The start-up proof for images: one between texts, chunked and beside another sequence, against the plain forward."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fp8_format.discovery.mixing import Unpackable
from fp8_kernels.operands import PAGE, Batch, ceil_div

from ..calls import Calls
from ..forwards.base import Forward, selecting
from ..proof import Expected, trial_batch
from .encoded import ImageInput, PlacedImage, describe_images
from .encoder import ImageEncoder
from .tower import on_device, with_margins

_BEFORE, _AFTER = 5, 8  # tokens of text
_BESIDE = [11, 12, 13, 14]  # the other sequence, which takes a token in each step


def proved_length(encoder: ImageEncoder) -> int:
    return _BEFORE + len(encoder.trial.ids) + _AFTER


def prove_images(
    model: Any, calls: Calls, forward: Forward, encoder: ImageEncoder, with_images: Callable[[Batch, ImageInput], Batch]
) -> None:
    """Raises Unpackable unless both the image's tokens and the text after it have the plain forward's logits."""
    if forward.states:
        raise Unpackable("it runs one sequence at a time")
    ops, image = calls.ops, encoder.trial_encoded
    inputs = {name: on_device(value, ops) for name, value in with_margins(encoder.trial, _BEFORE, _AFTER).items()}
    tokens = inputs["input_ids"][0].tolist()
    start = image.find_in(tokens)
    placed = PlacedImage(start, b"", image)
    # A few of each kind, since every row of logits is as wide as the vocabulary.
    inside = list(range(start, placed.end, ceil_div(len(image.ids), _AFTER)))
    after = list(range(len(tokens) - _AFTER, len(tokens)))
    checked = torch.tensor(inside + after, device=ops.device)

    def plain() -> Tensor:
        with encoder.lending_trial(model), selecting(model, checked):
            return model(**inputs, use_cache=False).logits[0].float()

    expected = Expected(plain, calls)
    middle = start + (image.two_way[0].start if image.two_way else len(image.ids) // 2)
    ends = middle, len(tokens) - _AFTER // 2, len(tokens) - 1, len(tokens)
    done, groups = [0, 0], len(forward.caches.groups)
    caches = forward.caches.allocate(ops, 2 * ceil_div(len(tokens), PAGE) * groups, rows=2)
    logits = []
    with calls.switched(unrounded=True):
        for end in ends:
            batch = trial_batch(((1, 1), (0, end - done[0])), done, groups, ops.device, (tokens, _BESIDE))
            if done[0] < placed.end:
                batch = with_images(batch, describe_images([(done[1], 1, ()), (done[0], end - done[0], [placed])]))
            else:
                batch.angles[1:] += image.shift  # as the table of sequences does
            wanted = checked[(done[0] <= checked) & (checked < end)] - done[0] + 1
            logits.append(forward(batch, caches, wanted.int()).float())
            done = [end, done[1] + 1]
    for rows in (range(len(inside)), range(len(inside), len(checked))):
        if fault := expected.fault(torch.cat(logits), list(rows)):
            raise Unpackable(f"with an image, {fault}")
