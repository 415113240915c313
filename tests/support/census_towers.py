"""The sizes and tokens that make each type's tower and processor tiny."""

from typing import NamedTuple


class Tower(NamedTuple):
    written: str  # by the chat template, for an image
    tokens: str  # special ones. With `name=token`, the tokenizer knows one by that name
    config: dict  # a token stands for its id
    pixels: dict  # the image processor's settings
    processor: dict = {}  # noqa: RUF012
    text: dict = {}  # noqa: RUF012
    like: str = ""  # the type whose processor it has, if not its own

    @property
    def special(self):
        return [token.rpartition("=")[2] for token in self.tokens.split()]

    @property
    def named(self):
        return dict(token.split("=") for token in self.tokens.split() if "=" in token)

    def but(self, like="", **changes):
        """Each dict is merged into the one of its name."""
        return self._replace(like=like, **{name: getattr(self, name) | more for name, more in changes.items()})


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
    {"sliding_window": 16},
)
_GEMMA4 = Tower(
    "<|image|>",
    "boi_token=<|image> eoi_token=<image|> image_token=<|image|> <|video|> "
    "boa_token=<|audio> eoa_token=<audio|> audio_token=<|audio|>",
    {"vision_config": {"patch_size": 2}, "image_token_id": "<|image|>"}
    | {"boi_token_id": "<|image>", "eoi_token_id": "<image|>"},
    {"patch_size": 2, "max_soft_tokens": 70},
    text={"use_bidirectional_attention": "vision", "pad_token_id": 0},
)


def _axes(*sections, **more):
    """A low base, so that every axis turns its share of a head far."""
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 20.0, "mrope_section": list(sections), **more}}


_ANY_SIZE = {"patch_size": 4, "size": {"shortest_edge": 16 * 16, "longest_edge": 48 * 48}}
_QWEN2 = Tower(
    "<|vision_start|><|image_pad|><|vision_end|>",
    "<|vision_start|> <|vision_end|> <|image_pad|> <|video_pad|>",
    {"vision_config": {"patch_size": 4}, "image_token_id": "<|image_pad|>", "video_token_id": "<|video_pad|>"}
    | {"vision_start_token_id": "<|vision_start|>", "vision_end_token_id": "<|vision_end|>"},
    _ANY_SIZE,
    text=_axes(2, 3, 3),
)
_WINDOWED = {"vision_config": {"patch_size": 4, "window_size": 16, "fullatt_block_indexes": [1]}}
_QWEN3 = _QWEN2.but(
    "qwen3_vl",
    config={"vision_config": {"patch_size": 4, "deepstack_visual_indexes": [0, 1]}},
    text={"num_hidden_layers": 3},
)
_QWEN3_5 = _QWEN2.but(text=_axes(2, 1, 1, partial_rotary_factor=0.5))
_GLM = Tower(
    "<|begin_of_image|><|image|><|end_of_image|>",
    "<|begin_of_image|> <|end_of_image|> <|image|> <|video|> <|begin_of_video|> <|end_of_video|>",
    _vision(32) | {"image_token_id": "<|image|>", "video_token_id": "<|video|>"},
    _ANY_SIZE | {"size": {"shortest_edge": 16 * 16, "longest_edge": 2 * 48 * 48}},
    text=_axes(2, 3, 3),
)
_PIXTRAL = Tower(
    "[IMG]",
    "image_token=[IMG] image_break_token=[IMG_BREAK] image_end_token=[IMG_END]",
    _vision(48) | {"image_token_index": "[IMG]", "image_token_id": "[IMG]"},
    {"size": {"longest_edge": 48}, "patch_size": 4},
    {"patch_size": 4, "spatial_merge_size": 2},
)
_LLAVA = Tower(
    "<image>\n",
    "<image> <video>",
    _vision(16) | {"image_token_index": "<image>"},
    {"size": {"shortest_edge": 16}, "crop_size": _square(16)},
    {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1},
)
_PINPOINTS = {"image_grid_pinpoints": [[16, 32], [32, 16]]}
_LLAVA_NEXT = _LLAVA.but(config=_PINPOINTS, pixels=_PINPOINTS)
_TILES = {"size": _square(16), "max_patches": 3, "crop_to_patches": True}
_INTERNVL = Tower(
    "<IMG_CONTEXT>\n",
    "start_image_token=<img> end_image_token=</img> context_image_token=<IMG_CONTEXT> video_token=<video>",
    _vision([16, 16], [4, 4]) | {"image_token_id": "<IMG_CONTEXT>"},
    _TILES,
    {"image_seq_length": 4},
)
_COHERE_TOKENS = "boi_token=<|START_OF_IMG|> eoi_token=<|END_OF_IMG|> img_line_break_token=<|IMG_LINE_BREAK|>"
_COHERE = _vision(16) | {"alignment_intermediate_size": 64}

