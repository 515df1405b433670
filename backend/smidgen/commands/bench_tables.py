"""The reports of `smidgen bench`, as tables."""

from typing import Any

from rich.console import Console
from rich.table import Table


def print_kernels(console: Console, report: dict[str, Any]) -> None:
    times = report["microseconds_per_block"]
    table = Table("rows", *map(str, times["smidgen"]), title="One block's four matmuls, µs")
    for name, by_rows in times.items():
        table.add_row(name, *(f"{time:.1f}" for time in by_rows.values()))
    for name in (name for name in times if not name.startswith("smidgen")):
        table.add_row(
            f"speed against {name}", *(f"{times[name][m] / ours:.2f}" for m, ours in times["smidgen"].items())
        )
    console.print(table)


def print_adapters(console: Console, report: dict[str, Any]) -> None:
    rates = report["tokens_per_second"]
    table = Table("tokens/s", *(f"batch {batch}" for batch in rates["bare base"]))
    for name, by_batch in rates.items():
        table.add_row(name, *(f"{rate:,.1f} ({rate / rates['bare base'][n]:.1%})" for n, rate in by_batch.items()))
    console.print(table)
    console.print(
        f"First token: {report['first_token_ms']:.1f} ms, and {report['first_token_from_host_cache_ms']:.1f} ms "
        "with an adapter from the host cache."
    )


def print_streams(console: Console, report: dict[str, Any]) -> None:
    table, bare = Table("", "tokens/s", "of the bare engine", "tokens a message"), report["bare engine"]
    for name, figures in report.items():
        rate = figures["tokens_per_second"]
        share = rate / bare["tokens_per_second"]
        table.add_row(name, f"{rate:,.0f}", f"{share:.1%}", f"{figures['tokens_per_message']:.2f}")
    console.print(table)


def print_first_rank(console: Console, report: dict[str, Any]) -> None:
    console.print(
        f"{report['token_ms']:.2f} ms a token, without the collectives. "
        f"Weights: {report['weight_bytes'] / 1e6:,.0f} MB, "
        f"{report['weight_bytes'] / report['even_share_bytes']:.2f} times an even share of their size on disk."
    )


def print_model(console: Console, report: dict[str, Any]) -> None:
    model = report["model"]
    console.print(f"{model['device']}, {model['dtype']}, quantization {model['quantization']}")
    console.print(
        f"Weights: {model['weight_bytes'] / 1e6:,.0f} MB, {model['weight_bytes'] / model['disk_bytes']:.2f} times "
        f"their size on disk. Memory reads at {report['read_bytes_per_second'] / 1e9:,.0f} GB/s."
    )
    names = {"engine_seconds": "engine", "cold_seconds": "server, cold", "warm_seconds": "server, warm"}
    console.print("Start-up: " + "; ".join(f"{names[key]} {time:.1f} s" for key, time in report["startup"].items()))
    table = Table("", "tokens/s", "first token, ms", "between tokens, ms", "of bandwidth")
    rows = {f"batch {batch}": figures for batch, figures in report["decode"].items()}
    if offline := report.get("offline"):
        rows[f"offline, {offline['requests']}"] = offline
    for name, figures in rows.items():
        share = f"{figures['bandwidth_share']:.0%}" if "bandwidth_share" in figures else ""
        latencies = f"{figures['first_token_ms']:,.1f}", f"{figures['inter_token_ms']:.2f}"
        table.add_row(name, f"{figures['tokens_per_second']:,.1f}", *latencies, share)
    for dtype, rate in report.get("transformers_tokens_per_second", {}).items():
        table.add_row(f"transformers, {dtype}", f"{rate:,.1f}")
    console.print(table)
