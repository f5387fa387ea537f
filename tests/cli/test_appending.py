"""A saved call that appends to its cache."""

import pytest

import torch

OLD, NEW = [3, 14], 2
TABLE = torch.tensor([[2, 0, 4], [5, 1, 3]], dtype=torch.int32)
SLOTS = torch.tensor([2 * 7 + 3, 2 * 7 + 4, 3 * 7, 3 * 7 + 1])


@pytest.fixture
def appending(randn, attention):
    """As flash_attn_with_kvcache takes it, on pages of 7 keys. The slots of the new rows hold NaN."""
    call = {"q": randn(2, NEW, 6, 16), "block_table": TABLE, "cache_seqlens": torch.tensor(OLD)}
    for name in "kv":
        call[name], after = randn(2, NEW, 3, 16), randn(6, 7, 3, 16)
        after.flatten(0, 1)[SLOTS] = call[name].flatten(0, 1)
        call[f"{name}_cache_after"], call[f"{name}_cache"] = after, after.clone()
        call[f"{name}_cache"].flatten(0, 1)[SLOTS] = torch.nan
    rows = []
    for q, pages, old in zip(call["q"], TABLE, OLD, strict=True):
        k, v = (call[f"{name}_cache_after"][pages].flatten(0, 1)[: old + NEW] for name in "kv")
        rows.append(attention(*(x.transpose(0, 1) for x in (q, k, v))).transpose(0, 1))
    return call | {"out": torch.stack(rows)}


def renamed(call, **names):
    return {names.get(name, name): value for name, value in call.items()}


def test_a_right_call_passes_under_each_naming(appending, save, report):
    counted = renamed(appending, cache_seqlens="seq_lens") | {"seq_lens": torch.tensor(OLD) + NEW}
    widened = {name: x.float() if x.is_floating_point() else x for name, x in appending.items()}
    for call in (
        appending,
        renamed(appending, k="k_new", v="v_new"),
        counted | {"slot_mapping": SLOTS},
        widened,
    ):
        result = report(0, "check", save(call))
        assert result["coverage"]["forward"]["judged"] == 1 and "not checked" not in str(result["assumed"])


def test_the_kernel_gets_the_call_and_appends(appending, save, report):
    assert not report(0, "check", save(appending), "--kernel", "cpu")["findings"]
    (finding,) = report(1, "check", save(appending), "--kernel", "cpu+append-keys-only")["findings"]
    assert "the new rows of v are missing" in finding["message"]


def test_a_dense_cache(randn, attention, save, report):
    q, k, v, k_cache, v_cache = *(randn(1, 2, 1, 16) for _ in range(3)), *randn(2, 1, 2, 9, 16)
    out = attention(q, torch.cat([k_cache[:, :, :4], k], 2), torch.cat([v_cache[:, :, :4], v], 2))
    call = dict(q=q, k=k, v=v, k_cache=k_cache, v_cache=v_cache, cache_seqlens=4, out=out)
    assert "what the call wrote to k is not checked" in str(report(0, "check", save(call))["assumed"])


@pytest.mark.parametrize(
    ("slot", "words", "note"),
    [
        ((3, 1), "v after the call has missing or wrong new rows", "1 row, first in page 3, head 2, row 1"),
        ((3, 2), "v after the call has changed in other slots", "1 row, first in page 3, head 2, row 2"),
    ],
)
def test_a_wrong_slot_is_found(appending, save, finding, slot, words, note):
    appending["v_cache_after"][slot][2, 5] += 1
    found = finding(1, "check", save(appending))
    assert found["code"] == "input-modified" and words in found["message"] and note in str(found["notes"])


def test_attention_to_the_old_rows_alone_is_a_mismatch(appending, save, finding):
    appending["k"] = appending["k"] * 2
    del appending["k_cache_after"]
    assert finding(1, "check", save(appending), "--layout", "bshd")["code"] == "mismatch"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda call: {"cache_seqlens": torch.tensor([3, 20])}, "seqused_k[1] is 22"),
        (lambda call: {"cache_seqlens": torch.tensor([-1, 14])}, "cache_seqlens[0] is -1"),
        (lambda call: {"slot_mapping": SLOTS + torch.tensor([0, 0, 99, 0])}, "slot_mapping[2] is 120"),
        (lambda call: {"v": call["v"][:, :1]}, "v has shape (2, 1, 3, 16)"),
        (lambda call: {"k_cache_after": call["k_cache"][1:]}, "k_cache_after has shape (5, 7, 3, 16)"),
        (lambda call: {"v": None}, "but no v_new"),
        (lambda call: {"block_table": TABLE.where(TABLE != 2, 3)}, "a page that is written belongs to one"),
    ],
)
def test_bad_input(appending, save, refusal, change, cause):
    message = refusal("check", save(appending | change(appending)), "--layout", "bshd")
    assert "call.pt" in message and cause in message


def test_new_rows_that_the_kernel_converts_are_no_pass(appending, save, report):
    narrow = {name: x.to(torch.float8_e4m3fn) for name, x in appending.items() if "_cache" in name}
    assert "is not modelled" in str(report(3, "check", save(appending | narrow)))
