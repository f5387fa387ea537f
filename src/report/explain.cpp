#include "report/explain.hpp"

namespace attn {

Explanation explanation_of(Code code) {
  switch (code) {
    case Code::non_finite_input:
      return {"NaN or Inf was already in an input",
              "A live element of Q, K, V, dO or the bias is NaN or Inf, so the kernel cannot give a "
              "finite answer. -inf in a bias, and anything in an unused cache slot, does not count.",
              "Look at what produced the tensor: a projection, a norm, a rotary embedding or the loss "
              "scale. The finding gives the first position and the rows and heads that are hit. In a "
              "training run, `attn-check capture` finds the first call that receives such a value."};
    case Code::non_finite_output:
      return {"finite inputs gave NaN or Inf",
              "The inputs are finite and so is the fp64 reference, but a result is not.",
              "Usual causes: -inf minus -inf in a row or tile with no visible key; a division by a row "
              "sum of zero; exp() of a padding key's score when the real logits are very low; a row "
              "maximum taken before a negative scale; a partial sum beyond the range of fp16."};
    case Code::mismatch:
      return {"a result is further from the reference than rounding allows",
              "Every element has an allowance, computed from the dtype and the data. This result is "
              "beyond it, so rounding does not explain the error.",
              "Read the `cause` line first: it is given only when the result fits other semantics within "
              "the allowance, and may mean that a flag such as --causal, --scale or --layout is all that "
              "is missing. Otherwise use the map: errors in the last rows point at a partial tile, in "
              "whole heads at strides or head mapping, and everywhere at the scale."};
    case Code::wrong_mask:
      return {"a query sees the wrong keys",
              "Inputs that mark each key made the kernel show which keys every query used, and they are "
              "not those that the options ask for. The comparison is exact.",
              "Extra or missing keys along the diagonal mean an off-by-one in the causal edge or the "
              "window. A shifted diagonal means the other alignment (--align). A missing block means that "
              "a tile is skipped too eagerly."};
    case Code::out_of_bounds:
      return {"memory outside a tensor was read or written",
              "The kernel faulted on unmapped space that lay against a tensor, changed the bytes beside "
              "one, or was caught by memcheck.",
              "Check the predicates of the last partial tile, in rows and in columns, and prefetches of "
              "the tile after the last. A read whose value is thrown away is still a fault: it crashes "
              "once the tensor ends at the edge of a mapping. `attn-check sanitize` names the source line "
              "if the kernel was built with -lineinfo."};
    case Code::misaligned:
      return {"an access assumes more alignment than the tensor has",
              "The kernel accepted a tensor whose address or strides are not a multiple of its vector "
              "width, and then faulted or gave a wrong result.",
              "Check the base pointer and every stride of every tensor, dO included, before choosing a "
              "vector or TMA path; refuse or copy otherwise. If the limit is intended, declare it with "
              "--requires align=N."};
    case Code::index_overflow:
      return {"an offset does not fit in 32 bits",
              "The call is right with small strides, and faults or goes wrong when an offset passes 2^31 "
              "or 2^32.",
              "Widen to 64 bits before multiplying: int64_t(batch) * stride, not int64_t(batch * stride). "
              "In Triton, convert the program id with .to(tl.int64). Page numbers times the page stride, "
              "and offsets into the kernel's own scratch, overflow too."};
    case Code::unwritten_output:
      return {"part of a result was never written",
              "Elements of a result still hold what they were filled with before the call.",
              "Look for early exits that skip the store: rows with no visible key, empty sequences, keys "
              "that no query sees, a grid that rounds down. Fresh memory often holds zeros, which hides "
              "this in tests."};
    case Code::stale_read:
      return {"a result depends on memory that must not matter",
              "The result changed with the contents of the workspace, the output buffer, shared memory, "
              "padding or unused cache slots; or initcheck saw a read of memory that nothing had written.",
              "Clear accumulators before adding to them. Select zero for masked elements rather than "
              "multiplying by zero, since 0 * NaN is NaN."};
    case Code::input_modified:
      return {"the kernel wrote to an input",
              "An input differed after the call, or the kernel faulted on writing to a read-only one.",
              "Look for scaling done in place, an input used as scratch, or swapped pointers. Autograd "
              "keeps Q, K and V for the backward pass, so this also spoils gradients."};
    case Code::invalid_output:
      return {"what the kernel returned is not a usable tensor",
              "A returned tensor has the wrong shape, dtype or device, or points at memory that is not "
              "mapped. Whatever reads it next would get the blame.",
              "Look for a view of a buffer that was freed, a padded head size that was not cut back, or "
              "strides taken from another tensor. If only the axes are in another order, pass --layout."};
    case Code::layout_dependent:
      return {"the same values in another layout give another result",
              "The kernel is right on contiguous tensors, accepts other strides, and is wrong on them.",
              "Use each tensor's own strides: K need not be laid out as Q is, nor dO as the output. A "
              "stride may be 0. If contiguous tensors are required, refuse others, or declare it with "
              "--requires contiguous."};
    case Code::race:
      return {
          "identical calls give different results, beyond rounding",
          "Reruns on the same inputs differed and at least one was beyond its allowance, or racecheck "
          "saw unordered accesses to shared memory.",
          "Look for a missing barrier, a missing wait for an asynchronous copy or matrix multiply, or "
          "a pipeline stage released while it is still being read. A period in the rows that are hit "
          "points at a warp or a tile. If a warp had to be held up, what it does after that line is not "
          "ordered with what the other warps or blocks do meanwhile. `attn-check sweep` measures the rate, "
          "and so shows whether a fix worked."};
    case Code::unrepeatable:
      return {
          "a call failed once, and not again",
          "The failure was seen, but the same call did not fail in a fresh process, in reruns, or after "
          "the calls that had come before it. A timeout that does not repeat is only a warning, since a "
          "busy machine can cause it.",
          "A rare race, state that outlives a call, or a faulty card can each do this. `attn-check sweep` "
          "on the case file, with many --repeats, looks for it for longer."};
    case Code::stream_order:
      return {"work is not ordered on the caller's stream",
              "The result is wrong when the inputs arrive late on a side stream, or when a recorded graph "
              "is replayed on new inputs.",
              "Put every launch, memset and copy on the stream that the caller passes. In a PyTorch "
              "extension that is at::cuda::getCurrentCUDAStream()."};
    case Code::history_dependent:
      return {"a call's result depends on earlier calls",
              "The call is right in a fresh process and wrong after another call, or it changed an "
              "earlier call's result.",
              "Look for a cache of plans or descriptors whose key leaves out a stride, a size, an option "
              "or a pointer, for counters that are not reset, and for an output buffer that is reused."};
    case Code::bad_dropout:
      return {"the dropout mask is not what was asked for",
              "The mask read out of the kernel has the wrong rate, repeats across heads, batches or "
              "seeds, does not repeat for one seed, or differs between the forward and the backward pass.",
              "Make the random counter a function of batch, head, row and key, and not of the tiling, so "
              "that both passes draw the same mask. Scale what is kept by 1 / (1 - p)."};
    case Code::launch_failed:
      return {"the kernel accepted a case and CUDA refused it",
              "A launch or another CUDA call failed on a case within the kernel's declared limits.",
              "A grid holds at most 65,535 blocks along y and z, and may not be empty. More than 48 KiB "
              "of shared memory must be asked for with cudaFuncSetAttribute. Refuse the cases that the "
              "kernel cannot run."};
    case Code::hang:
      return {"the call did not finish",
              "The kernel was still running at the timeout, and again at three times the timeout in a fresh "
              "process.",
              "Look for a barrier that only some threads reach, or a producer and a consumer that count "
              "tiles differently on short or empty sequences. If the call is only slow, or compiles for a "
              "long time, raise --timeout."};
    case Code::crash:
      return {"the kernel ended its process or lost the GPU context",
              "The call ended with a signal, an exit, a device assertion or a fault that no other code "
              "describes.",
              "Run the replay command, then `attn-check sanitize` for the source line of a device fault, "
              "or a debugger for a host one."};
    case Code::exception:
      return {"the kernel raises an exception by accident",
              "A plain self-attention call, or a backward pass, ended in an exception from inside a "
              "framework's operation or from autograd. An assert or raise of the kernel's own is a refusal "
              "instead.",
              "Read the traceback: usual causes are a shape that fits only whole tiles, a saved tensor that "
              "is changed in place, and gradients that are not summed over a group of heads. If the limit "
              "is intended, assert it, or declare it with --requires."};
    case Code::nan_swallowed:
      return {"a NaN in an input did not reach the result",
              "A NaN was planted in a live input, and results that depend on it came back finite. Such a "
              "kernel hides a diverging run, and keeps a loss scaler from seeing an overflow.",
              "fmaxf() drops a NaN, and a guard such as `sum > 0 ? x / sum : 0` or `sum != sum` turns it "
              "into a number. Test for an empty row with `sum == 0` alone."};
    case Code::refused:
      return {"an ordinary case was refused",
              "A refusal is no defect by itself. It is reported because --no-refusals was given.",
              "Support the case, or state the limit with --requires or the problem flags so that it is "
              "not tried."};
    case Code::barrier_error:
      return {"a barrier is used wrongly",
              "synccheck saw a barrier that only some of its threads reach, a warp mask that leaves out a "
              "thread which takes part, or a like misuse of an asynchronous barrier.",
              "Move the barrier out of the branch, and keep threads without work in the loop instead of "
              "returning early."};
    case Code::program_failed:
      return {"the program under watch failed",
              "The program given to `capture` or `sanitize` ended with a signal or an exit code other "
              "than 0. The JSON report holds it as `program_exit`.",
              "Read the program's own output, and any other finding: after a device fault every later "
              "CUDA call fails too."};
    case Code::suspect:
      return {"a result may be wrong",
              "The error is beyond what independent rounding errors give, and within the worst case. "
              "Correct kernels get there on correlated inputs, and the saved tensors alone cannot settle "
              "it. `sanitize` also gives this code to the sanitizer's warnings, and `check` to NaN or Inf in "
              "a saved tensor whose name it does not know. `sweep` and `audit` give it to a kernel that goes "
              "wrong or does not end under the patches for delays, which a race or the patches may cause.",
              "Run `check` again with --kernel, which replays the call on inputs that decide the "
              "question."};
    case Code::low_precision:
      return {"a known shortcut costs accuracy",
              "The error is beyond the allowance, and fits a shortcut that the finding names: Q scaled in "
              "16 bits, 16-bit accumulation, TF32, or truncation in place of rounding.",
              "If the trade is intended, accept the finding with --baseline. Otherwise scale the scores "
              "and accumulate in fp32, and round to nearest."};
    case Code::nondeterministic:
      return {"identical calls differ, within rounding",
              "Reruns gave different bits, and every one was within its allowance. This is no race.",
              "It usually comes from atomic additions in a varying order, as in dQ of most flash kernels. "
              "Where runs must repeat exactly, reduce in a fixed order, and use --strict to keep it so."};
    case Code::batch_variant:
      return {"a sequence's bits depend on the rest of the batch",
              "One sequence gave different bits alone and beside others, both within the allowance.",
              "The tile size or the number of key splits is probably chosen from the batch size. Where "
              "sampling and training must agree exactly, choose them from the sequence alone."};
    case Code::query_variant:
      return {"a row's bits depend on the number of queries",
              "One row, with the same keys, gave different bits in decoding and in a prefill.",
              "Few queries probably take another kernel, tile size or number of key splits. Where a model "
              "is trained on its own samples, sum each row's keys in one order on every path."};
    case Code::missing_gradient:
      return {"an input that models learn gets no gradient",
              "The bias or a head's extra logit required a gradient, and the backward pass gave it none.",
              "Training with this kernel leaves that parameter as it is, without an error. Return its "
              "gradient, or raise an error when it requires one."};
    case Code::masked_nan:
      return {"NaN or Inf in a masked slot reaches the result",
              "Finite junk in masked slots of K or V does no harm, but NaN or Inf there does, since 0 * "
              "NaN is NaN. Several widely used kernels behave so.",
              "Clear the cache when it is allocated, or make the kernel load zeros for masked rows of V."};
    case Code::inputs_differ:
      return {"the backward pass got other inputs than the forward pass",
              "A tensor in the backward dump differs from the one in the forward dump.",
              "The dumps may be from different calls: the backward pass visits layers in reverse. If they "
              "are from one call, something changed the tensor in between; `attn-check diff` shows where."};
    case Code::leak:
      return {"device memory was never freed",
              "memcheck, run with leak checking, saw an allocation that was still there when the context "
              "ended.",
              "The finding names where it was allocated. Caches and workspaces that live as long as the "
              "process show here too, and can be accepted with --baseline."};
    case Code::scaled_overflow:
      return {"an fp16 gradient overflowed",
              "A gradient is not finite because its true value is beyond the range of fp16. With loss "
              "scaling this is expected now and then: the scaler skips the step and lowers its scale.",
              "Nothing is wrong with the kernel. If it happens at every step, look at the size of dO, or "
              "use bf16."};
  }
  return {};
}

}  // namespace attn
