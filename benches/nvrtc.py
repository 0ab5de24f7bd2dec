"""Compile a folder of NAME.PRECISION.cu with NVRTC, which needs no GPU."""

import argparse
import ctypes
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

TARGETS = {"f32": ["sm_75"], "tf32": ["sm_80", "sm_90a"], "bf16": ["sm_80", "sm_90a"]}


def complaint(nvrtc: ctypes.CDLL, toolkit: Path, source: Path, target: str) -> str:
    """The compiler's log if it refuses the source."""
    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.read_bytes(), b"kernel", 0, None, None)
    options = [f"--gpu-architecture={target}".encode(), f"-I{toolkit}/include".encode()]
    if not nvrtc.nvrtcCompileProgram(program, 2, (ctypes.c_char_p * 2)(*options)):
        return ""
    nvrtc.nvrtcGetProgramLogSize(program, ctypes.byref(size))
    log = ctypes.create_string_buffer(size.value)
    nvrtc.nvrtcGetProgramLog(program, log)
    return f"{source.name} for {target}:\n{log.value.decode()}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("toolkit", type=Path, help="holds lib and include")
    parser.add_argument("sources", type=Path)
    args = parser.parse_args()
    # NVRTC opens this by its bare name.
    ctypes.CDLL(str(next(args.toolkit.glob("lib/libnvrtc-builtins.so.*"))))
    nvrtc = ctypes.CDLL(str(next(args.toolkit.glob("lib/libnvrtc.so.*"))))
    jobs = [
        (source, target)
        for precision, targets in TARGETS.items()
        for source in sorted(args.sources.glob(f"*.{precision}.cu"))
        for target in targets
    ]
    with ThreadPoolExecutor(2) as pool:
        logs = [
            log for log in pool.map(lambda job: complaint(nvrtc, args.toolkit, *job), jobs) if log
        ]
    print(*logs, f"{len(jobs) - len(logs)} of {len(jobs)} compilations succeeded", sep="\n")
    sys.exit(bool(logs) or not jobs)


if __name__ == "__main__":
    main()
