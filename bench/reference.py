"""The reference with its allowances, beside PyTorch's fp64 math attention."""

import json
import sys
from pathlib import Path

from harness import has_gpu, median_seconds, print_header, print_row, print_speed
from torch.nn.attention import SDPBackend, sdpa_kernel

import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests" / "reference"))
from reference_bridge import BUILD, Reference  # noqa: E402

sys.path.insert(0, str(BUILD / "lib"))
from attn_check._tracing import trace  # noqa: E402

GIB = 1 << 30
Inputs = dict[str, torch.Tensor]


def normal_inputs(shape: tuple[int, ...], backward: bool, device: str = "cuda") -> Inputs:
    roles = ["q", "k", "v", "dout"][: 3 + backward]
    return {role: torch.randn(shape, dtype=torch.bfloat16, device=device) for role in roles}


def math_attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool) -> torch.Tensor:
    with sdpa_kernel(SDPBackend.MATH):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal)


def run_peer(inputs: Inputs) -> None:
    """One batch entry at a time, since the whole would not fit."""
    backward = "dout" in inputs
    for entry in range(inputs["q"].shape[0]):
        q, k, v = (inputs[role][entry : entry + 1].double().requires_grad_(backward) for role in "qkv")
        out = math_attention(q, k, v, causal=True)
        if backward:
            out.backward(inputs["dout"][entry : entry + 1].double())


def time_ours(reference: Reference, inputs: Inputs, repeats: int = 5, **options: object) -> float:
    reference.prepare(inputs, False, **options)
    return median_seconds(reference.start, repeats)


def extra_bytes(reference: Reference, inputs: Inputs, **options: object) -> int:
    """What a call takes from the driver beyond its results. The pool keeps its scratch until a wait."""
    reference.release()
    torch.cuda.synchronize()
    before = torch.cuda.mem_get_info()[0]
    reference.prepare(inputs, False, **(options or {"causal": True}))
    reference.start()
    taken = before - torch.cuda.mem_get_info()[0]
    torch.cuda.synchronize()
    q = inputs["q"]
    rows = q.numel() // q.shape[3]
    elements = rows * (inputs["v"].shape[3] + 1) + (3 * q.numel() if "dout" in inputs else 0)
    return taken - 16 * elements


def bench_training_shape(reference: Reference) -> None:
    for backward, target in [(False, 4), (True, 2)]:
        what = "reference 16,8,8192,128 " + ("with backward" if backward else "forward")
        inputs = normal_inputs((16, 8, 8192, 128), backward)
        ours = time_ours(reference, inputs, repeats=3, causal=True)
        extra = extra_bytes(reference, inputs)
        reference.release()
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
        print_speed(what, ours, median_seconds(lambda x=inputs: run_peer(x), repeats=3), target)  # type: ignore[misc]
        peer = torch.cuda.max_memory_allocated() - held
        sizes = (f"{size / GIB:.2f} GiB" for size in (extra, peer))
        print_row(what + ", extra memory", *sizes, f"{peer / extra:.0f}x", "under 1 GiB", extra < GIB)
        torch.cuda.empty_cache()


def bench_functions(reference: Reference) -> None:
    """Beside our own plain causal path."""
    length = 8192
    inputs = normal_inputs((16, 8, length, 128), backward=False)
    table = torch.randn(8, 2 * length)
    relative = json.loads(trace("score_mod", lambda score, b, h, q, k: score + table[h, q - k + length]))

    def documents(size: int) -> object:
        ids = (torch.arange(length) + torch.arange(16)[:, None]) // size
        return json.loads(trace("mask_mod", lambda b, h, q, k: (ids[b, q] == ids[b, k]) & (k <= q)))

    plain = time_ours(reference, inputs, repeats=3, causal=True)
    both = {"mask_mod": documents(2 * length), "score_mod": relative}
    print_speed(
        "mask and score functions, as many pairs seen", time_ours(reference, inputs, 3, **both), plain, 0.5
    )
    extra = extra_bytes(reference, inputs, **both)
    print_row("the same, extra memory", f"{extra / GIB:.2f} GiB", "", "", "under 1 GiB", extra < GIB)
    by_key = json.loads(trace("score_mod", lambda score, b, h, q, k: score + table[h, k]))
    print_speed(
        "a score function that runs for each pair",
        time_ours(reference, inputs, 3, causal=True, score_mod=by_key),
        plain,
        0.5,
    )
    short = time_ours(reference, inputs, 3, mask_mod=documents(512))
    print_speed("documents of 512: a sixteenth of the pairs", short, plain, 8)
    window = time_ours(reference, inputs, 3, causal=True, window_left=255)
    print_speed("the same, beside a window with as many pairs", short, window, 0.5)
    reference.release()


def bench_growth(reference: Reference) -> None:
    short, long = (
        extra_bytes(reference, normal_inputs((1, 4, length, 128), True)) for length in (32768, 131072)
    )
    sizes = (f"{size / (1 << 20):.0f} MiB" for size in (long, short))
    what = "extra memory at 1,4,131072,128 beside a quarter of the length"
    print_row(what, *sizes, f"{long / short:.1f}x", "linear", long <= 4.4 * short)
    reference.release()