TOWERS = {
    "aya_vision": Tower(
        "<image>",
        f"{_COHERE_TOKENS} <image> <|IMG_PATCH|> TILE_GLOBAL",
        _COHERE | {"image_token_index": "<|IMG_PATCH|>"},
        _TILES,
        {"patch_size": 8, "img_size": 16},
    ),
    "cohere2_vision": Tower(
        "<|IMG_PATCH|>",
        f"{_COHERE_TOKENS} image_token=<|IMG_PATCH|>",
        _COHERE | {"image_token_id": "<|IMG_PATCH|>"},
        _TILES | {"patch_size": 2},
    ),
    "cohere_compass": _QWEN3._replace(
        written="<|VISION_START|><|IMAGE_PAD|><|VISION_END|>",
        tokens=_QWEN3.tokens.upper(),
        config={key: value.upper() if isinstance(value, str) else value for key, value in _QWEN3.config.items()},
        text={"rope_parameters": {"full_attention": _QWEN3.text["rope_parameters"]}},
        like="",
    ),
    "deepseek_vl": Tower(
        "<image_placeholder>",
        "image_token=<image_placeholder>",
        _vision(16) | {"image_token_id": "<image_placeholder>"},
        {"size": _square(16), "min_size": 4},
        {"num_image_tokens": 16},
    ),
    "dots3_note": Tower(
        "<|imgpad|>",
        "<|imgpad|> <|video_pad|> <|audio_comp_pad|>",
        {"vision_config": {"patch_size": 4}, "image_token_id": "<|imgpad|>"},
        _ANY_SIZE | {"temporal_patch_size": 1},
    ),
    "ernie4_5_vl_moe": Tower(
        "<|IMAGE_START|><|IMAGE|><|IMAGE_END|>",
        "image_start_token=<|IMAGE_START|> image_end_token=<|IMAGE_END|> image_token=<|IMAGE|> "
        "video_start_token=<|VIDEO_START|> video_end_token=<|VIDEO_END|> video_token=<|VIDEO|>",
        {"vision_config": {"patch_size": 4}, "image_token_id": "<|IMAGE|>"},
        _ANY_SIZE,
    ),
    "exaone4_5": _QWEN2._replace(text={}).but(config=_WINDOWED),
    "gemma3": _GEMMA3,
    "gemma4": _GEMMA4,
    "gemma4_unified": _GEMMA4.but(text={"sliding_window": 72}),  # its window does not hold within an image
    "glm46v": _GLM,
    "glm4v": _GLM,
    "glm4v_moe": _GLM.but("glm4v", text=_axes(2, 1, 1, partial_rotary_factor=0.5)),
    "glm_ocr": _GLM.but("glm46v"),
    "got_ocr2": Tower(
        "<imgpad>",
        "<imgpad> <img> </img> <|im_start|> <|im_end|>",
        _vision(64) | {"image_token_index": "<imgpad>"},
        {"size": _square(64)},
    ),
    "granite4_vision": _LLAVA_NEXT.but(
        config={"downsample_rate": "1/2", "deepstack_layer_map": [[-1, 0], [-2, 1]], "spatial_target_layers": []},
        processor={"downsample_rate": "1/2"},
    ),
    "hunyuan_vl": Tower(
        "<|start|><|image|><|end|>",
        "image_start_token=<|start|> image_end_token=<|end|> image_token=<|image|>",
        {"vision_config": {"patch_size": 4, "max_image_size": 64}, "image_token_id": "<|image|>"},
        _ANY_SIZE,
        text=_axes(2, 2, 2, 2),
    ),
    "hyperclovax_vision_v2": _QWEN2._replace(text={}).but(config=_WINDOWED),
    "idefics2": Tower(
        "<image>",
        "<image> <fake_token_around_image> <end_of_utterance>",
        _vision(32) | {"image_token_id": "<image>", "perceiver_config": {"resampler_n_latents": 8}},
        {"size": {"shortest_edge": 8, "longest_edge": 32}},
        {"image_seq_len": 8},
    ),
    "idefics3": _IDEFICS3,
    "internvl": _INTERNVL,
    "janus": Tower(
        "<image_placeholder>",
        "image_token=<image_placeholder> boi_token=<begin_of_image> eoi_token=<end_of_image>",
        _vision(16) | {"image_token_id": "<image_placeholder>"},
        {"size": _square(16), "min_size": 4},
        {"num_image_tokens": 16},
    ),
    "kimi_k25": Tower(
        "<|media_begin|><|media_pad|><|media_end|>",
        "<|media_begin|> <|media_end|> <|media_pad|> <|kimi_k25_video_placeholder|>",
        {"vision_config": {"patch_size": 4}, "image_token_id": "<|media_pad|>"},
        {"patch_size": 4, "max_patches": 144},
    ),
    "lfm2_vl": Tower(
        "<image>",
        "<image> <|image_start|> <|image_end|> <|img_thumbnail|>",
        {"vision_config": {"patch_size": 4}, "image_token_id": "<image>", "projector_hidden_size": 64},
        {"encoder_patch_size": 4, "tile_size": 32, "min_image_tokens": 4, "max_image_tokens": 24, "max_tiles": 2},
    ),
    "lfm3_vl": _QWEN2._replace(text={}).but(config={"projector_hidden_size": 64}),
    "lighton_ocr": _PIXTRAL,
    "llama4": Tower(
        "<|image|>",
        "<|image|> <|image_start|> <|image_end|> <|patch|> <|tile_x_separator|> <|tile_y_separator|>",
        _vision(16, intermediate_size=256) | {"image_token_index": "<|patch|>"},
        {"size": _square(16), "max_patches": 4},
        {"patch_size": 4},
    ),
    "llava": _LLAVA,
    "llava_next": _LLAVA_NEXT,
    "llava_onevision": _LLAVA_NEXT._replace(
        pixels=_PINPOINTS | {"size": _square(16)},
        processor={"num_image_tokens": 16, "vision_feature_select_strategy": "full"},
    ),
    "llava_onevision1_5": _QWEN2._replace(text={}).but(pixels={"temporal_patch_size": 1}),
    "mistral3": _PIXTRAL,
    "mllama": Tower(
        "<|image|>",
        "<|image|> <|python_tag|>",
        _vision(16, intermediate_layers_indices=[0], vision_output_dim=128) | {"image_token_index": "<|image|>"},
        {"size": _square(16)},
    ),
    "muse_glimmer": Tower(
        "<|patch|>",
        "<|patch|> <|image_start|> <|image_end|> <|video|>",
        {"vision_config": {"patch_size": 4}, "image_token_id": "<|patch|>"}
        | {"out_hidden_size": 256, "projector_hidden_size": 64},
        {"patch_size": 4, "max_image_tokens": 36},
    ),
    "ovis2": Tower(
        "<image>\n",
        "<IMG_ATOM> <IMG_START> <IMG_GRID> <IMG_COL> <IMG_ROW> <IMG_END> <image>",
        _vision(16) | {"image_token_id": "<IMG_ATOM>", "visual_indicator_token_ids": [261, 262, 263, 264, 265]},
        _TILES,
        {"image_seq_length": 16},
    ),
    "paddleocr_vl": _QWEN2._replace(tokens=_QWEN2.tokens.replace("<|image_pad", "image_token=<|image_pad")).but(
        config=_vision(32)
    ),
    "paligemma": Tower(
        "<image>",
        "<image>",
        _vision(16) | {"image_token_index": "<image>"},
        {"size": _square(16), "image_seq_length": 16},
    ),
    "qwen2_5_vl": _QWEN2.but(config=_WINDOWED),
    "qwen2_vl": _QWEN2,
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": _QWEN3_5,
    "qwen3_vl": _QWEN3,
    "qwen3_vl_moe": _QWEN3,
    "qwen4": _QWEN3_5,
    "qwen4_exp": _QWEN3_5,
    "qwen4_moe": _QWEN3_5,
    "smolvlm": _IDEFICS3,
    "video_llama_3": _QWEN2._replace(text={}).but(pixels={"merge_size": 2}),
    "vipllava": _LLAVA.but(config={"vision_feature_layers": [-2, -1], "vision_feature_layer": [-2, -1]}),
}
# Their processors need fp8kit[vision].
NEED_EXTRA = {
    "cohere2_vision",
    "gemma4_unified",
    "kimi_k25",
    "lfm2_vl",
    "llama4",
    "mistral3",
    "muse_glimmer",
    "smolvlm",
}
