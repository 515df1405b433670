"""`smidgen bench`: its flags, and which measurement they ask for."""

import argparse
import json
import logging
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rich.console import Console

from smidgen.commands.flags import add_config_flags, config_overrides
from smidgen.contracts.config import MAX_DRAFTS, ModelConfig
from smidgen.engine.download import model_folder
from smidgen.errors import ConfigError, EngineError
from smidgen.tools.bench import tables
from smidgen.tools.bench.compared_models import COMPARED_MODELS
from smidgen.tools.bench.plot import check_plot, write_plot
from smidgen.tools.bench.shapes import EMBEDDERS, FORMAT_NAMES, SHAPES, Scheme
from smidgen.tools.bench.traffic.workloads import WORKLOADS

log = logging.getLogger(__name__)

DESCRIPTION = (
    "Time workloads like real traffic on any OpenAI server, or on a Smidgen server that is started for a model or a "
    "shape. Other flags time parts of Smidgen in their place."
)
BATCHES = [1, 32]
RUNS = 3
TIMEOUT = 600
LONGEST_SIDE = 4096  # of --image
WITH_TOWERS = [name for name in COMPARED_MODELS if name.startswith("qwen3.5")]
KEY_VARIABLE = "SMIDGEN_BENCH_API_KEY"  # not that of `serve`, whose key must not go to another server
FLAGS_OF_FORMAT = {"gptq": Scheme._fields, "awq": ("group_size",), "w4a16": ("group_size",)}
FOUR_BIT_SCHEMES = [{"format": "gptq"}, {"format": "gptq", "bits": 4}]
KERNEL_SCHEMES = [*FOUR_BIT_SCHEMES, {"format": "gptq", "bits": 8}, {"format": "fp8"}]
EXTRA_WORKLOADS = ("offline", "long_context", "verify_drafts", "server_start", "transformers", "plot")
OTHER_MODES = (
    "kernels",
    "attention",
    "chat_tasks",
    "trades",
    "first_rank_of",
    "streams",
    "host_hit",
    "embed",
    "image",
    "lora_rank",
    "save",
)


