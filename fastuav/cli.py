"""The command line: parses arguments, calls the library, prints. Each command imports only what it needs."""

import contextlib
import dataclasses
import gc
import importlib
import inspect
import json
import logging
import os
import re
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Table
from typer.core import TyperGroup

from fastuav import __version__
from fastuav.console import notice
from fastuav.errors import DivergedError, InputError, KernelError
from fastuav.experiments.config import AblateConfig, ExplainConfig
from fastuav.inference.config import PredictConfig, ValConfig
from fastuav.inference.export_config import ExportConfig
from fastuav.metrics.config import ScoreConfig
from fastuav.metrics.scores import report
from fastuav.option_hints import FOREIGN_NAMES, as_flag, unknown_option
from fastuav.settings import Settings
from fastuav.training.config import TrainConfig


class _Commands(TyperGroup):
    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        name, command, words = super().resolve_command(ctx, args)
        if command:
            _check_option_names(command.get_params(ctx), words)
        return name, command, words


def _check_option_names(parameters: list[Any], words: list[str]) -> None:
    """Refuse unknown flags, and Ultralytics' form `name=value`, which the parser would take for a file's name."""
    flags = {flag: each for each in parameters for flag in (*each.opts, *each.secondary_opts) if flag[:2] == "--"}
    known = [flag[2:].replace("-", "_") for flag in flags]
    remaining = iter(words)
    for word in remaining:
        if word == "--":
            return
        key, equals, value = word.partition("=")
        name = key.removeprefix("--").replace("-", "_")
        if key in flags:
            if not (equals or flags[key].is_flag):
                next(remaining, None)  # its value
        elif key.startswith("--") or (equals and name in {*known, *FOREIGN_NAMES} and _is_no_source(word)):
            if name not in known:
                raise InputError(unknown_option(name, known, as_flag))
            right = as_flag(name) if flags[as_flag(name)].is_flag or not value else as_flag(name, value)
            if value.lower() == "false" and f"no_{name}" in known:
                right = as_flag(f"no_{name}")
            raise InputError(f"{word} is neither a file nor an option; the option is written as {right}")


def _is_no_source(word: str) -> bool:
    return not os.path.lexists(word) and not re.search(r"[*?]", word)


app = typer.Typer(
    cls=_Commands,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"max_content_width": 120},
)

Data = Annotated[Path, typer.Argument(metavar="DATA", help="A VisDrone, COCO, YOLO or Pascal VOC folder or file.")]
WeightsFile = Annotated[
    str,
    typer.Argument(
        metavar="WEIGHTS", help="A .safetensors or .onnx file of ours, a YOLOv8/YOLO11 .pt file, or ada-yolo-thermal."
    ),
]
Out = Annotated[Path | None, typer.Option(help="The folder to write to. Default: a new one under runs/.")]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda or a GPU such as cuda:1.")]
ConfigFile = Annotated[
    Path | None, typer.Option(help="A YAML file of settings, such as a run's config.yaml. Options override it.")
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]


