"""The shared libraries of this process."""

import re
from pathlib import Path


def copies_of(stem: str) -> list[str]:
    """The paths of the mapped files whose names start with `stem`."""
    mapped = Path("/proc/self/maps").read_text(errors="replace")
    return sorted(set(re.findall(rf" (/(?:.*/)?{re.escape(stem)}[^/\n]*)$", mapped, re.MULTILINE)))
