"""install.py FOLDER: fetches the libraries whose attention kernels test_real_kernels.py audits.

Of vLLM and SGLang it takes the kernels' files alone, as they are. The engines around them need gigabytes of
other packages, so the few settings that those files import are stood in for.
"""

import fnmatch
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

WHOLE = ("flashinfer-python==0.6.8", "apache-tvm-ffi==0.1.10", "sageattention==1.0.6")
IN_PART = {
    "vllm==0.36.0": (
        "vllm/v1/attention/ops/triton_unified_attention.py",
        "vllm/v1/attention/ops/triton_attention_helpers.py",
    ),
    "sglang==1.0.1": (
        *(
            f"sglang/kernels/ops/attention/{name}.py"
            for name in ("decode_attention", "extend_attention", "score_mod", "dflash_block_splitkv")
        ),
        "sglang/kernels/arch/*.py",
    ),
}
STAND_INS = {
    "vllm/envs.py": "VLLM_BATCH_INVARIANT = False",
    "vllm/logger.py": "from unittest.mock import Mock as init_logger",
    "vllm/triton_utils.py": "import triton\nimport triton.language as tl",
    "vllm/platforms.py": """
import torch
class current_platform:
    fp8_dtype = lambda: torch.float8_e4m3fn
    is_rocm = is_xpu = lambda: False
    is_cuda = torch.cuda.is_available
    def is_device_capability_family(family):
        return torch.cuda.is_available() and torch.cuda.get_device_capability()[0] == family // 10
""",
    "vllm/v1/kv_cache_interface.py": """
import enum
_MODES = "NONE FP8_PER_TENSOR INT8_PER_TOKEN_HEAD FP8_PER_TOKEN_HEAD INT4_PER_TOKEN_HEAD"
KVQuantMode = enum.IntEnum("KVQuantMode", _MODES, start=0)
""",
    "sglang/kernels/spec.py": """
import types, torch
class PlatformInfo:
    detect = lambda: types.SimpleNamespace(is_cuda=torch.cuda.is_available(), is_hip=False)
""",
    "sglang/srt/environ.py": "envs = None  # Read only on ROCm.",
    "sglang/srt/utils.py": """
is_hip = is_gfx95_supported = is_gfx1250_supported = lambda: False
get_device_core_count = None
""",
}


def pip(*words):
    subprocess.run(
        [sys.executable, "-m", "pip", *words, "--quiet", "--no-deps", "--only-binary=:all:"], check=True
    )


def main(folder):
    pip("install", "--upgrade", "--target", folder, *WHOLE)
    for package, patterns in IN_PART.items():
        with tempfile.TemporaryDirectory() as downloads:
            pip("download", "--dest", downloads, package)
            with zipfile.ZipFile(next(Path(downloads).iterdir())) as wheel:
                wheel.extractall(
                    folder, [x for pattern in patterns for x in fnmatch.filter(wheel.namelist(), pattern)]
                )
    for name, source in STAND_INS.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(source + "\n")


if __name__ == "__main__":
    main(sys.argv[1])
