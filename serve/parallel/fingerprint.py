"""What every rank must have in common. One stale copy of a model would otherwise give fluent garbage."""

import hashlib
import json
from dataclasses import asdict

import torch

from fp8_format.checkpoint.validation import Checkpoint

from ..settings import FLAGS, Settings


def fingerprint(checkpoint: Checkpoint, settings: Settings) -> bytes:
    """Of the flags, the config, the list of tensors, and one row of each layer's GEMMs."""
    flags = {name: value for name, value in asdict(settings).items() if FLAGS[name].shared}
    tensors = {name: str(entry) for name, entry in checkpoint.entries.items()}
    digest = hashlib.sha256(json.dumps([flags, checkpoint.source.config, tensors], sort_keys=True).encode())
    for gemm in checkpoint.inventory.gemms:
        weight = checkpoint.stored[gemm.matrices[0].name].weight
        digest.update(weight.rows(0, 1).tensor().view(torch.uint8).numpy().data)
    return digest.digest()
