"""The audit of tiled.py as a test. It fails until the kernel is fixed as in docs/tutorial.md."""

from tiled import attention


def test_attention(attn_audit):
    attn_audit(attention, device="cpu", requires="non-empty", skip="batch,queries", cases=150, strict=True)
