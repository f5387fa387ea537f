"""Writes the files in this folder, from which `scripts/fuzz 60 functions` starts."""

from pathlib import Path

from attn_check._tracing import trace

import torch

IDS, TABLE = torch.arange(40).view(2, 20) // 6, torch.linspace(-1, 1, 58).view(2, 29).half()
TABLE[0, 0] = -0.0
FUNCTIONS = {
    "documents": ("mask_mod", lambda b, h, q, k: (IDS[b, q] == IDS[b, k]) & (k <= q)),
    "dilated": ("mask_mod", lambda b, h, q, k: ((q - k) % (h + 2) == 0) | ((q - k).abs() // 3 < 2)),
    "relative": ("score_mod", lambda s, b, h, q, k: s + TABLE[h, q - k + 19]),
    "capped": ("score_mod", lambda s, b, h, q, k: torch.where(k < q + 5, 2 * torch.tanh(s / 2), -torch.inf)),
}

for name, (option, function) in FUNCTIONS.items():
    Path(__file__).with_name(f"{name}.json").write_text(trace(option, function) + "\n")
