"""A measured time: how it comes from the PEs' lines, and how it is kept as CSV."""

import csv
import re
import statistics
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

# case,rows,setting,PE, and then each batch's nanoseconds for one call
LINE = re.compile(r"^(\w+),(\d+),([^,\n]*),(\d+),(wrong|[\d. ]+)$", re.MULTILINE)


class Row(NamedTuple):
    side: str
    case: str
    pes: int
    rows: int
    setting: str
    ns: float
    gpu: str


class Measurement(NamedTuple):
    case: str
    rows: int
    setting: str


def combine(output: str, n_pes: int) -> tuple[dict[Measurement, float], list[Measurement]]:
    """The times that every PE vouches for, and the measurements that any PE found wrong.

    A time is that of the median batch, and a batch lasts as long as it does on the slowest PE.
    """
    reports: dict[Measurement, dict[str, str]] = defaultdict(dict)
    for case, rows, setting, pe, batches in LINE.findall(output):
        reports[Measurement(case, int(rows), setting)][pe] = batches
    times, wrong = {}, []
    for measurement, by_pe in reports.items():
        if "wrong" in by_pe.values():
            wrong.append(measurement)
        elif len(by_pe) == n_pes:
            by_batch = zip(*(map(float, batches.split()) for batches in by_pe.values()))
            times[measurement] = statistics.median(map(max, by_batch))
    return times, wrong


def write_csv(path: Path, rows: Iterable[Row]) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, lineterminator="\n").writerows([Row._fields, *rows])


def read_csv(path: Path) -> list[Row]:
    with path.open(newline="", encoding="utf-8-sig") as file:
        lines = [line for line in csv.reader(file) if line]
    if lines[:1] != [list(Row._fields)]:
        raise ValueError(f"its first line is not {','.join(Row._fields)}")
    return [
        Row(side, case, int(pes), int(rows), setting, float(ns), gpu)
        for side, case, pes, rows, setting, ns, gpu in lines[1:]
    ]
