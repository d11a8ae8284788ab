"""Finds the line of the user's program on whose behalf a library runs."""

from __future__ import annotations

import itertools
import linecache
import os
import sys
import sysconfig
from types import CodeType, FrameType

from ._native import Line

_LIBRARIES = ("anyshmem", "torch", "triton", "numpy", "_pytest", "pluggy", "typing_extensions")
_STANDARD = sysconfig.get_path("stdlib") + os.sep

# For a call that no line of the program makes.
NOWHERE = Line("", 0, None, (0, 0), None, None)

_lines: dict[tuple[object, ...], Line] = {}
_library_files: dict[str, bool] = {}


def is_installed(file: str) -> bool:
    return "-packages" + os.sep in file or file.startswith((_STANDARD, "<frozen "))


def _is_library(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    if file not in _library_files:
        module = getattr(frame.f_globals.get("__spec__"), "name", "")
        is_standard = is_installed(file) and "-packages" + os.sep not in file
        _library_files[file] = is_standard or module.partition(".")[0] in _LIBRARIES
    return _library_files[file]


def _short(file: str) -> str:
    try:
        return file.removeprefix(os.getcwd() + os.sep)
    except OSError:
        return file


def place_of(frame: FrameType) -> str | None:
    """As `anyshmem status` and traces give it. A library's frame has none."""
    if _is_library(frame):
        return None
    # A file's name need not be UTF-8.
    file = _short(frame.f_code.co_filename).encode(errors="replace").decode()
    return f"{file}:{frame.f_lineno}"


def program_line(name: str | None = None, advice: str | None = None) -> Line:
    """That of this thread's innermost frame that is the program's own."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and _is_library(frame):
        frame = frame.f_back
    if frame is None:
        return NOWHERE
    return _line(frame.f_code, frame.f_lineno, frame.f_lasti, name, advice)


def raising_line(error: BaseException) -> Line:
    """The same, among the frames that an exception has left."""
    line, step = NOWHERE, error.__traceback__
    while step is not None:
        if not _is_library(step.tb_frame):
            line = _line(step.tb_frame.f_code, step.tb_lineno, step.tb_lasti, None, None)
        step = step.tb_next
    return line


def _line(code: CodeType, number: int, offset: int, name: str | None, advice: str | None) -> Line:
    key = code.co_filename, number, offset, name, advice
    if (line := _lines.get(key)) is None:
        text = linecache.getline(code.co_filename, number)
        file = _short(code.co_filename)
        marked = _marked(code, number, offset, text)
        line = _lines[key] = Line(file, number, text.strip() or None, marked, name, advice)
    return line


def _marked(code: CodeType, number: int, offset: int, text: str) -> tuple[int, int]:
    """Where an instruction's expression is in the stripped text. Python 3.10 does not know."""
    positions = code.co_positions() if sys.version_info >= (3, 11) else ()
    first, last, start, end = next(itertools.islice(positions, offset // 2, None), [0] * 4)
    if first != number or start is None:
        return 0, 1
    encoded = text.rstrip().encode()
    before, inside = encoded[:start], encoded[start : end if last == first else None]
    return len(before.decode(errors="replace").lstrip()), len(inside.decode(errors="replace"))
