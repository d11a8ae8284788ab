"""Links bitcode lazily. Triton would parse all of the vendor's functions, and we call very few.

Each function's body is overwritten with a stub that is labelled with its offset. The stubs that turn
up in the linked module get their bodies back, until none is left. No offset or length changes: LLVM
seeks to each body, and reads only as far as its end mark.
"""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Callable, Iterator

# The word that opens a function's block, with 4 or 5 bits for each entry's kind; then its length.
_FUNCTION = re.compile(rb"\x61([\x20\x28])\0\0(....)", re.DOTALL)
_STUB_BYTES = 64


def link_lazily(bitcode: bytes, link: Callable[[str], str]) -> str:
    """The text that `link` gives for a file of this bitcode."""
    with tempfile.NamedTemporaryFile(suffix=".bc") as file:
        file.write(bitcode)
        file.flush()
        for offset, width in _bodies(bitcode):
            os.pwrite(file.fileno(), _stub(offset, width), offset)
        while True:
            text = link(file.name)
            # The labels survive: an LLVM that discards names would refuse the shim, which is text.
            stubs = re.findall(r"^anyshmem\.(\d+):", text, re.MULTILINE)
            if not stubs:
                return text
            for offset in map(int, stubs):
                os.pwrite(file.fileno(), bitcode[offset : offset + _STUB_BYTES], offset)


def _bodies(bitcode: bytes) -> Iterator[tuple[int, int]]:
    """The offset of each body with room for a stub, and its bits for a kind. They lie end to end."""
    at = 0
    while block := _FUNCTION.search(bitcode, at):
        end = block.end() + 4 * int.from_bytes(block[2], "little")
        is_chained = block.start() % 4 == 0 and _FUNCTION.match(bitcode, end)
        if is_chained and end - block.end() >= _STUB_BYTES:
            yield block.end(), block[1][0] >> 3
        at = end if is_chained else block.end()


def _stub(offset: int, width: int) -> bytes:
    """`anyshmem.OFFSET: unreachable`, in LLVM's bitstream format."""

    def bits(value: int, count: int) -> str:
        return f"{value:0{count}b}"[::-1]

    def record(code: int, *operands: int) -> str:
        # Every number is written as two chunks of 6 bits, of which the first says that one follows.
        numbers = (code, len(operands), *operands)
        return bits(3, width) + "".join(bits(32 | n % 32, 6) + bits(n // 32, 6) for n in numbers)

    def aligned(text: str) -> str:
        return text + "0" * (-len(text) % 32)

    one_block, unreachable, end = record(1, 1), record(15), bits(0, width)
    label = aligned(record(2, 0, *b"anyshmem.%d" % offset) + end)
    open_symbols = bits(1, width) + bits(14, 8) + bits(width, 4)
    body = (
        aligned(one_block + unreachable + open_symbols) + bits(len(label) // 32, 32) + label + end
    )
    return int(body[::-1], 2).to_bytes(_STUB_BYTES, "little")
