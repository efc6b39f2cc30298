"""A benchmark's results, and their table and chart."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tpu_mm.cli.table import print_table

# How the printed report words each of a result's details. The others are only in the JSON.
DETAIL_PHRASES = {
    "share_of_matrix_rate": "the encoder runs at {:.0%} of the best matrix rate",
    "share_of_bandwidth": "the weights are read at {:.0%} of the best bandwidth",
    "host_seconds_per_step": "the host takes {:.4f} s a step",
    "device_idle_share": "the device waits for it at most {:.1%} of the time",
    "decoder_padding_share": "{:.1%} of the decoder's rows are padding",
    "encoder_padding_share": "{:.1%} of the encoder's",
}
FASTER_COLOR = "#2a6fb0"
SLOWER_COLOR = "#9aa5b1"


@dataclass(frozen=True)
class WorkloadResult:
    """One line of the report. The fields' names are the keys of --json."""

    workload: str
    seconds: float
    peer: str  # what the engine is compared with
    peer_seconds: float
    details: dict[str, float] = field(default_factory=dict)

    @property
    def speed_ratio(self) -> float:
        return self.peer_seconds / self.seconds


def print_report(report: dict[str, Any]) -> None:
    print_table([_result_row(result) for result in report["results"]])
    if limits := report["limits"]:
        print()
        print_table([_limits_row(limits, library) for library in limits["flops_per_second"]])
    print()
    for result in report["results"]:
        details = result["details"]
        phrases = [DETAIL_PHRASES[name].format(value) for name, value in details.items() if name in DETAIL_PHRASES]
        if phrases:
            print(f"{result['workload']}: {'; '.join(phrases)}")
    print(", ".join(f"{name} {report[name]}" for name in ("model", "target", "cpu", "threads")))


def _result_row(result: dict[str, Any]) -> dict[str, str]:
    return {
        "workload": result["workload"],
        "tpu-mm, s": f"{result['seconds']:.3f}",
        "peer": result["peer"],
        "peer, s": f"{result['peer_seconds']:.3f}",
        "speed ratio": f"{result['speed_ratio']:.2f}x",
    }


def _limits_row(limits: dict[str, Any], library: str) -> dict[str, str]:
    return {
        "library": library,
        "GFLOP/s": f"{limits['flops_per_second'][library] / 1e9:.0f}",
        "GB/s": f"{limits['bytes_per_second'][library] / 1e9:.1f}",
    }


def draw_chart(report: dict[str, Any], path: Path) -> None:
    """Writes an SVG file with one bar for each result's speed ratio."""
    import matplotlib  # an optional extra
    from matplotlib.figure import Figure

    results = report["results"][::-1]  # the bars are drawn from the bottom up
    ratios = [result["speed_ratio"] for result in results]
    labels = [f"{result['workload']}\nagainst {result['peer']}" for result in results]
    colors = [FASTER_COLOR if ratio >= 1 else SLOWER_COLOR for ratio in ratios]

    figure = Figure(figsize=(8, 1.5 + 0.5 * len(results)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(labels, ratios, color=colors)
    axes.bar_label(bars, fmt="%.2fx", padding=7, backgroundcolor="white")
    axes.axvline(1, color="#444444", linewidth=1, linestyle="--", zorder=0)
    axes.set(xlabel="the peer's time over tpu-mm's; above 1, tpu-mm is faster", xlim=(0, 1.15 * max(1, *ratios)))
    axes.tick_params(axis="y", length=0, labelsize=9)
    axes.spines[["top", "right"]].set_visible(False)
    machine = f"{report['threads']} threads of {report['cpu']}"
    title = f"{Path(report['model']).name} in {report['options']['dtype']}, on {report['target']}\n{machine}"
    figure.suptitle(title, fontsize=10, parse_math=False)
    # With a fixed salt and no date, the same report gives the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "tpu-mm"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
