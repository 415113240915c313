"""How far one model's predictions are from another's."""

import math

import torch
from torch import Tensor


def window_sums(logits: Tensor, reference: Tensor, window: list[int]) -> Tensor:
    """Over the predicted tokens: both losses, KL from the reference, and top-1 agreement."""
    sums = torch.zeros(4, dtype=torch.float64)
    for start in range(0, len(window) - 1, 16):  # a few rows at a time stay in the cache
        targets = window[start + 1 : start + 17]
        ours, theirs = (rows[start : start + len(targets)].log_softmax(dim=1) for rows in (logits, reference))
        predicted = range(len(targets)), targets
        divergence = (theirs.exp() * (theirs - ours)).sum(dim=1)
        columns = -ours[predicted], -theirs[predicted], divergence, ours.argmax(dim=1) == theirs.argmax(dim=1)
        sums += torch.stack([column.double().sum() for column in columns])
    return sums


def summarise(sums: Tensor, windows: list[list[int]]) -> dict[str, float]:
    loss, reference_loss, kl, top1 = (sums / sum(len(window) - 1 for window in windows)).tolist()
    return {"perplexity": math.exp(loss), "reference_perplexity": math.exp(reference_loss), "kl": kl, "top1": top1}