def _with_options(settings: type[Settings]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command's `**options` one option for each field of `settings`."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        signature = inspect.signature(command)
        parameters = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
        for field in dataclasses.fields(settings):
            annotation = Annotated[field.type, typer.Option(help=field.metadata["help"])]  # type: ignore[name-defined]
            kind = inspect.Parameter.KEYWORD_ONLY
            parameters.append(inspect.Parameter(field.name, kind, default=field.default, annotation=annotation))
        command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return decorate


def _given(context: typer.Context, options: dict[str, Any]) -> dict[str, Any]:
    """The options that the user typed. The others' defaults must not override a file's settings."""
    return {name: value for name, value in options.items() if context.get_parameter_source(name).name != "DEFAULT"}  # type: ignore[union-attr]


def _preload() -> None:
    """Import PyTorch and the library out of the garbage collector's sight, which saves up to a second of each command.

    It would search their many lasting objects again and again as they load, and at exit.
    """
    if "torch" not in sys.modules:
        gc.disable()
        importlib.import_module("fastuav.detector")
        gc.freeze()
        gc.enable()


def _show(for_people: RenderableType, for_programs: object = None, as_json: bool = False) -> None:
    if as_json:
        print(json.dumps(for_programs, allow_nan=False))
    else:
        Console(markup=False, emoji=False, highlight=False).print(for_people)


def _facts(facts: dict[str, Any]) -> Table:
    table = Table.grid(padding=(0, 2))
    for name, value in facts.items():
        if isinstance(value, list):
            value = ", ".join(map(str, value))
        table.add_row(name, format(value, {int: ",", float: ".2f"}.get(type(value), "")))
    return table


def _print_version(wanted: bool) -> None:
    if wanted:
        print(__version__)
        raise typer.Exit


@app.callback()
def _program(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Find small objects in drone images with ADA-YOLO and MSConv-YOLO."""


@app.command()
def demo(out: Out = None, device: Device = "auto") -> None:
    """Train ADA-YOLO on drawn scenes, score it and save pictures. Needs no download and no GPU."""
    from fastuav.demo import demo

    _show(report(demo(out, device)))


@app.command()
@_with_options(TrainConfig)
def train(
    context: typer.Context,
    data: Data,
    out: Out = None,
    config: ConfigFile = None,
    **options: Any,
) -> None:
    """Train a detector."""
    settings = TrainConfig.from_options(_given(context, options) | {"config": config})
    _preload()
    from fastuav.training.train import train

    train(data, settings, out)


@app.command()
def resume(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The run's folder.")],
    data: Annotated[Path | None, typer.Option(help="Where the data set is now, if it has moved.")] = None,
    device: Annotated[str | None, typer.Option(help="Another device than the run's.")] = None,
) -> None:
    """Continue a run from its last finished epoch."""
    _preload()
    from fastuav.training.train import resume

    resume(folder, data, device)


@app.command()
@_with_options(ValConfig)
def val(
    weights: WeightsFile,
    data: Data,
    out: Annotated[Path | None, typer.Option(help="A folder for curves and sample predictions.")] = None,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Score weights on labelled images."""
    _preload()
    from fastuav.detector import Detector

    scores = Detector(weights).val(data, out=out, **options)
    size = f"{scores.parameters:,} parameters, {scores.gflops:.2f} GFLOPs" if scores.parameters else "Run"
    speed = f"{scores.images_per_second:.1f} images/s on {scores.device}"
    cost = f"{size} at {scores.imgsz} px{' a tile' * scores.tile}, {speed}"
    _show(Group(report(scores), cost), scores.to_dict(), as_json)


@app.command()
@_with_options(ScoreConfig)
def score(
    predictions: Annotated[Path, typer.Argument(help="A folder of VisDrone result files, or a COCO results file.")],
    data: Data,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Score any tool's predictions."""
    from fastuav.metrics.score_predictions import score_predictions

    scores = score_predictions(predictions, data, **options)
    _show(report(scores), scores.to_dict(), as_json)


@app.command()
@_with_options(PredictConfig)
def predict(
    weights: WeightsFile,
    sources: Annotated[
        list[str],
        typer.Argument(metavar="SOURCE...", help="Images, videos, folders, patterns, a camera's number or a URL."),
    ],
    out: Out = None,
    **options: Any,
) -> None:
    """Find objects in images and videos, and draw or list them."""
    _preload()
    from fastuav.detector import Detector

    options["format"] = options["format"] or "image"
    with contextlib.closing(Detector(weights).stream(sources, out=out, **options)) as results:
        for _ in results:
            pass


@app.command()
@_with_options(ExportConfig)
def export(
    weights: WeightsFile,
    out: Annotated[Path, typer.Option(help="The file to write: .onnx, or .pt2 for a torch.export program.")],
    **options: Any,
) -> None:
    """Write weights as ONNX, and check the file against PyTorch."""
    _preload()
    from fastuav.detector import Detector

    Detector(weights).export(out, **options)


@app.command()
@_with_options(ExplainConfig)
def explain(
    weights: WeightsFile,
    image: Annotated[Path, typer.Argument(metavar="IMAGE", help="An image file.")],
    out: Out = None,
    **options: Any,
) -> None:
    """Draw class heat maps, ASFF's weights and DySample's sampling points over an image."""
    _preload()
    from fastuav.detector import Detector

    Detector(weights).explain(image, out=out, **options)


@app.command()
@_with_options(AblateConfig)
def ablate(
    context: typer.Context,
    study: Annotated[str, typer.Argument(metavar="STUDY", help="ada-yolo, msconv-yolo, or a YAML file of rows.")],
    data: Data,
    out: Annotated[Path | None, typer.Option(help="The folder to write to, or to continue in.")] = None,
    config: ConfigFile = None,
    **options: Any,
) -> None:
    """Train and score every row of a paper's ablation, or of your own. Run it again to finish one that was stopped."""
    _preload()
    from fastuav.experiments.ablate import ablate

    table = ablate(study, data, out=out, config=config, **_given(context, options)).markdown
    if os.environ.get("RANK", "0") == "0":  # once, under torchrun
        print(table)


@app.command("inspect")
def inspect_data(
    data: Data,
    imgsz: Annotated[int, typer.Option(help="The size to give objects' sizes at.")] = 640,
    out: Annotated[
        Path | None, typer.Option(help="The folder for the sheet of labelled images. Default: a new one under runs/.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Show what was understood of a data set, and draw some of its labels."""
    from fastuav.data import summary
    from fastuav.data.images import write_image
    from fastuav.data.load import load_dataset
    from fastuav.io.files import refuse_existing, results_folder

    dataset = load_dataset(data)
    facts = summary.summarize(dataset, imgsz)
    _show(summary.report(facts), facts, as_json)
    if out or not as_json:
        picture = summary.label_sheet(dataset)
        sheet = results_folder(out, "inspect") / "labels.jpg"
        refuse_existing(sheet)
        write_image(sheet, picture)
        notice(f"Some images with their labels are in {sheet}")


@app.command()
def info(
    model: Annotated[str, typer.Argument(metavar="NAME|WEIGHTS", help="A model's name, or a weights file.")],
    classes: Annotated[int | None, typer.Option(help="How many classes the named model has. Default: 10.")] = None,
    imgsz: Annotated[int, typer.Option(help="The side of the square input that GFLOPs are counted for.")] = 640,
    as_json: Json = False,
) -> None:
    """Show a model's parameters and GFLOPs."""
    _preload()
    from fastuav.detector import Detector

    facts = Detector(model).info(classes, imgsz=imgsz)
    _show(_facts(facts), facts, as_json)


@app.command()
def doctor(device: Device = "auto") -> None:
    """Say which device and backend will be used, and check each op there against its reference."""
    from fastuav.runtime import doctor
    from fastuav.runtime.devices import pick_device

    place = pick_device(device)
    _show(_facts(doctor.environment(place)))
    outcomes = doctor.examine(place, doctor.dtypes_to_check(place))
    table = Table("op, forward and backward", "dtype", "error", "limit", "", box=box.SIMPLE_HEAD)
    for each in outcomes:
        dtype = str(each.dtype).removeprefix("torch.")
        table.add_row(each.op, dtype, f"{each.error:.1e}", f"{each.limit:.0e}", "ok" if each.passed else "WRONG")
    _show(table)
    doctor.require_passed(outcomes, place)


def main() -> None:
    """Run the command line on `sys.argv`. Call it from a script that first registers your models or criteria."""
    # Stop as Ctrl-C does, which finishes open files and restores the terminal. Windows has Ctrl-Break, and no SIGTERM.
    signal.signal(getattr(signal, "SIGBREAK", signal.SIGTERM), signal.default_int_handler)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(prog_name="fastuav", windows_expand_args=False)  # patterns are ours to expand: they skip our own results
    except (InputError, DivergedError, KernelError, OSError) as error:
        notice(f"fastuav: {error}", logging.ERROR)
        sys.exit(2 if isinstance(error, InputError) else 1)
