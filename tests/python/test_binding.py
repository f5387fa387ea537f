"""Signatures as libraries have them, audited with no hint. Each correct one passes, and a fault is found."""

from pathlib import Path

import attn_check
import pytest
from attn_check import InputError
from own_kernel import errors, kernel
from test_scripts import shows_fault

QUICK = dict(device="cpu", probe="reference", cases=14, dtype="fp16")
ONE = '''
def one(q, k, v, scale=None, causal=False, left=-1, mask=None):
    """On (..., head, row, column) tensors. It is wrong with $FAULTS, from 100 keys on."""
    k, v = (x.double().repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    s = q.double() @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    ahead = torch.arange(s.shape[-1]) - torch.arange(s.shape[-2])[:, None] - (s.shape[-1] - s.shape[-2])
    s = s if mask is None else mask(s)
    s = s.masked_fill((ahead > 0) & causal | (ahead < -left) & (left >= 0), -1e300)
    seen = s.amax(-1, keepdim=True) > -1e299 if s.shape[-1] else s.sum(-1, keepdim=True) > 0
    one.lse = s.detach().logsumexp(-1).float()
    gain = 1.1 if "FAULTS" in os.environ and s.shape[-1] > 100 else 1
    return (s.masked_fill(~seen, 0).softmax(-1) * seen @ v * gain).to(q.dtype)

def t(x):
    return x.transpose(-3, -2)
'''
# The source, and the axes or convention that the report must name.
SIGNATURES = {
    "rows before heads": ("def f(q, k, v): return t(one(t(q), t(k), t(v)))", "bshd"),
    "another order for the result": ("def f(q, k, v): return t(one(q, k, v))", "bhsd,bhsd,bshd"),
    "merged heads": (
        """
        def f(q, k, v, num_heads):
            b, s, e = q.shape
            return t(one(*(t(x.view(b, x.shape[1], -1, e // num_heads)) for x in (q, k, v)))).flatten(2)
        """,
        "bse",
    ),
    "no batch": (
        """
        def f(q, k, v, causal=False, window_left=-1, sm_scale=None, return_lse=False):
            assert q.dim() == 3
            out = t(one(t(q), t(k), t(v), sm_scale, causal, window_left))
            return (out, one.lse.T * 1.4426950409) if return_lse else out
        """,
        "LSE in base 2",
    ),
    "no rows": (
        "def f(q, k, v): assert q.dim() == 3 < k.dim(); return one(q[:, :, None], t(k), t(v))[:, :, 0]",
        "bhd,bshd",
    ),
    "a leading module": (
        """
        def f(module, query, key, value, attention_mask, scaling, is_causal=None, sliding_window=None, **_):
            assert module.num_key_value_groups * key.shape[1] == query.shape[1]
            mask = None if attention_mask is None else lambda s: s + attention_mask
            return t(one(query, key, value, scaling, is_causal, (sliding_window or 0) - 1, mask)), None
        """,
        "only additive masks",
    ),
    "a boolean mask": (
        """
        def f(q, k, v, mask=None):
            return one(q, k, v, mask=None if mask is None else lambda s: s.masked_fill(mask == 0, -1e300))
        """,
        "only boolean masks",
    ),
    "slot lists": (
        """
        @torch.no_grad()
        def f(q, k_buffer, v_buffer, o, kv_indptr, kv_indices, sm_scale, k_scale, v_scale):
            for i, slots in enumerate(kv_indices.split(kv_indptr.diff().tolist()) if len(q) else ()):
                o[i] = one(q[i, :, None], t(k_buffer[slots]), t(v_buffer[slots]), sm_scale * k_scale)[:, 0]
                o[i] *= v_scale
        """,
        "bhd",
    ),
    "page lists and one cache": (
        """
        @torch.no_grad()
        def f(q, kv_cache, qo_indptr, kv_indptr, kv_indices, last_page_len, causal=False):
            out = torch.zeros_like(q)
            for i, last in enumerate(last_page_len.tolist()):
                pages = kv_cache[kv_indices[kv_indptr[i] : kv_indptr[i + 1]]]
                rows = slice(*qo_indptr[i : i + 2])
                k, v = (t(x.flatten(0, 1)[: (len(x) - 1) * x.shape[1] + last]) for x in pages.unbind(1))
                out[rows] = t(one(t(q[rows]), k, v, None, causal))
            return out
        """,
        "shd",
    ),
    "lengths beside offsets": (
        """
        @torch.no_grad()
        def f(query, key, value, workspace_buffer, seq_lens, bmm1_scale, bmm2_scale, batch_size,
              cum_seq_lens_q, cum_seq_lens_kv, out):
            for i in range(batch_size):
                rows = slice(*cum_seq_lens_q[i : i + 2])
                keys = slice(cum_seq_lens_kv[i], cum_seq_lens_kv[i] + seq_lens[i])
                out[rows] = t(one(t(query[rows]), t(key[keys]), t(value[keys]), bmm1_scale)) * bmm2_scale
        """,
        "shd",
    ),
    "an explicit adapter": (
        """
        import attn_check

        @attn_check.kernel(takes="paged causal", axes="bshd")
        def f(call):
            assert call.scratch(64).sum() == 0 and call.kv_indptr[-1] == len(call.kv_indices)
            outs = [call.q.new_empty(0, *call.q.shape[1:3], call.v.shape[3])]
            for q, pages, length in zip(call.q, call.block_table, call.seqused_k):
                used = pages[: -(-length // call.page_size)]
                k, v = (t(x[used].flatten(0, 1)[:length]) for x in (call.k, call.v))
                outs.append(t(one(t(q), k, v, call.scale, call.causal))[None])
            return torch.cat(outs)
        """,
        "bshd",
    ),
}


