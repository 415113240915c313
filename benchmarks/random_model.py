"""Checkpoints of any size, with random weights or none, written a tensor at a time."""

from functools import cache
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor

from fp8_format.checkpoint.shards import Shards
from fp8_format.discovery.blank import blank_model
from fp8_format.files.storage import Entry
from fp8_format.files.text_files import write_json


def llama(hidden: int, mlp: int, layers: int, heads: int, kv_heads: int, vocab: int) -> dict[str, object]:
    sizes = {"hidden_size": hidden, "intermediate_size": mlp, "num_hidden_layers": layers, "vocab_size": vocab}
    attention = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "max_position_embeddings": 1024}
    return {"model_type": "llama", "dtype": "bfloat16", **sizes, **attention}


TINY = llama(64, 128, 2, 4, 2, 256)
LLAMA_8B = llama(4096, 14336, 32, 32, 8, 128256)
LLAMA_70B = llama(8192, 28672, 80, 64, 8, 128256)


def _initialise_vectors(model: Any) -> None:
    """As transformers does, which knows what suits each norm and gate. Matrices stay on the meta device."""
    for module in model.modules():
        for name, vector in list(module.named_parameters(recurse=False)):
            if vector.dim() < 2:
                setattr(module, name, torch.nn.Parameter(torch.zeros(vector.shape), requires_grad=False))
        module._is_hf_initialized = False
    model.initialize_weights()


def save_random_model(folder: Path, config: dict[str, Any]) -> Path:
    """Of any type whose tensors transformers can load by their names in memory."""

    @cache
    def drawn(shape: torch.Size) -> Tensor:
        return torch.empty(shape, dtype=torch.bfloat16).normal_(0, shape[1:].numel() ** -0.5)

    model = blank_model(config)
    embedding, tied = model.get_input_embeddings().weight, model.all_tied_weights_keys
    folder.mkdir(parents=True)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        _initialise_vectors(model)
        tensors = {name: tensor for name, tensor in model.state_dict(keep_vars=True).items() if name not in tied}
        shards = Shards(folder, [Entry(name, "BF16", tuple(tensor.shape)) for name, tensor in tensors.items()])
        for index, (name, tensor) in enumerate(tensors.items()):
            # Drawing is slow. Shifted values make as good a matrix, and no two are then alike.
            values = drawn(tensor.shape).roll(index) if tensor.is_meta else tensor
            if tensor is embedding and not tied:  # as large as a layer's output, or the first layer would drown it
                values *= tensor.shape[1] ** 0.5
            shards.write(name, values)
    write_json(folder / "config.json", config)
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast"})
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet())
    pieces += [f"w{index}" for index in range(len(pieces), len(embedding))]  # so that every token has a text
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def save_hollow_deepseek_v3(folder: Path) -> None:
    """The real model's config and headers, in sparse files: 61 layers, most with 256 experts."""
    config, entries = {"model_type": "deepseek_v3", "dtype": "bfloat16"}, []  # its defaults are the real sizes
    for name, tensor in blank_model(config).state_dict().items():
        block, _, leaf = name.rpartition(".")
        if tensor.dim() < 3:
            entries.append(Entry(name, "BF16", tuple(tensor.shape)))
            continue
        (experts, rows, columns), parts = tensor.shape, leaf.split("_")[:-1]
        names = (f"{block}.{expert}.{part}_proj.weight" for expert in range(experts) for part in parts)
        entries += [Entry(each, "BF16", (rows // len(parts), columns)) for each in names]
    Shards(folder, entries)
    write_json(folder / "config.json", config)
