"""The arithmetic of `compare.py engine`, on made-up times."""

from engine.report import Results, markdown
from engine.rows import Measurement, Row, combine, read_csv, write_csv


def row(side, case, rows, microseconds, setting=""):
    return Row(side, case, 2, rows, setting, microseconds * 1e3, "card")


def lines(case, measured, borrowed=()):
    return markdown(Results([case], [2], [1, 16], measured, list(borrowed))).splitlines()


def test_a_time_is_the_median_batch_of_the_slowest_pe():
    output = "norm,1,fast,0,1 9 2\na library's chatter\nnorm,1,fast,1, 5 1 3.5\n"
    assert combine(output, 2) == ({Measurement("norm", 1, "fast"): 5}, [])


def test_a_time_needs_every_pe_and_a_right_result_on_each():
    output = "norm,1,,0,1\nnorm,1,,1,wrong\nnorm,16,,0,1\n"
    assert combine(output, 2) == ({}, [Measurement("norm", 1, "")])


def test_each_row_has_its_best_rival_in_its_best_setting():
    found = lines(
        "ordinary",
        [
            row("anyshmem", "ordinary", 1, 1),
            row("anyshmem", "ordinary", 16, 10),
            row("vLLM", "ordinary", 1, 9, "slow"),
            row("vLLM", "ordinary", 1, 8, "fast"),
            row("NCCL", "ordinary", 1, 8.5),
            row("vLLM", "ordinary", 16, 6),
            row("NCCL", "ordinary", 16, 5),
            row("NCCL", "symmetric", 16, 1),
        ],
    )
    assert "| Ordinary tensors, graph | 2.00x | **0.50x** at 2 PEs, 16 rows | 2 of 2 |" in found
    assert found[-3:] == [
        "| 2 PEs | 1.00 | 10.00 |",
        "| ↳ best rival | vLLM 8.00 | NCCL 5.00 |",
        "| ↳ ratio | 8.00x | **0.50x** |",
    ]


def test_against_symmetric_tensors_a_rival_may_use_any_memory_but_we_may_not():
    ours = [row("anyshmem", "ordinary", 1, 1), row("anyshmem", "symmetric", 1, 2)]
    rivals = [row("vLLM", "symmetric", 1, 4), row("FlashInfer", "ordinary", 1, 3)]
    found = lines("symmetric", ours + rivals)
    assert "| Symmetric tensors, graph | 1.50x | 1.50x at 2 PEs, 1 row | 1 of 2 |" in found
    assert "| ↳ best rival | FlashInfer 3.00 | – |" in found


def test_rows_of_another_run_are_marked(tmp_path):
    write_csv(tmp_path / "rows.csv", [row("FlashInfer", "norm", 1, 3, "one-shot")])
    found = lines("norm", [row("anyshmem", "norm", 1, 2)], read_csv(tmp_path / "rows.csv"))
    assert "**From another run, and marked †:** FlashInfer, on one card." in found
    assert "| With residual and norm, graph † | 1.50x | 1.50x at 2 PEs, 1 row | 1 of 2 |" in found
    assert "| ↳ best rival | FlashInfer † 3.00 | – |" in found
