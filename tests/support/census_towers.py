"""The sizes and tokens that make each type's tower and processor tiny."""

from typing import NamedTuple


class Tower(NamedTuple):
    written: str  # by the chat template, for an image
    tokens: str  # special ones. With `name=token`, the tokenizer knows one by that name
    config: dict  # a token stands for its id
    pixels: dict  # the image processor's settings
    processor: dict = {}  # noqa: RUF012
    text: dict = {}  # noqa: RUF012

    @property
    def special(self):
        return [token.rpartition("=")[2] for token in self.tokens.split()]

    @property
    def named(self):
        return dict(token.split("=") for token in self.tokens.split() if "=" in token)


def _square(edge):
    return {"height": edge, "width": edge}


def _vision(edge, patch=4, **more):
    return {"vision_config": {"image_size": edge, "patch_size": patch, **more}}


_GRID = " ".join(f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2))
_IDEFICS3 = Tower(
    "<image>",
    f"<image> <fake_token_around_image> <end_of_utterance> <global-img> {_GRID}",
    _vision(16) | {"image_token_id": "<image>", "scale_factor": 2},
    {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}},
    {"image_seq_len": 4},
)
_GEMMA3 = Tower(
    "<start_of_image>",
    "boi_token=<start_of_image> eoi_token=<end_of_image> image_token=<image_soft_token>",
    _vision(32)
    | {"mm_tokens_per_image": 16, "image_token_index": "<image_soft_token>"}
    | {"boi_token_index": "<start_of_image>", "eoi_token_index": "<end_of_image>"},
    {"size": _square(32)},
    {"image_seq_length": 16},
)
TOWERS = {"idefics3": _IDEFICS3, "gemma3": _GEMMA3}
