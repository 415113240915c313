"""Checkpoints of any size, with random weights or none, written a tensor at a time."""

from functools import lru_cache
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor

from fp8_format.checkpoint.shards import Shards
from fp8_format.files.storage import Entry
from fp8_format.files.text_files import write_json
from fp8_format.models.architecture import parse_architecture
from fp8_format.models.layout import Layout


def llama(hidden: int, mlp: int, layers: int, heads: int, kv_heads: int, vocab: int) -> dict[str, object]:
    sizes = {"hidden_size": hidden, "intermediate_size": mlp, "num_hidden_layers": layers, "vocab_size": vocab}
    attention = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "max_position_embeddings": 1024}
    return {"model_type": "llama", "dtype": "bfloat16", **sizes, **attention}


TINY = llama(64, 128, 2, 4, 2, 256)
LLAMA_8B = llama(4096, 14336, 32, 32, 8, 128256)
LLAMA_70B = llama(8192, 28672, 80, 64, 8, 128256)


@lru_cache(maxsize=8)
def _values(shape: tuple[int, ...]) -> Tensor:
    """Layers repeat the same values, which changes no timing."""
    return (
        torch.ones(shape) if len(shape) == 1 else torch.empty(shape, dtype=torch.bfloat16).normal_(0, shape[1] ** -0.5)
    )


def save_random_llama(folder: Path, config: dict[str, object]) -> Path:
    layout = Layout(parse_architecture(config), [])
    entries = [
        Entry(f"{matrix.name}.weight", "BF16", matrix.disk_shape)
        for matrix in (*layout.unquantized, *layout.projections)
    ]
    entries += [Entry(f"{name}.weight", "BF16", (width,)) for name, width in layout.norms.items()]
    folder.mkdir(parents=True)
    shards = Shards(folder, entries)
    for entry in entries:
        shards.write(entry.name, _values(entry.shape))
    _values.cache_clear()
    write_json(folder / "config.json", config)
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast"})
    tokenizer = Tokenizer(
        models.BPE({piece: index for index, piece in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
    )
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def save_hollow_deepseek_v3(folder: Path) -> None:
    """The real model's config and headers, in sparse files: 61 layers, most with 256 experts."""
    from fp8_format.discovery.blank import blank_model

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
