"""The back-to-back benchmark's report, on made-up times."""

from benchmarks.mhc.report import plot, report

CELL = {"hidden": 1000, "tokens": 100, "static": 1.0, "default": 2.0, "splitk": 4.0}
RESULTS = {
    "machine": {"gpu": "H100", "vllm": "0.35.0"},
    "floors": {"bytes_per_us": 4e6, "tiny_kernel_us": 1.0},
    "grid": [
        {"op": op, **CELL, "vllm": vllm}
        for op, vllm in [("pre", 2.0), ("pre_carried", 8.0), ("post", 100.0)]
    ],
}


def test_a_mean_is_geometric_and_leaves_post_out():
    text = report(RESULTS)
    assert "| slotmap, static weights: mean | 4.00 |" in text
    assert "| without the Hopper kernel: worst | 0.50 |" in text
    assert "| share of the bandwidth | 0.25 |" in text


def test_the_plot_names_the_gpu(tmp_path):
    plot(RESULTS, tmp_path / "speedup.svg")
    assert "on an H100" in (tmp_path / "speedup.svg").read_text()
