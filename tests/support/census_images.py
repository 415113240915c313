"""A tiny random model that takes images, saved with its real processor."""

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES
from transformers.utils import is_torchvision_available

from census import save_census_model
from census_towers import TOWERS

_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{% if part.type == 'image' %}IMAGE{% elif part.type == 'text' %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}{{ '\\n' }}{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)
_FIRST_SPECIAL = 260  # the id after those of `save_tokenizer`


def picture(width, height, seed=0):
    """Coarse noise, which stays noise when it is scaled down."""
    cells = np.random.default_rng(seed).integers(256, size=(height // 4 + 1, width // 4 + 1, 3), dtype=np.uint8)
    return Image.fromarray(cells).resize((width, height), Image.Resampling.NEAREST)


def own_processor(folder, model_type):
    """transformers' own, made without reading any file but the tokenizer's. It has no parts for video or sound."""
    tower = TOWERS[model_type]
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder, model_specific_special_tokens=tower.named)
    tokenizer.add_tokens(tower.special, special_tokens=True)
    tokenizer.pad_token = tokenizer.eos_token
    backend = "torchvision" if is_torchvision_available() else "pil"
    pixels = getattr(transformers, IMAGE_PROCESSOR_MAPPING_NAMES[tower.like or model_type][backend])(**tower.pixels)
    kind = getattr(transformers, PROCESSOR_MAPPING_NAMES[tower.like or model_type])
    parts = dict.fromkeys(kind.get_attributes()) | {"tokenizer": tokenizer, "image_processor": pixels}
    unchecked = type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})
    return unchecked(**parts, **tower.processor, chat_template=_TEMPLATE.replace("IMAGE", tower.written))


def save_image_model(folder, model_type, dtype=torch.float32, **overrides):
    """The overrides apply to the text config."""
    tower = TOWERS[model_type]
    ids = {token: _FIRST_SPECIAL + index for index, token in enumerate(tower.special)}
    wrapper = {key: ids.get(value, value) if isinstance(value, str) else value for key, value in tower.config.items()}
    folder = save_census_model(folder, model_type, dtype, wrapper=wrapper, **tower.text | overrides)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    tokenizer.add_tokens(tower.special, special_tokens=True)
    tokenizer.save_pretrained(folder)
    try:
        processor = own_processor(folder, model_type)
    except ImportError:
        if not transformers.__version__.startswith("5.17."):
            raise
        pytest.skip(f"transformers 5.17 has the processor of {model_type} only with torchvision")
    processor.tokenizer.chat_template = processor.chat_template
    present = [name for name in processor.get_attributes() if getattr(processor, name) is not None]
    type(processor).get_attributes = classmethod(lambda _: present)
    transformers.ProcessorMixin.save_pretrained(processor, folder)  # a subclass may add a file for video
    return folder
