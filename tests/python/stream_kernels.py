"""Attention that does some of its work on another stream. Each call takes the next of PyTorch's pool."""

import torch


def attend(q, k, v):
    scores = q.float() @ k.float().mT * q.shape[-1] ** -0.5
    return (scores.softmax(-1) @ v.float()).to(q.dtype)


def beside(work, waits):
    current, other = torch.cuda.current_stream(), torch.cuda.Stream()
    if waits:
        other.wait_stream(current)
    with torch.cuda.stream(other):
        result = work()
    current.wait_stream(other)
    return result


def computes_too_soon(q, k, v):
    return beside(lambda: attend(q, k, v), waits=False)


def copies_too_soon(q, k, v):
    return attend(q, beside(k.clone, waits=False), v)


def copies_in_time(q, k, v):
    return attend(q, beside(k.clone, waits=True), v)
