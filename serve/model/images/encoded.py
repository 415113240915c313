"""An image as the language model sees it, and what a step needs of the images in its chunks."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

_NONE = np.empty(0, np.int32)


class ImageLayout(NamedTuple):
    """What images do to a model's decoder. Layers are named as in memory."""

    width: int  # of a row
    inner: tuple[str, ...]  # more rows are added to the results of these layers
    two_way: frozenset[str]  # in these, the tokens of an image also see its later ones
    axes: int  # of the positions that its rotation takes


class EncodedImage(NamedTuple):
    """It spans a prompt's tokens from the first that the tower replaces to the last. Offsets count from there."""

    ids: list[int]
    replaced: np.ndarray  # [k] ascending offsets
    rows: Tensor  # [1 + inner layers, k, width], on the host
    two_way: tuple[range, ...]  # runs whose tokens all see each other, so that no chunk may end inside one
    places: np.ndarray | None  # [axes, tokens + 1] of the rotation, if it has several. The last is the next token's

    @property
    def shift(self) -> int:
        """How far the rotation of all later tokens is from their positions."""
        return 0 if self.places is None else int(self.places[0, -1]) - len(self.ids)

    def find_in(self, tokens: list[int], first: int = 0) -> int:
        """Where it next starts. Raises ValueError if it does not."""
        start = tokens.index(self.ids[0], first)
        while tokens[start : start + len(self.ids)] != self.ids:
            start = tokens.index(self.ids[0], start + 1)
        return start


class PlacedImage(NamedTuple):
    start: int  # in its sequence
    digest: bytes  # of its content
    image: EncodedImage

    @property
    def end(self) -> int:
        return self.start + len(self.image.ids)


class ImageInput(NamedTuple):
    """For one step. The arrays are flat and int32, as ranks send them."""

    tokens: np.ndarray = _NONE  # [k] those that are replaced
    rows: np.ndarray = _NONE  # the bits of float32 [1 + inner layers, k, width]
    places: np.ndarray = _NONE  # [axes, T] of the rotation, unless the table of sequences has them
    horizons: np.ndarray = _NONE  # [T] the last position that each token sees, unless that is its own


def describe_images(runs: Iterable[tuple[int, int, Sequence[PlacedImage]]]) -> ImageInput:
    """Each run is its first position, its length, and all the images of its sequence.

    The table of sequences shifts the rotation of what follows a sequence's last image.
    """
    tokens, rows, places, horizons = [], [], [], []
    first = 0  # of the run, in the step
    axes, two_way = 0, False
    for start, count, images in runs:
        positions = np.arange(start, start + count)
        for placed in images:
            image = placed.image
            low, high = np.searchsorted(image.replaced, [start - placed.start, start + count - placed.start])
            if low < high:
                tokens.append(image.replaced[low:high] + (placed.start - start + first))
                rows.append(image.rows[:, low:high])
                two_way |= bool(image.two_way)
            if image.places is not None and start < placed.end:
                axes = len(image.places)
        places.append(_places(positions, images))
        horizons.append(_horizons(positions, images))
        first += count
    found = ImageInput()
    if tokens:
        bits = torch.cat(rows, dim=1).float().numpy().view(np.int32)
        found = found._replace(tokens=_flat(tokens), rows=bits.ravel())
    if axes:
        found = found._replace(places=_flat([np.broadcast_to(run, (axes, run.shape[1])) for run in places]))
    if two_way:
        found = found._replace(horizons=_flat(horizons))
    return found


def _places(positions: np.ndarray, images: Sequence[PlacedImage]) -> np.ndarray:
    """[1 or axes, tokens]"""
    places, shift = positions[None], 0
    for placed in images:
        own = placed.image.places
        if own is not None:
            offsets = positions - placed.start
            from_here = own[:, offsets.clip(0, own.shape[1] - 1)] + (positions - placed.end).clip(0)
            places = np.where(offsets < 0, places, placed.start + shift + from_here)
            shift += placed.image.shift
    return places


def _horizons(positions: np.ndarray, images: Sequence[PlacedImage]) -> np.ndarray:
    horizons = positions.copy()
    for placed in images:
        for run in placed.image.two_way:
            inside = (placed.start + run.start <= positions) & (positions < placed.start + run.stop)
            horizons[inside] = placed.start + run.stop - 1
    return horizons


def _flat(parts: list[np.ndarray]) -> np.ndarray:
    return np.concatenate(parts, axis=-1).astype(np.int32).ravel()
