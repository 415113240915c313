"""Error-compensated rounding, as in GPTQ: later columns make up for the rounding of earlier ones.

With the inputs' Gram matrix factored as H = (I + U) D (I + U)^T, U strictly upper triangular,
column k is rounded after adding sum_j (w_j - q_j) U[j, k], and its own error then costs only D[k].
This form needs one Cholesky factorisation and no inverse.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fp8_format.numerics import cast

_DAMPING = 0.05  # of the median input energy
_BLOCK = 128  # columns whose corrections are gathered in one GEMM


class Feedback(NamedTuple):
    """For a batch of matrices. Columns go by falling energy, so the most important are compensated most."""

    order: Tensor  # [batch, K]
    upper: Tensor  # [batch, K, K]: U, in that order
    cost: Tensor  # [batch, K]: D, in the matrices' own order


def factorise(gram: Tensor, tokens: Tensor) -> Feedback:
    energy = gram.diagonal(dim1=1, dim2=2)
    backwards = energy.argsort(dim=1, stable=True)
    gram = gram.gather(1, backwards[:, :, None].expand_as(gram)).gather(2, backwards[:, None, :].expand_as(gram))
    # Correlations from few tokens, as a rare expert sees, are mostly chance: trust them less.
    doubt = 2 * gram.shape[1] / tokens.clamp(min=1)
    median = energy.median(dim=1).values
    damping = torch.where(median > 0, median, energy.amax(dim=1).clamp(min=1)) * (_DAMPING + doubt)
    diagonal = gram.diagonal(dim1=1, dim2=2)
    diagonal += damping[:, None]
    while True:
        lower, failed = torch.linalg.cholesky_ex(gram)
        if not failed.any():
            break
        diagonal *= 1 + 0.01 * (failed > 0)[:, None]  # float32 lost definiteness among huge, correlated inputs
    roots = lower.diagonal(dim1=1, dim2=2).clone()
    cost = torch.empty_like(roots).scatter_(1, backwards, roots.square())
    return Feedback(backwards.flip(1), lower.div_(roots[:, None, :]).flip(1, 2), cost)


def round_compensated(weight: Tensor, scale: Tensor, feedback: Feedback) -> Tensor:
    """FP8 codes for `weight` [batch, N, K], whose `scale` is [batch, N, 1] or as large as it is."""
    batch, rows, columns = weight.shape
    index = feedback.order[:, :, None].expand(batch, columns, rows)
    errors = weight.transpose(1, 2).gather(1, index)  # [batch, K, N]: each column's weights, until it is rounded
    scales = scale.transpose(1, 2).gather(1, index) if scale.shape[2] > 1 else scale.transpose(1, 2).expand_as(errors)
    codes, lower = torch.empty_like(errors), feedback.upper.transpose(1, 2)
    for start in range(0, columns, _BLOCK):
        stop = min(start + _BLOCK, columns)
        targets = torch.baddbmm(errors[:, start:stop], lower[:, start:stop, :start], errors[:, :start])
        for k in range(start, stop):
            one, step = slice(k, k + 1), scales[:, k : k + 1]
            target = torch.baddbmm(targets[:, k - start, None], lower[:, one, start:k], errors[:, start:k])
            codes[:, one] = code = cast.snap(target.div_(step))
            errors[:, one].addcmul_(code, step, value=-1)
    return cast.to_fp8(errors.scatter_(1, index, codes)).transpose(1, 2)
