"""`smidgen bench`: its flags, and its tables."""

import argparse
import json
import logging
import tempfile
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

from smidgen.bench.shapes import FORMAT_NAMES, SHAPES, Scheme
from smidgen.commands.flags import add_config_flags, config_overrides
from smidgen.config import ModelConfig
from smidgen.engine.download import model_folder
from smidgen.errors import ConfigError

log = logging.getLogger(__name__)

BATCHES, RUNS = [1, 32], 3
KERNEL_SCHEMES = [*({"format": "gptq"} | bits for bits in ({}, {"bits": 4}, {"bits": 8})), {"format": "fp8"}]


def positive_int(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be 1 or more, not {text}")
    return int(text)


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser("bench", help="measure a model's speed", description="Measure a model's speed.")
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("model", nargs="?", help="a hub id or a folder")
    source.add_argument("--shape", choices=SHAPES, help="random weights in the shape of this Llama or Mixtral")
    parser.add_argument("--batch", type=positive_int, nargs="*", default=BATCHES, help="batch sizes (default: 1 32)")
    parser.add_argument("--offline", type=positive_int, default=0, metavar="N", help="also send N requests at once")
    parser.add_argument("--runs", type=positive_int, default=RUNS, help="report the median of this many (default: 3)")
    parser.add_argument("--server-start", action="store_true", help="time `smidgen serve`, cold and warm")
    parser.add_argument("--transformers", action="store_true", help="time transformers at batch 1 too")
    parser.add_argument("--kernels", action="store_true", help="time only a block's matmuls, beside their peers")
    parser.add_argument("--first-rank-of", type=positive_int, metavar="N", help="time only one rank's share at batch 1")
    parser.add_argument("--json", action="store_true", help="print JSON in place of tables")
    weights = parser.add_argument_group("random weights")
    weights.add_argument("--format", choices=FORMAT_NAMES, help="default: gptq")
    weights.add_argument("--bits", type=int, choices=(2, 3, 4, 8), help="default: 4")
    weights.add_argument("--group-size", type=int, choices=(32, 64, 128, -1), help="default: 128")
    weights.add_argument("--act-order", action="store_true", default=None)
    weights.add_argument("--zero-points", action="store_true", default=None)
    weights.add_argument("--lora-rank", type=positive_int, metavar="R", help="time random adapters beside the base")
    add_config_flags(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    given = {key: getattr(args, key) for key in Scheme._fields}
    scheme = {key: value for key, value in given.items() if value is not None}
    if args.model and (scheme or args.kernels):
        raise ConfigError("--kernels, --format, --bits, --group-size, --act-order and --zero-points go with --shape")
    takes = {"gptq": set(Scheme._fields), "awq": {"group_size"}, "w4a16": {"group_size"}}.get(
        args.format or "gptq", set()
    )
    if unused := sorted(scheme.keys() - takes - {"format"}):
        raise ConfigError(f"--{unused[0].replace('_', '-')} does not go with --format {args.format}")
    extras = args.offline or args.server_start or args.transformers
    workloads = args.batch != BATCHES or extras
    if args.lora_rank and (args.model or args.kernels or args.first_rank_of or extras or args.adapters):
        raise ConfigError("--lora-rank goes with --shape, and with no workload but --batch")
    if args.first_rank_of and (workloads or args.kernels or args.tensor_parallel):
        raise ConfigError("--first-rank-of goes with no other workload, and not with --tensor-parallel")
    if args.kernels and (
        {"format": "gptq"} | scheme not in KERNEL_SCHEMES or config_overrides(args) or workloads or args.runs != RUNS
    ):
        raise ConfigError("--kernels takes only --shape, --json, and one of --bits 4, --bits 8 and --format fp8")
    report = (_time_kernels if args.kernels else _time_model)(args, Scheme(**scheme))
    if args.json:
        print(json.dumps(report, indent=2))
    else:
        modes = [
            (args.kernels, _print_kernels),
            (args.first_rank_of, _print_first_rank),
            (args.lora_rank, _print_adapters),
        ]
        show = next((each for is_chosen, each in modes if is_chosen), _print_model)
        show(Console(highlight=False, markup=False), report)
    return 0


def _time_kernels(args: argparse.Namespace, scheme: Scheme) -> dict[str, Any]:
    from smidgen.bench.matmuls import time_block  # late: `smidgen serve` should not wait for torch

    return {"microseconds_per_block": time_block(SHAPES[args.shape], scheme)}


def _time_model(args: argparse.Namespace, scheme: Scheme) -> dict[str, Any]:
    from smidgen.bench.adapters import measure_adapters
    from smidgen.bench.random_checkpoint import write_random_checkpoint
    from smidgen.bench.rank_share import time_first_rank
    from smidgen.bench.report import measure

    with tempfile.TemporaryDirectory(prefix="smidgen-bench-") as folder:
        config = ModelConfig(model=args.model or folder, **config_overrides(args))
        if args.shape:
            log.info("Writing random weights to %s", folder)
            write_random_checkpoint(Path(folder), SHAPES[args.shape], scheme)
        if args.lora_rank:
            return measure_adapters(config, Path(folder), SHAPES[args.shape], args.lora_rank, args.batch, args.runs)
        if args.first_rank_of:
            return time_first_rank(config, model_folder(config), args.first_rank_of, args.runs)
        return measure(config, args.batch, args.offline, args.runs, args.server_start, args.transformers)


def _print_kernels(console: Console, report: dict[str, Any]) -> None:
    times = report["microseconds_per_block"]
    table = Table("rows", *map(str, times["smidgen"]), title="One block's four matmuls, µs")
    for name, by_rows in times.items():
        table.add_row(name, *(f"{time:.1f}" for time in by_rows.values()))
    for name in (name for name in times if not name.startswith("smidgen")):
        table.add_row(
            f"speed against {name}", *(f"{times[name][m] / ours:.2f}" for m, ours in times["smidgen"].items())
        )
    console.print(table)


def _print_adapters(console: Console, report: dict[str, Any]) -> None:
    rates = report["tokens_per_second"]
    table = Table("tokens/s", *(f"batch {batch}" for batch in rates["bare base"]))
    for name, by_batch in rates.items():
        table.add_row(name, *(f"{rate:,.1f} ({rate / rates['bare base'][n]:.1%})" for n, rate in by_batch.items()))
    console.print(table)
    console.print(
        f"First token: {report['first_token_ms']:.1f} ms, and {report['first_token_from_host_cache_ms']:.1f} ms "
        "with an adapter from the host cache."
    )


def _print_first_rank(console: Console, report: dict[str, Any]) -> None:
    console.print(
        f"{report['token_ms']:.2f} ms a token, without the collectives. "
        f"Weights: {report['weight_bytes'] / 1e6:,.0f} MB, "
        f"{report['weight_bytes'] / report['even_share_bytes']:.2f} times an even share of their size on disk."
    )


def _print_model(console: Console, report: dict[str, Any]) -> None:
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
