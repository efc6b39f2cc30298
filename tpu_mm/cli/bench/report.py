"""A benchmark's results, as a table and a chart."""

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tpu_mm.cli.table import print_table

if TYPE_CHECKING:
    from tpu_mm.engine.core import LLMEngine


@dataclass(frozen=True)
class WorkloadResult:
    workload: str
    seconds: float
    peer: str
    peer_seconds: float
    details: dict[str, float] = field(default_factory=dict)

    @property
    def speed_ratio(self) -> float:
        return self.peer_seconds / self.seconds


def medians(measure: Callable[[], list[float]], runs: int) -> list[float]:
    return [statistics.median(column) for column in zip(*(measure() for _ in range(runs)))]


@contextmanager
def tallied(engine: "LLMEngine", details: dict[str, float]) -> Iterator[None]:
    """Puts the engine's own account of the steps within into `details`."""

    def totals() -> tuple[float, ...]:
        return (
            *astuple(engine.step_stats),
            *astuple(engine.executor.decoder_padding),
            *astuple(engine.executor.encoder_padding),
        )

    before, start = totals(), time.monotonic()
    yield
    steps, host, _, idle, tokens, padding, rows, empty = (b - a for a, b in zip(before, totals()))
    details |= {"host_seconds_per_step": host / steps, "device_idle_share": idle / (time.monotonic() - start)}
    details |= {"decoder_padding_share": padding / tokens} | ({"encoder_padding_share": empty / rows} if rows else {})


DETAILS = {
    "share_of_matrix_rate": "the encoder runs at {:.0%} of the best matrix rate",
    "share_of_bandwidth": "the weights are read at {:.0%} of the best bandwidth",
    "host_seconds_per_step": "the host takes {:.4f} s a step",
    "device_idle_share": "the device waits for it at most {:.1%} of the time",
    "decoder_padding_share": "{:.1%} of the decoder's rows are padding",
    "encoder_padding_share": "{:.1%} of the encoder's",
}


def print_report(report: dict[str, Any]) -> None:
    print_table(
        [
            {
                "workload": result["workload"],
                "tpu-mm, s": f"{result['seconds']:.3f}",
                "peer": result["peer"],
                "peer, s": f"{result['peer_seconds']:.3f}",
                "speed ratio": f"{result['speed_ratio']:.2f}x",
            }
            for result in report["results"]
        ]
    )
    if limits := report["limits"]:
        print()
        print_table(
            [
                {
                    "library": name,
                    "GFLOP/s": f"{rate / 1e9:.0f}",
                    "GB/s": f"{limits['bytes_per_second'][name] / 1e9:.1f}",
                }
                for name, rate in limits["flops_per_second"].items()
            ]
        )
    print()
    for result in report["results"]:
        if said := [DETAILS[name].format(value) for name, value in result["details"].items() if name in DETAILS]:
            print(f"{result['workload']}: {'; '.join(said)}")
    print(", ".join(f"{name} {report[name]}" for name in ("model", "target", "cpu", "threads")))


def draw_chart(report: dict[str, Any], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    results = report["results"][::-1]
    figure = Figure(figsize=(8, 1.5 + 0.5 * len(results)), layout="constrained")
    axes = figure.subplots()
    ratios = [result["speed_ratio"] for result in results]
    labels = [f"{result['workload']}\nagainst {result['peer']}" for result in results]
    bars = axes.barh(labels, ratios, color=["#2a6fb0" if ratio >= 1 else "#9aa5b1" for ratio in ratios])
    axes.bar_label(bars, fmt="%.2fx", padding=7, backgroundcolor="white")
    axes.axvline(1, color="#444444", linewidth=1, linestyle="--", zorder=0)
    axes.set(xlabel="the peer's time over tpu-mm's; above 1, tpu-mm is faster", xlim=(0, 1.15 * max(1, *ratios)))
    axes.tick_params(axis="y", length=0, labelsize=9)
    axes.spines[["top", "right"]].set_visible(False)
    machine = f"{report['threads']} threads of {report['cpu']}"
    title = f"{Path(report['model']).name} in {report['options']['dtype']}, on {report['target']}\n{machine}"
    figure.suptitle(title, fontsize=10, parse_math=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "tpu-mm"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
