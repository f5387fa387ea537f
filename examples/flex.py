"""Compiled FlexAttention. The parameters' names tell attn-check which options to vary.

attn-check audit --kernel flex.py:attention
attn-check audit --kernel flex.py:with_functions
"""

from collections.abc import Callable

from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

import torch
from torch import Tensor

compiled = torch.compile(flex_attention)


def sees(batch: Tensor, head: Tensor, row: Tensor, key: Tensor) -> Tensor:
    return key <= row


def attention(q: Tensor, k: Tensor, v: Tensor, causal: bool = False, enable_gqa: bool = False) -> object:
    mask = create_block_mask(sees, None, None, q.shape[2], k.shape[2], q.device) if causal else None
    return compiled(q, k, v, block_mask=mask, enable_gqa=enable_gqa)


def with_functions(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_mask: BlockMask | None = None,
    score_mod: Callable[..., Tensor] | None = None,
) -> object:
    """The audit draws masks and score functions, or takes those of --mask-mod and --score-mod."""
    return compiled(q, k, v, block_mask=block_mask, score_mod=score_mod)
