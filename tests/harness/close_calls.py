"""Finds where a model's top-k choice of experts or keys hangs on rounding.

Either choice is right there, and the two give quite different logits, so such a position cannot
tell a right engine from a wrong one.
"""

import torch
from torch.overrides import TorchFunctionMode

# Of the row's largest score. Operands split for tensor cores err by about 2e-5 of it.
LEAST_GAP = 1e-4


class CloseCalls(TorchFunctionMode):
    """Watches one pass over `length` tokens. `first` is the earliest close call, or None."""

    def __init__(self, length):
        super().__init__()
        self.close = torch.zeros(length, dtype=torch.bool)

    @property
    def first(self):
        return int(self.close.nonzero()[0]) if self.close.any() else None

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function in (torch.topk, torch.Tensor.topk):
            self.watch(args[0], kwargs["k"] if "k" in kwargs else args[1])
        return function(*args, **kwargs)

    def watch(self, scores, k):
        if not 0 < k < scores.shape[-1]:
            return
        best = scores.topk(k + 1).values
        masked = best[..., k] < -1e30
        close = best[..., k - 1] - best[..., k] < LEAST_GAP * best.abs().amax(-1)
        self.close |= (close & ~masked).reshape(len(self.close), -1).any(-1)