def positive_int(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be 1 or more, not {text}")
    return int(text)


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser("bench", help="measure a model's speed", description=DESCRIPTION)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("model", nargs="?", help="a hub id or a folder")
    source.add_argument(
        "--shape", choices=[*SHAPES, *COMPARED_MODELS, *EMBEDDERS], help="random weights in this model's shape"
    )
    source.add_argument("--url", help="a running server of OpenAI's completions, as http://HOST:PORT")
    traffic = parser.add_argument_group("workloads on a server")
    traffic.add_argument(
        "--workloads", nargs="+", choices=WORKLOADS, metavar="NAME", help=f"only these of: {', '.join(WORKLOADS)}"
    )
    traffic.add_argument("--model-name", metavar="NAME", help="for --url; default: the server's only model")
    traffic.add_argument("--api-key", metavar="KEY", help=f"for --url; default: the variable {KEY_VARIABLE}")
    traffic.add_argument(
        "--timeout", type=positive_int, metavar="SECONDS", help=f"the longest silence in a reply (default: {TIMEOUT})"
    )
    parser.add_argument("--batch", type=positive_int, nargs="*", help="time the bare engine at these batch sizes")
    parser.add_argument("--offline", type=positive_int, default=0, metavar="N", help="also send N requests at once")
    parser.add_argument("--long-context", type=positive_int, default=0, metavar="N", help="also batch 1 after N tokens")
    parser.add_argument("--verify-drafts", type=positive_int, default=0, metavar="N", help="also a step with N drafts")
    parser.add_argument("--dflash", action="store_true", help="have a random DFlash head make those drafts")
    parser.add_argument("--plot", type=Path, metavar="FILE.svg", help="sweep the batch size, and draw rate and latency")
    parser.add_argument("--runs", type=positive_int, default=RUNS, help="report the median of this many (default: 3)")
    parser.add_argument("--server-start", action="store_true", help="time `smidgen serve`, cold and warm")
    parser.add_argument("--transformers", action="store_true", help="time transformers at batch 1 too")
    parser.add_argument("--kernels", action="store_true", help="time only a block's matmuls, beside their peers")
    parser.add_argument("--attention", action="store_true", help="time only attention, beside cuDNN's")
    parser.add_argument("--chat-tasks", action="store_true", help="time only chat tasks, with --speculate and without")
    parser.add_argument("--trades", action="store_true", help="measure only what each trade costs in quality")
    parser.add_argument("--first-rank-of", type=positive_int, metavar="N", help="time only one rank's share at batch 1")
    parser.add_argument("--streams", type=positive_int, metavar="N", help="time only N streams, through each protocol")
    parser.add_argument("--host-hit", type=positive_int, metavar="N", help="time only N tokens from the host cache")
    parser.add_argument("--embed", type=positive_int, metavar="N", help="time only embeddings of texts of N tokens")
    parser.add_argument("--image", type=positive_int, metavar="N", help="time only a photo of N by N pixels")
    parser.add_argument("--json", action="store_true", help="print JSON in place of tables")
    weights = parser.add_argument_group("random weights")
    weights.add_argument("--save", type=Path, metavar="FOLDER", help="only write the checkpoint, for any server")
    weights.add_argument("--tower", action="store_true", help="with its vision tower, which --image implies")
    weights.add_argument("--format", choices=FORMAT_NAMES, help="default: gptq")
    weights.add_argument("--bits", type=int, choices=(2, 3, 4, 8), help="default: 4")
    weights.add_argument("--group-size", type=int, choices=(32, 64, 128, -1), help="default: 128")
    weights.add_argument("--act-order", action="store_true", default=None)
    weights.add_argument("--zero-points", action="store_true", default=None)
    weights.add_argument("--lora-rank", type=positive_int, metavar="R", help="time random adapters beside the base")
    add_config_flags(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    scheme = {key: getattr(args, key) for key in Scheme._fields if getattr(args, key) is not None}
    _refuse_flags_of_other_sources(args, scheme)
    _refuse_unused_flags(args, scheme)
    if args.save:
        _save(args.save, args.shape, Scheme(**scheme), args.tower)
        return 0
    if args.plot:
        check_plot(args.plot)
    report, show = _measure(args, Scheme(**scheme))
    if args.json:
        print(json.dumps(report, indent=2))
    else:
        show(Console(highlight=False, markup=False, emoji=False), report)
    if args.plot:
        write_plot(args.plot, _title(args, report["model"]), report["decode"])
    if _is_traffic(args):
        _check_all_ran(report["workloads"], were_named=bool(args.workloads))
    return 0


def _is_traffic(args: argparse.Namespace) -> bool:
    return args.batch is None and not any(getattr(args, name) for name in (*EXTRA_WORKLOADS, *OTHER_MODES))


def _batches(args: argparse.Namespace) -> list[int]:
    return BATCHES if args.batch is None else args.batch


def _check_all_ran(rows: dict[str, dict[str, Any]], were_named: bool) -> None:
    """Unless it was asked for by name, a workload may be too long for the model, as long as another is not."""
    may_skip = not were_named and not all("skipped" in row for row in rows.values())
    for name, row in rows.items():
        if "error" in row:
            raise EngineError(f"{name} failed: {row['error']}")
        if "skipped" in row and not may_skip:
            raise ConfigError(f"{name} cannot run: {row['skipped']}")


def _title(args: argparse.Namespace, model: dict[str, Any]) -> str:
    name = f"Random weights in the {args.shape} shape" if args.shape else Path(args.model).resolve().name
    return f"{name}, quantization {model['quantization']}, on {model['device']}"


def _refuse_flags_of_other_sources(args: argparse.Namespace, scheme: dict[str, Any]) -> None:
    settings = config_overrides(args)
    if args.url is None and (args.model_name or args.api_key):
        raise ConfigError("--model-name and --api-key go with --url")
    if args.url is not None and (scheme or settings or not (_is_traffic(args) or args.image)):
        raise ConfigError(
            "--url takes only --workloads, --image, --model-name, --api-key, --timeout, --runs and --json"
        )
    if args.save:
        measures = any(getattr(args, name) for name in (*EXTRA_WORKLOADS, *OTHER_MODES) if name != "save")
        measures |= bool(args.workloads or args.timeout)
        if args.model or settings or measures or args.batch is not None or args.runs != RUNS or args.json:
            raise ConfigError("--save measures nothing, and takes only --shape and its format")
    if (args.workloads or (args.timeout and not args.image)) and not _is_traffic(args):
        raise ConfigError("--workloads and --timeout go with no other measurement")
    if args.shape in COMPARED_MODELS and (scheme or args.kernels or args.attention or args.lora_rank):
        raise ConfigError(
            f"a format, --kernels, --attention and --lora-rank do not go with {args.shape}, "
            f"but with the shapes {', '.join(SHAPES)}"
        )
    if args.shape and not args.save and (args.shape in EMBEDDERS) != bool(args.embed):
        raise ConfigError(f"--embed N and the shape {' or '.join(EMBEDDERS)} go together, or --embed with a model")
    if args.shape in EMBEDDERS and scheme:
        raise ConfigError(f"a format does not go with {args.shape}; --quantization rounds it while it loads")
    if (args.tower or (args.image and args.shape)) and args.shape not in WITH_TOWERS:
        raise ConfigError(f"only the shapes {' and '.join(WITH_TOWERS)} have a vision tower")


def _refuse_unused_flags(args: argparse.Namespace, scheme: dict[str, Any]) -> None:
    if args.model and (scheme or args.kernels):
        raise ConfigError("--kernels, --format, --bits, --group-size, --act-order and --zero-points go with --shape")
    if unused := sorted(scheme.keys() - {"format", *FLAGS_OF_FORMAT.get(args.format or "gptq", ())}):
        raise ConfigError(f"--{unused[0].replace('_', '-')} does not go with --format {args.format}")
    extras = any(getattr(args, name) for name in EXTRA_WORKLOADS)
    workloads = _batches(args) != BATCHES or extras
    settings = config_overrides(args)
    others = workloads or args.streams or args.first_rank_of or args.lora_rank
    if args.host_hit and (workloads or sum(bool(getattr(args, name)) for name in OTHER_MODES) > 1):
        raise ConfigError("--host-hit goes with no other workload")
    if args.embed and (workloads or sum(bool(getattr(args, name)) for name in OTHER_MODES) > 1):
        raise ConfigError("--embed goes with no other workload")
    if args.image and (workloads or sum(bool(getattr(args, name)) for name in OTHER_MODES) > 1):
        raise ConfigError("--image goes with no other workload")
    if args.image and args.image > LONGEST_SIDE:
        raise ConfigError(f"--image must be at most {LONGEST_SIDE}, not {args.image}")
    if args.runs != RUNS and (args.attention or args.trades):
        raise ConfigError(f"--runs does not go with {'--attention' if args.attention else '--trades'}")
    if args.attention and (args.model or others or args.chat_tasks or args.trades):
        raise ConfigError("--attention goes with --shape, and with no workload but --kernels")
    if args.attention and not args.kernels and (scheme or settings):
        raise ConfigError("--attention takes no format and no model settings")
    if args.chat_tasks and (args.shape or others or args.trades):
        raise ConfigError("--chat-tasks goes with a real chat model, not --shape, and with no other workload")
    if args.trades and (args.shape or others):
        raise ConfigError("--trades goes with a real model, not --shape, and with no other workload")
    if args.verify_drafts > MAX_DRAFTS:
        raise ConfigError(f"--verify-drafts must be at most {MAX_DRAFTS}, not {args.verify_drafts}")
    if args.verify_drafts and "speculate" in settings:
        raise ConfigError("--verify-drafts times plain steps too, so it goes with no --speculate")
    if args.dflash and (not (args.shape and args.verify_drafts) or "draft_model" in settings):
        raise ConfigError("--dflash goes with --shape and --verify-drafts, and with no --draft-model")
    if args.first_rank_of and settings.keys() & {"speculate", "draft_model", "proposer"}:
        raise ConfigError("--first-rank-of times plain steps, so it goes with no --speculate or --draft-model")
    if args.lora_rank and (args.model or args.kernels or args.first_rank_of or extras or args.adapters):
        raise ConfigError("--lora-rank goes with --shape, and with no workload but --batch")
    if args.streams and (workloads or args.kernels or args.first_rank_of or args.lora_rank):
        raise ConfigError("--streams goes with no other workload")
    if args.first_rank_of and (workloads or args.kernels or args.tensor_parallel):
        raise ConfigError("--first-rank-of goes with no other workload, and not with --tensor-parallel")
    if args.kernels:
        rounds_activations = _fp8_activations(args)
        kernel_scheme = {"format": "gptq"} | scheme
        fits = kernel_scheme in (FOUR_BIT_SCHEMES if rounds_activations else KERNEL_SCHEMES)
        if not fits or settings.keys() - {"fp8_activations"} or workloads or args.runs != RUNS:
            raise ConfigError(
                "--kernels takes only --shape, --json, --attention, "
                "and one of --bits 4, --bits 8, --format fp8 and --fp8-activations"
            )


def _fp8_activations(args: argparse.Namespace) -> bool:
    return ModelConfig(model="any", **config_overrides(args)).fp8_activations


def _time_kernels(args: argparse.Namespace, scheme: Scheme) -> dict[str, Any]:
    from smidgen.tools.bench.attention import time_attention
    from smidgen.tools.bench.matmuls import time_block

    report: dict[str, Any] = {"attention": time_attention(SHAPES[args.shape])} if args.attention else {}
    if args.kernels:
        report["microseconds_per_block"] = time_block(SHAPES[args.shape], scheme, _fp8_activations(args))
    return report


def _write_weights(folder: Path, shape: str, scheme: Scheme, with_tower: bool) -> None:
    from safetensors import SafetensorError

    from smidgen.tools.bench.compared_checkpoint import write_compared_checkpoint
    from smidgen.tools.bench.embedder_checkpoint import write_embedder
    from smidgen.tools.bench.random_checkpoint import write_random_checkpoint
    from smidgen.tools.bench.tower_checkpoint import write_with_tower

    log.info("Writing random weights to %s", folder)
    try:
        if with_tower:
            write_with_tower(folder, COMPARED_MODELS[shape])
        elif shape in COMPARED_MODELS:
            write_compared_checkpoint(folder, COMPARED_MODELS[shape])
        elif shape in EMBEDDERS:
            write_embedder(folder, EMBEDDERS[shape])
        else:
            write_random_checkpoint(folder, SHAPES[shape], scheme)
    except (OSError, SafetensorError) as error:
        raise ConfigError(f"cannot write random weights to {folder}: {error}") from None


def _write_dflash(model: Path, drafts: int) -> Path:
    from smidgen.files.model_folder import read_json
    from smidgen.tools.bench.random_dflash import write_random_dflash

    write_random_dflash(model / "dflash", read_json(model / "config.json"), block=1 + drafts)
    return model / "dflash"


def _save(folder: Path, shape: str, scheme: Scheme, with_tower: bool) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        is_empty = not any(folder.iterdir())
    except OSError as error:
        raise ConfigError(f"--save cannot use {folder} as a folder: {error.strerror}") from None
    if not is_empty:
        raise ConfigError(f"--save needs a new or empty folder, and {folder} has files")
    _write_weights(folder, shape, scheme, with_tower)


def _measure_url(args: argparse.Namespace) -> tuple[dict[str, Any], Callable[..., None]]:
    from smidgen.tools.bench import images
    from smidgen.tools.bench.traffic.endpoint import checked_endpoint
    from smidgen.tools.bench.traffic.report import measure_server

    api_key = (args.api_key or os.environ.get(KEY_VARIABLE, "")).strip()
    endpoint = checked_endpoint(args.url, args.timeout or TIMEOUT, api_key)
    if args.image:
        return images.measure_server(endpoint, args.model_name, args.image, args.runs), images.print_images
    return measure_server(endpoint, args.model_name, args.workloads or list(WORKLOADS), args.runs), tables.print_traffic


def _measure(args: argparse.Namespace, scheme: Scheme) -> tuple[dict[str, Any], Callable[..., None]]:
    """The report, and what prints it. The imports are late, so that no command waits for another's libraries."""
    if args.url is not None:
        return _measure_url(args)
    if args.kernels or args.attention:
        return _time_kernels(args, scheme), tables.print_kernels
    with tempfile.TemporaryDirectory(prefix="smidgen-bench-") as folder:
        config = ModelConfig(model=args.model or folder, **config_overrides(args))
        if args.shape:
            _write_weights(Path(folder), args.shape, scheme, args.tower or bool(args.image))
        if args.dflash:
            config = config.replace(draft_model=_write_dflash(Path(folder), args.verify_drafts))
        if _is_traffic(args):
            from smidgen.tools.bench.traffic.report import measure_own_server

            return measure_own_server(config, args.workloads, args.runs, args.timeout or TIMEOUT), tables.print_traffic
        if args.lora_rank:
            from smidgen.tools.bench.adapters import measure_adapters

            report = measure_adapters(
                config,
                folder=Path(folder),
                shape=SHAPES[args.shape],
                rank=args.lora_rank,
                batches=_batches(args),
                runs=args.runs,
            )
            return report, tables.print_adapters
        if args.streams:
            from smidgen.tools.bench.streams import measure_streams

            report = measure_streams(config, args.streams, args.runs, with_chats=bool(args.shape))
            return report, tables.print_streams
        if args.embed:
            from smidgen.tools.bench.embeddings import measure_embeddings, print_embeddings

            return measure_embeddings(config, args.embed, args.runs, is_shape=bool(args.shape)), print_embeddings
        if args.image:
            from smidgen.tools.bench import images

            return images.measure_own_server(
                config, args.image, args.runs, args.timeout or TIMEOUT
            ), images.print_images
        if args.host_hit:
            from smidgen.tools.bench.host_cache import measure_host_cache

            return measure_host_cache(config, args.host_hit, args.runs), tables.print_host_cache
        if args.first_rank_of:
            from smidgen.tools.bench.rank_share import time_first_rank

            return time_first_rank(config, model_folder(config), args.first_rank_of, args.runs), tables.print_first_rank
        if args.chat_tasks:
            from smidgen.tools.bench.speculation import measure_chat_tasks

            return measure_chat_tasks(config, args.runs), tables.print_chat_tasks
        if args.trades:
            from smidgen.tools.bench.lossy import measure_lossy_options

            return measure_lossy_options(config, model_folder(config)), tables.print_lossy_options
        from smidgen.tools.bench.report import Wanted, measure

        extras = {name: getattr(args, name) for name in EXTRA_WORKLOADS}
        return measure(
            config, Wanted(_batches(args), args.runs, sweep=bool(extras.pop("plot")), **extras)
        ), tables.print_model
