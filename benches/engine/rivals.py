"""Fetches the rivals' sources into a folder, and builds their programs there. Neither needs a GPU."""

import hashlib
import io
import lzma
import shutil
import struct
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

from .cases import BATCHES, EXPERTS, ROW_LENGTH, TOP_K

SIDES = Path(__file__).resolve().parent / "sides"
FLASHINFER_WHEEL = "flashinfer-python==0.7.8"
NCCL_WHEEL = "nvidia-nccl-cu13==2.32.7"
HEADERS = "headers.tar.xz"
NCCL = "libnccl.so.2"

# FlashInfer's own flags for these kernels.
NVCC_FLAGS = [
    *("-std=c++17", "-O3", "-w", "-use_fast_math", "-DNDEBUG", "--expt-relaxed-constexpr"),
    *(f"-DFLASHINFER_ENABLE_{kind}" for kind in ("BF16", "FP8_E4M3", "FP8_E8M0", "FP4_E2M1")),
    *("-DENABLE_BF16", "-gencode=arch=compute_90a,code=sm_90a", "-Xfatbin=-compress-all"),
    *(f"-DROW_LENGTH={ROW_LENGTH}", f"-DBATCHES={BATCHES}", "-Xlinker=--strip-all"),
    *(f"-DALL_EXPERTS={EXPERTS}", f"-DEXPERTS_OF_A_TOKEN={TOP_K}"),
]
# The folders of FlashInfer's wheel that the archive merges.
SOURCE_FOLDERS = ("include/", "spdlog/include/", "csrc/nv_internal/include/", "csrc/nv_internal/")
# The exchange wants two helpers of this header, whose real text would bring in CUTLASS.
STAND_INS = {
    "tensorrt_llm/kernels/quantization.cuh": b'#include "tensorrt_llm/common/cudaUtils.h"\n'
    b"using tensorrt_llm::common::ceilDiv;\n"
}
PROGRAMS = {
    "flashinfer": ["flashinfer.cu"],
    # At 8 PEs the two-shot norm takes 74 registers, so a row needs two SMs. With 72 it fits in one.
    "flashinfer_72": ["flashinfer.cu", "-maxrregcount=72", "-DONLY_8_PES"],
    "flashinfer_moe": [
        "flashinfer_moe.cu",
        "tensorrt_llm/kernels/moe/communication/moeAlltoAllKernels.cu",
        *(f"cpp/common/{name}.cpp" for name in ("logger", "stringUtils", "tllmException")),
    ],
    "vllm": ["vllm.cu"],
    "nccl": ["nccl.cu", f"-l:{NCCL}"],
}


def program(folder: Path, name: str) -> Path:
    """Its name depends on all that it is built from, so that a stale one is never run."""
    source, *flags = PROGRAMS[name]
    digest = hashlib.sha256(repr([FLASHINFER_WHEEL, NCCL_WHEEL, NVCC_FLAGS, flags]).encode())
    for path in (SIDES / source, *sorted(SIDES.glob("*.cuh"))):
        digest.update(path.read_bytes())
    return folder / f"{name}-{digest.hexdigest()[:8]}"


def packed_nccl(folder: Path) -> Path:
    return folder / f"{NCCL}.xz"


def unpack_nccl(folder: Path, into: Path) -> None:
    with lzma.open(packed_nccl(folder)) as packed, open(into / NCCL, "wb") as library:
        shutil.copyfileobj(packed, library)


def fetch(folder: Path, with_nccl: bool) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with download(FLASHINFER_WHEEL) as wheel:
        headers = {
            name.removeprefix(prefix): wheel.read(name)
            for prefix in (f"flashinfer/data/{folder}" for folder in SOURCE_FOLDERS)
            for name in wheel.namelist()
            if name.startswith(prefix) and not name.endswith("/")
        } | STAND_INS
    if with_nccl:
        with download(NCCL_WHEEL) as wheel:
            headers["nccl.h"] = wheel.read("nvidia/nccl/include/nccl.h")
            library = bytearray(wheel.read(f"nvidia/nccl/lib/{NCCL}"))
        blank_other_gpus(library)
        packed_nccl(folder).write_bytes(lzma.compress(library, preset=1))
    else:
        packed_nccl(folder).unlink(missing_ok=True)
    with tarfile.open(folder / HEADERS, "w:xz", preset=2) as archive:
        for name, text in headers.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(text)
            archive.addfile(entry, io.BytesIO(text))


def download(requirement: str) -> zipfile.ZipFile:
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
    with tempfile.TemporaryDirectory() as folder:
        run([*pip, "--platform", "manylinux_2_27_x86_64", "--dest", folder, requirement])
        return zipfile.ZipFile(next(Path(folder).glob("*.whl")))


def blank_other_gpus(elf: bytearray) -> None:
    """Zeroes the device code for all but sm_90. No offset moves, and the file packs much smaller."""
    (table,) = struct.unpack_from("<Q", elf, 0x28)
    entry_size, count, names = struct.unpack_from("<HHH", elf, 0x3A)
    sections = [struct.unpack_from("<I20xQQ", elf, table + i * entry_size) for i in range(count)]
    for name, at, size in sections:
        name += sections[names][1]
        if b"fatbin" not in elf[name : elf.index(0, name)]:
            continue
        end = at + size
        # A fat binary is a header with this magic number, and then an image for each target.
        while (at := elf.find(b"\x50\xed\x55\xba", at, end)) >= 0:
            header, length = struct.unpack_from("<6xHQ", elf, at)
            image, at = at + header, at + header + length
            while image < at:
                header, length, target = struct.unpack_from("<4xIQ12xI", elf, image)
                image += header + length
                if target != 90:
                    elf[image - length : image] = bytes(length)


def build(folder: Path) -> None:
    """Builds, one at a time, the programs that are missing or stale."""
    nvcc = shutil.which("nvcc")
    if nvcc is None:
        sys.exit("nvcc is not on PATH; the rivals need that of CUDA 13")
    if not (folder / HEADERS).exists():
        sys.exit(f"{folder} has no {HEADERS}; run `compare.py fetch {folder}` first")
    with tempfile.TemporaryDirectory() as scratch:
        run(["tar", "--extract", "--file", str(folder / HEADERS), "--directory", scratch])
        # The nvcc of pip's wheel does not look for its libraries where the wheels put them.
        paths = [f"-I{scratch}", f"-L{scratch}", f"-L{Path(nvcc).resolve().parent.parent}/lib"]
        for name, (source, *flags) in PROGRAMS.items():
            built, linked = program(folder, name), f"{scratch}/program"
            if built.exists() or (name == "nccl" and not packed_nccl(folder).exists()):
                continue
            print(f"building {name}", file=sys.stderr)
            if name == "nccl":
                unpack_nccl(folder, Path(scratch))
            run([nvcc, *NVCC_FLAGS, *paths, str(SIDES / source), *flags, "-o", linked], scratch)
            for stale in folder.glob(f"{name}-{'[0-9a-f]' * 8}"):
                stale.unlink()
            shutil.move(linked, built)


def run(command: list[str], folder: str | None = None) -> None:
    if status := subprocess.run(command, cwd=folder).returncode:
        sys.exit(f"this failed with status {status}: {' '.join(command)}")
