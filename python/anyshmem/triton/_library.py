"""Makes the library that kernels link: a shim, and the part of the vendor's bitcode that it calls.

Triton reads all of a library for each kernel, and NVSHMEM's takes many seconds. The pruned one is made
once, by Triton's own LLVM, and kept in Triton's cache.
"""

from __future__ import annotations

import functools
import hashlib
import re
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import triton
from triton._C.libtriton import ir, llvm
from triton.runtime.cache import get_cache_manager

from .. import _mapped, _native
from .._native import ShmemError
from ._bitcode import link_lazily

# Triton for AMD links only the libraries whose names occur in a symbol that the kernel calls.
NAME = "anyshmem"

# The file's name in a job where NVSHMEM would add to a signal over a link that has no atomics.
WITHOUT_ADDS = "nvshmem_without_adds.ll"

# The transports of NVSHMEM in which a GPU drives the network card itself.
_GPU_TRANSPORTS = ("ibgda", "gpunetio")

_WORKING_PAIRS = {
    "nvshmem": "Triton 3.9 works with NVSHMEM 3.4.5 and 3.9.1, and Triton 3.6 with NVSHMEM 3.4.5",
    "rocshmem": "Triton 3.8 reads that of LLVM 23, which ROCm 7.14 and 10.0 use",
}


class Library(NamedTuple):
    path: str
    has_gpu_transport: bool = False

    def add_to(self, options: dict[str, Any]) -> None:
        """Adds what a kernel needs to Triton's options for compiling it."""
        theirs = dict(options.get("extern_libs") or ())
        options["extern_libs"] = (*theirs.items(), (NAME, self.path))
        # By default ptxas optimises a kernel and all that it calls as one, which with such a
        # transport takes five times as long. It refuses this option beside most -O levels.
        knobs = triton.knobs.nvidia
        if self.has_gpu_transport and not (knobs.ptxas_options or knobs.disable_ptxas_opt):
            options.setdefault("ptx_options", "--Ofast-compile=min")


def library(arch: int | str, has_atomics: bool = True, is_all_mapped: bool = True) -> Library:
    """The one for one of Triton's architectures, such as 90 or "gfx942", in the running job."""
    if isinstance(arch, int):
        return _for_nvshmem(_pruned("nvshmem", f"sm_{arch}"), has_atomics, is_all_mapped)
    if tuple(map(int, triton.__version__.split(".")[:2])) < (3, 8):
        raise ShmemError(
            f"kernels for {arch} need Triton 3.8 or later: {triton.__version__} cannot read the "
            "bitcode of ROCm 7.14, and lets a signal overtake its data; upgrade Triton"
        )
    return Library(_store(_pruned("rocshmem", arch), "rocshmem.ll"))


def _for_nvshmem(text: str, has_atomics: bool, is_all_mapped: bool) -> Library:
    plug_ins = map(Path, _mapped.copies_of("nvshmem_transport_"))
    transports = {file.name.partition(".")[0].rpartition("_")[2] for file in plug_ins}
    linked = {name for name in _GPU_TRANSPORTS if f"{name}_device_state" in text}
    # Such a kernel would hand its transfers to a proxy thread that serves none.
    if transports == {"ibgda"} and not is_all_mapped and "ibgda" not in linked:
        raise ShmemError(
            "IBGDA is this job's only network transport, but this NVSHMEM's bitcode was built "
            "without it; set NVSHMEM_REMOTE_TRANSPORT=ibrc, or use NVSHMEM 3.9.1 with Triton 3.9"
        )
    for transport in _GPU_TRANSPORTS:
        if transport not in transports:
            text = _without(transport, text)
    # UCX has all atomics or none. The others have at least a signal's add.
    name = "nvshmem.ll" if has_atomics or transports - {"ucx"} else WITHOUT_ADDS
    # Triton tells libraries apart by their contents.
    return Library(_store(f"; {name}\n{text}", name), bool(linked & transports))


def _store(text: str, name: str) -> str:
    cache = get_cache_manager(hashlib.sha256(text.encode()).hexdigest())
    return str(cache.get_file(name) or cache.put(text, name, binary=False))


def _shims(vendor: str) -> list[Path]:
    """The first calls the second."""
    return [Path(__file__).with_name(name) for name in (f"{vendor}_guards.ll", f"{vendor}.ll")]


def _pruned(vendor: str, target: str) -> str:
    shims, bitcode, name = _shims(vendor), _native.device_bitcode(target), f"{vendor}.ll"
    contents = bitcode.read_bytes()
    key = hashlib.sha256(triton.__version__.encode())
    for part in (Path(__file__).read_bytes(), *map(Path.read_bytes, shims), contents):
        key.update(part)
    cache = get_cache_manager(key.hexdigest())
    if cached := cache.get_file(name):
        return Path(cached).read_text()
    try:
        text = link_lazily(contents, functools.partial(_link, shims))
    except ValueError as error:
        raise ShmemError(
            f"Triton {triton.__version__} cannot read {bitcode}, which may come from a newer LLVM "
            f"than its own; {_WORKING_PAIRS[vendor]}"
        ) from error
    cache.put(text, name, binary=False)
    return text


def _link(shims: list[Path], bitcode: str) -> str:
    """Links the files into a module that only declares the shims' calls."""
    calls = re.findall(
        r"^define .*(@anyshmem_device_\w+)\((.*)\)",
        "".join(map(Path.read_text, shims)),
        re.MULTILINE,
    )
    dialects, context = ir.context(), llvm.context()
    ir.load_dialects(dialects)
    with tempfile.NamedTemporaryFile("w", suffix=".mlir") as root:
        for name, parameters in calls:
            root.write(f"llvm.func {name}({', '.join(re.findall('i64', parameters))}) -> i64\n")
        root.flush()
        module = llvm.to_module(ir.parse_mlir_module(root.name, dialects), context)
    llvm.link_extern_libs(module, [*map(str, shims), bitcode])
    text = str(module)
    del module  # before its context
    # Linking has made every function internal.
    return re.sub(r"define internal (.*@anyshmem_device_)", r"define \1", text)


def _without(transport: str, text: str) -> str:
    """Makes functions read the zeros that a transport's state holds while its plug-in is not loaded.

    The optimiser then drops the transport's code, which is most of all there is. The variable
    itself stays, because NVSHMEM looks for it in each module.
    """
    state = f"@nvshmemi_{transport}_device_state_d"
    found = re.search(rf"^{state} = .*(addrspace\(\d\)) .* (%\S+ zeroinitializer.*)", text, re.M)
    if found is None:
        return text
    variables, first, functions = text.partition("\ndefine ")
    functions = re.sub(rf"{state}\b", f"{state}.idle", functions)
    zeros = f"{state}.idle = internal {found[1]} constant {found[2]}"
    return f"{variables}\n{zeros}{first}{functions}"
