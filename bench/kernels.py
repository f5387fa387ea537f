"""The shipped GPU kernels beside PyTorch flash."""

import ctypes

from harness import BUILD, has_gpu, median_seconds, print_header, print_speed
from torch.nn.attention import SDPBackend, sdpa_kernel

import torch

SHAPE = (16, 8, 8192, 128)
FORWARD, BACKWARD = 0, 1


class Call:
    """The tensors of one causal bf16 call, which any shipped kernel can run."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.q, self.k, self.v, self.out, self.dout, *self.gradients = (
            torch.randn(shape, dtype=torch.bfloat16, device="cuda") for _ in range(8)
        )
        self.lse = torch.empty(shape[:3], device="cuda")
        self.workspace = torch.empty((*shape[:3], 2), device="cuda")
        self.run_causal = ctypes.CDLL(str(BUILD / "bench/libbench_kernels.so")).run_causal
        self.kernels: dict[str, ctypes.c_void_p] = {}

    def run(self, kernel: str, direction: int = FORWARD) -> None:
        if kernel not in self.kernels:
            name, _, variant = kernel.partition("+")
            entry = ctypes.CDLL(str(BUILD / f"lib/attn_check/kernels/{name}.so")).attn_check_kernel
            entry.restype = ctypes.c_void_p
            self.kernels[kernel] = ctypes.c_void_p(entry(variant.encode()))
        tensors = [self.q, self.k, self.v, self.out, self.lse, self.dout, *self.gradients, self.workspace]
        message = ctypes.create_string_buffer(256)
        if self.run_causal(
            self.kernels[kernel],
            direction,
            (ctypes.c_int64 * 4)(*self.q.shape),
            (ctypes.c_void_p * len(tensors))(*(tensor.data_ptr() for tensor in tensors)),
            ctypes.c_size_t(self.workspace.nbytes),
            message,
            ctypes.c_size_t(len(message)),
        ):
            raise RuntimeError(f"{kernel}: {message.value.decode()}")


def compare_speed(call: Call, on_hopper: bool) -> None:
    inputs = [tensor.detach().requires_grad_() for tensor in (call.q, call.k, call.v)]

    def flash() -> torch.Tensor:
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            return torch.nn.functional.scaled_dot_product_attention(*inputs, is_causal=True)

    out = flash()

    def flash_backward() -> tuple[torch.Tensor, ...]:
        return torch.autograd.grad(out, inputs, call.dout, retain_graph=True)

    peer = median_seconds(flash, 9)
    if on_hopper:
        print_speed("hopper forward", median_seconds(lambda: call.run("hopper"), 9), peer, 1.25)
        torch.testing.assert_close(call.out, out, atol=0.02, rtol=0.02)
    print_speed("cuda forward", median_seconds(lambda: call.run("cuda"), 9), peer, 0.7)
    torch.testing.assert_close(call.out, out, atol=0.02, rtol=0.02)
    ours = median_seconds(lambda: call.run("cuda", BACKWARD))
    print_speed("cuda backward", ours, median_seconds(flash_backward), 0.5)
    torch.testing.assert_close(call.gradients, list(flash_backward()), atol=0.05, rtol=0.05)


def main() -> None:
    print_header(f"Shipped kernels, bf16, causal, {SHAPE}")
    if has_gpu("shipped kernels"):
        torch.manual_seed(0)
        call = Call(SHAPE)
        on_hopper = torch.cuda.get_device_capability() == (9, 0)
        compare_speed(call, on_hopper)


if __name__ == "__main__":
    main()