def with_one(source):
    name = kernel(source)
    Path("mine.py").write_text(Path("mine.py").read_text() + "\n" + ONE)
    return name


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_signature_needs_no_wrapper(name, monkeypatch, cli):
    source, words = SIGNATURES[name]
    report = attn_check.audit(with_one(source), **QUICK)
    assert report.passed and not report.findings, str(report)
    assert words in " ".join([*report.assumed, report.environment["call"]])

    monkeypatch.setenv("FAULTS", "")
    (finding,) = attn_check.audit("mine.py:f", fail_fast=True, **QUICK).findings
    assert cli(*finding.replay.split()[1:]).returncode == 1
    assert shows_fault(finding)
    monkeypatch.delenv("FAULTS")
    assert cli(*finding.replay.split()[1:]).returncode == 0


def test_a_stated_layout_or_base_is_not_tried_otherwise():
    source = """
    def f(q, k, v): return t(one(t(q), t(k), t(v)))
    def g(q, k, v): return one(q, k, v), one.lse * 1.4426950409
    """
    flags = dict(kernel=with_one(source), device="cpu", probe="reference")
    assert "--layout bshd" in attn_check.check(layout="bhsd", **flags).findings[0].cause
    assert (
        "--lse-base 2" in attn_check.check(**flags | dict(kernel="mine.py:g", lse_base="e")).findings[0].cause
    )


@pytest.mark.parametrize(
    ("body", "is_tried"),
    [("one(q, k, v)", True), ("torch.empty_like(q).copy_(one(q, k, v[..., : q.shape[3]]))", False)],
)
def test_a_head_size_for_v_is_tried_where_it_is_taken(body, is_tried):
    report = attn_check.audit(with_one(f"def f(q, k, v): return {body}"), **QUICK)
    assert not errors(report) and is_tried != any("v-dim" in line for line in report.assumed)


def test_a_mask_that_is_wrong_in_one_kind_is_no_convention():
    source = """
    def f(q, k, v, mask=None):
        masked = lambda s: s.masked_fill(~mask, -1e300) if mask.dtype == torch.bool else s + mask / 2
        return one(q, k, v, mask=None if mask is None else masked)
    """
    assert errors(attn_check.audit(with_one(source), fail_fast=True, **QUICK)) == {"mismatch"}


def test_map_names_a_parameter_and_a_failure_offers_an_adapter():
    name = with_one("def f(x, y, z, temperature, causal=False): return one(x, y, z, temperature, causal)")
    flags = dict(kernel=name, device="cpu", probe="reference", scale=0.3)
    assert attn_check.check(map={"scale": "temperature"}, **flags).passed
    with pytest.raises(
        InputError, match=r"(?s)'temperature'.*takes=\"causal\".*temperature=\.\.\., causal=call.causal"
    ):
        attn_check.check(**flags)
    with pytest.raises(InputError, match="no parameter 'heat'"):
        attn_check.check(map={"scale": "heat"}, **flags)


def test_packed_results_may_be_filled_or_made():
    source = """
    @torch.no_grad()
    def f(q, k, v, cu_seqlens_q, cu_seqlens_k, return_lse, out=None, lse=None):
        lse = torch.empty(q.shape[:2]) if lse is None else lse
        for i in range(len(cu_seqlens_q) - 1):
            rows, keys = slice(*cu_seqlens_q[i : i + 2]), slice(*cu_seqlens_k[i : i + 2])
            out[rows] = t(one(t(q[rows]), t(k[keys]), t(v[keys])))
            lse[rows] = one.lse.T
        return (out, lse) if return_lse else out
    """
    report = attn_check.check(kernel=with_one(source), device="cpu", probe="far", shape=(2, 3, 9, 16))
    assert report.passed and "lse" in str(report.coverage["tensors"]), str(report)