def bench_paged_decode(reference: Reference) -> None:
    batch, heads, kv_heads, keys, size, page = 64, 32, 8, 8192, 128, 16
    pages = batch * keys // page
    q = torch.randn(batch, heads, 1, size, dtype=torch.bfloat16, device="cuda")
    k, v = (torch.randn(pages, page, kv_heads, size, dtype=q.dtype, device="cuda") for _ in "kv")
    table = torch.randperm(pages, device="cuda").view(batch, -1)

    def peer() -> torch.Tensor:
        # The heads of a group pose as rows, which spares PyTorch four copies of K and V.
        keys64, values64 = (x[table].flatten(1, 2).transpose(1, 2).double() for x in (k, v))
        return math_attention(
            q.view(batch, kv_heads, -1, size).double(), keys64, values64, causal=False
        ).view(q.shape)

    inputs = {"q": q, "k": k.transpose(1, 2), "v": v.transpose(1, 2)}
    paging = {
        "page_size": page,
        "pages": pages,
        "block_table": table.flatten().tolist(),
        "seqused_k": [keys] * batch,
    }
    ours = time_ours(reference, inputs, kv_len=keys, **paging)
    torch.testing.assert_close(reference.fetch("out", q.shape).value, peer(), rtol=0, atol=1e-12)
    print_speed("reference, paged decode", ours, median_seconds(peer), 4)


def bench_latent(reference: Reference, what: str, table: torch.Tensor, pages: int, page: int) -> float:
    """128 heads of one query for each row of `table`. Returns our seconds."""
    size, latent = 576, 512
    batch, keys = len(table), table.shape[1] * page
    q = torch.randn(batch, 128, 1, size, dtype=torch.bfloat16, device="cuda")
    cache = torch.randn(pages, 1, page, size, dtype=q.dtype, device="cuda")

    def peer() -> torch.Tensor:
        # The heads pose as rows, and V is a view of the gathered K.
        rows = cache[table].view(batch, 1, keys, size).double()
        return math_attention(q.transpose(1, 2).double(), rows, rows[..., :latent], False).transpose(1, 2)

    inputs = {"q": q, "k": cache, "v": cache[..., :latent]}
    options = {"kv_len": keys, "latent": latent, "page_size": page, "pages": pages}
    paging = options | {"block_table": table.flatten().tolist(), "seqused_k": [keys] * batch}
    ours = time_ours(reference, inputs, **paging)  # type: ignore[arg-type]
    torch.testing.assert_close(
        reference.fetch("out", (batch, 128, 1, latent)).value, peer(), rtol=0, atol=1e-12
    )
    print_speed(what, ours, median_seconds(peer), 4)
    extra = extra_bytes(reference, inputs, **paging)
    print_row("the same, extra memory", f"{extra / GIB:.2f} GiB", "", "", "under 1 GiB", extra < GIB)
    return ours


def bench_latent_decode(reference: Reference) -> None:
    pages = 64 * 8192 // 64
    bench_latent(
        reference, "latent paged decode", torch.randperm(pages, device="cuda").view(64, -1), pages, 64
    )


def bench_top_k(reference: Reference) -> None:
    """64 tokens, each with a list of its own."""

    def seconds(lanes: int, slots: int) -> float:
        lists = torch.rand(64, slots, device="cuda").topk(lanes).indices
        return bench_latent(reference, f"top-{lanes} of {slots} keys", lists, slots, 1)

    usual, short_cache, long_lists = seconds(2048, 131072), seconds(2048, 8192), seconds(8192, 131072)
    ratios = f"{usual / short_cache:.2f}x and {long_lists / usual:.2f}x"
    met = usual < 1.25 * short_cache
    print_row("the cost of 16 times the cache, and of 4 times k", ratios, "", "", "follows k", met)


def bench_small(reference: Reference) -> None:
    inputs = normal_inputs((2, 4, 200, 64), backward=True)
    ours, peer = (
        time_ours(reference, inputs, repeats=50, causal=True),
        median_seconds(lambda: run_peer(inputs)),
    )
    times = (f"{seconds * 1e3:.3g} ms" for seconds in (ours, peer))
    print_row("reference 2,4,200,64 with backward", *times, f"{peer / ours:.2f}x", "under 1 ms", ours < 1e-3)


def main() -> None:
    print_header("Reference")
    inputs = normal_inputs((1, 8, 2048, 128), backward=False, device="cpu")
    ours = time_ours(Reference("cpu"), inputs, causal=True)
    print_speed("CPU reference 1,8,2048,128", ours, median_seconds(lambda: run_peer(inputs)), 1)
    if has_gpu("GPU reference"):
        reference = Reference("cuda")
        training = (bench_small, bench_training_shape, bench_functions, bench_growth)
        for bench in (*training, bench_paged_decode, bench_latent_decode, bench_top_k):
            bench(reference)


if __name__ == "__main__":
    main()
