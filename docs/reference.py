"""Writes docs/api.md from the docstrings, and docs/commands.md from the command line's help.

In the repository's root: python -m docs.reference

Signatures and docstrings are read from the source text, so they do not depend on the version of Python or PyTorch.
"""

import ast
import inspect
import itertools
import re
import textwrap
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import typer

import fastuav
from fastuav import cli
from fastuav.option_hints import as_flag

DOCS = Path(__file__).parent
SECTIONS = {
    "Detecting": ["Detector", "Detections", "Tracker", "InputError"],
    "Scores and studies": [
        "score_predictions",
        "ablate",
        "metrics.scores.Scores",
        "metrics.scores.Figures",
        "metrics.scores.ClassFigures",
        "metrics.scores.Curves",
        "metrics.scores.Confusion",
        "inference.validation.ValScores",
        "experiments.comparison.Ablation",
    ],
    "Layers": ["DySample", "ASFF", "MSConv", "nn.conv.Conv", "nn.blocks.C2f", "nn.yolo11.C3k2", "nn.yolo11.C2PSA"],
    "Losses": ["BoxLoss", "DetectionLoss", "Targets", "ops.matches.Matches", "register_criterion"],
    "Models": ["create_model", "load_weights", "register_model", "swap_blocks", "models.yolo.YOLO", "nn.head.HeadMaps"],
    "Data and runs": [
        "Loader",
        "data.load.load_dataset",
        "data.images.read_image",
        "data.dataset.Dataset",
        "data.dataset.Sample",
        "training.run.Run",
        "cli.main",
    ],
    "Ultralytics": ["patch", "add_layers"],
    "Ops": [
        "use_backend",
        "ops.dysample",
        "ops.asff_fuse",
        "ops.msconv_fuse",
        "ops.norm_act",
        "ops.norm_act_group.norm_act_group",
        "ops.convolve.convolve",
        "ops.letterbox.letterbox",
        "ops.letterbox.Letterbox",
        "ops.mosaic.mosaic",
        "ops.find_boxes.find_boxes",
        "ops.nms.detect",
        "ops.nms.NMSConfig",
    ],
}
"""Import paths below `fastuav`."""

MEMBERS = {
    "ASFF": "forward level_weights",
    "BoxLoss": "forward",
    "Conv": "forward",
    "Dataset": "classes category_ids splits protocol",
    "Letterbox": "original resized canvas restore",
    "Run": "folder best last history",
    "Sample": "path width height boxes_xyxy class_ids ignored_xyxy",
    "YOLO": "strides features fit_to",
}
"""What to show of the classes whose other members are internal."""

INHERITED = {"fastuav.nn.conv.Conv": "fastuav.nn.conv.ConvNorm"}
"""Classes that take their base class's arguments."""

_LINE_LENGTH = 100
Definition = ast.FunctionDef | ast.ClassDef


def api_page() -> str:
    blocks = [
        "# Python API",
        "Built from the docstrings by `python -m docs.reference`. A method's `**options` are those of its"
        " [command](commands.md).",
        _table(["Topic", "Names"], [[title, ", ".join(map(_link, paths))] for title, paths in SECTIONS.items()]),
    ]
    for title, paths in SECTIONS.items():
        blocks.append(f"## {title}")
        for path in paths:
            node = _find(f"fastuav.{path}")
            if not ast.get_docstring(node):
                raise ValueError(f"fastuav.{path} is public, and needs a docstring")
            blocks.append(f"### `{node.name}`")
            blocks += _class(path, node) if isinstance(node, ast.ClassDef) else _function(f"fastuav.{path}", node)
    return "\n\n".join(blocks) + "\n"


def _link(path: str) -> str:
    name = path.rpartition(".")[2]
    return f"[`{name}`](#{name.lower()})"


def _find(path: str) -> Definition:
    """The definition behind a dotted name, through the imports that pass it on."""
    module, _, name = path.rpartition(".")
    file = Path(fastuav.__file__).parent.joinpath(*module.split(".")[1:])
    file = file / "__init__.py" if file.is_dir() else file.with_suffix(".py")
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, Definition) and node.name == name:
            return node
        if isinstance(node, ast.ImportFrom) and name in [alias.name for alias in node.names]:
            return _find(f"{node.module}.{name}")
    raise LookupError(f"there is no {path}")


def _class(path: str, node: ast.ClassDef) -> Iterator[str]:
    def shown(name: str) -> bool:
        if node.name in MEMBERS:
            return name in MEMBERS[node.name].split()
        return not name.startswith("_") or name == "__getitem__"

    methods = {each.name: each for each in node.body if isinstance(each, ast.FunctionDef)}
    bases = ", ".join(map(ast.unparse, node.bases))
    if constructor := _constructor(f"fastuav.{path}"):
        yield _signature(f"class fastuav.{path}", constructor)
    else:
        yield f"```py\nclass fastuav.{path}{f'({bases})' * bool(bases)}\n```"
    yield _markdown(ast.get_docstring(node))

    properties = {name: each for name, each in methods.items() if _is_decorated(each, "property")}
    rows = [row for row in _attributes(node, methods) if any(row[1:]) or node.name in MEMBERS]
    rows += [(name, ast.unparse(each.returns), ast.get_docstring(each)) for name, each in properties.items()]
    if rows := [[f"`{name}`", kind and f"`{kind}`", _markdown(text)] for name, kind, text in rows if shown(name)]:
        yield _table(["Attribute", "Type", "Meaning"], rows)
    for name, method in methods.items():
        if shown(name) and name not in properties and ast.get_docstring(method):
            yield f"#### `{node.name}.{name}`"
            yield from _function(f"{node.name}.{name}" if _is_decorated(method, "classmethod") else name, method)


def _constructor(path: str) -> ast.FunctionDef | None:
    """A class's `__init__`, or that of the base class that `INHERITED` names."""
    body = _find(INHERITED.get(path, path)).body
    return next((each for each in body if isinstance(each, ast.FunctionDef) and each.name == "__init__"), None)


def _attributes(node: ast.ClassDef, methods: dict[str, ast.FunctionDef]) -> Iterator[tuple[str, str, str]]:
    """The name, type and docstring of a record's fields, or else of what `__init__` assigns."""
    body = methods["__init__"].body if "__init__" in methods else node.body
    for statement, following in itertools.pairwise([*body, None]):
        is_text = isinstance(following, ast.Expr) and isinstance(following.value, ast.Constant)
        text = inspect.cleandoc(following.value.value) if is_text else ""
        if isinstance(statement, ast.AnnAssign) and isinstance(statement.target, ast.Name):
            yield statement.target.id, ast.unparse(statement.annotation), text
        elif isinstance(statement, ast.Assign) and isinstance(statement.targets[0], ast.Attribute):
            yield statement.targets[0].attr, "", text


def _is_decorated(node: ast.FunctionDef, decorator: str) -> bool:
    return decorator in map(ast.unparse, node.decorator_list)


def _function(name: str, node: ast.FunctionDef) -> list[str]:
    return [_signature(name, node), _markdown(ast.get_docstring(node))]


def _signature(name: str, node: ast.FunctionDef) -> str:
    def parameter(argument: ast.arg, default: ast.expr | None) -> str:
        return ast.unparse(argument) + (f" = {ast.unparse(default)}" if default else "")

    arguments = node.args
    defaults = [None] * (len(arguments.args) - len(arguments.defaults)) + arguments.defaults
    parts = [part for part in map(parameter, arguments.args, defaults) if part not in ("self", "cls")]
    parts += [f"*{ast.unparse(arguments.vararg)}"] if arguments.vararg else ["*"] * bool(arguments.kwonlyargs)
    parts += map(parameter, arguments.kwonlyargs, arguments.kw_defaults)
    parts += [f"**{arguments.kwarg.arg}"] if arguments.kwarg else []
    returns = ast.unparse(node.returns)
    hidden = returns == "None" or _is_decorated(node, "contextlib.contextmanager")
    end = ")" if hidden else f") -> {returns}"
    line = f"{name}({', '.join(parts)}{end}"
    if len(line) > _LINE_LENGTH:
        line = "\n".join([f"{name}(", *(f"    {part}," for part in parts), end])
    return f"```py\n{line}\n```"


def commands_page() -> str:
    commands = {each.name or each.callback.__name__: each.callback for each in cli.app.registered_commands}
    rows = {name: list(_parameter_rows(command)) for name, command in commands.items()}
    blocks = [
        "# Commands and settings",
        "Built from the help texts by `python -m docs.reference`; `fastuav COMMAND --help` prints the same. In"
        " [Python](api.md) and in YAML files, `--box-loss siou` is `box_loss`, and `--no-val` is `val` set to false."
        " [Exit statuses](training.md#exit-status) are alike for all commands.",
        _table(
            ["Command", "Does"],
            [[f"[`{name}`](#fastuav-{name})", _markdown(inspect.getdoc(each))] for name, each in commands.items()],
        ),
    ]
    for name, own in rows.items():
        usage = ["fastuav", name, *(row[0].strip("`") for row in own if not row[0].startswith("`--")), "[OPTIONS]"]
        blocks += [f"## `fastuav {name}`", f"```text\n{' '.join(usage)}\n```"]
        if name == "ablate":
            blocks.append("It also takes [the options of `train`](#fastuav-train).")
            own = [row for row in own if row not in rows["train"]]
        blocks.append(_table(["Argument", "Takes", "Default", "Meaning"], own))
    return "\n\n".join(blocks) + "\n"


def _parameter_rows(command: Any) -> Iterator[list[str]]:
    for name, parameter in inspect.signature(command).parameters.items():
        if parameter.annotation is typer.Context:
            continue
        kind, info = typing.get_args(parameter.annotation)
        kind = typing.get_args(kind)[0] if type(None) in typing.get_args(kind) else kind
        if isinstance(info, typer.models.ArgumentInfo):
            spellings = [info.metavar or name.upper()]
        elif isinstance(info.default, str):  # Typer's place for an option's own spelling
            spellings = [info.default]
        else:
            spellings = [as_flag(name), as_flag(f"no_{name}")] if kind is bool else [as_flag(name)]
        if typing.get_origin(kind) is Literal:
            takes = ", ".join(f"`{choice}`" for choice in typing.get_args(kind))
        else:
            takes = {bool: "", int: "integer", float: "number", Path: "path"}.get(kind, "text")
        if parameter.default is parameter.empty:
            default = "required"
        elif isinstance(parameter.default, bool):
            default = "on" if parameter.default else "off"
        else:
            default = "" if parameter.default is None else f"`{parameter.default}`"
        meaning = re.sub(r"(?<![`\w-])--[a-z][a-z0-9-]*", r"`\g<0>`", info.help or "")
        yield [", ".join(f"`{each}`" for each in spellings), takes, default, _markdown(meaning)]


def _markdown(text: str | None) -> str:
    """Escape what Markdown would take for emphasis or a tag, outside code. Indented code gets a fence."""
    text = re.sub(r"(?m)(?:^ {4}.*\n)+", lambda match: f"```text\n{textwrap.dedent(match[0])}```\n", text or "")
    return re.sub(r"(`+[^`]*`+)|[*<]", lambda match: match[1] or f"\\{match[0]}", text)


def _table(headings: list[str], rows: list[list[str]]) -> str:
    lines = [[" ".join(cell.split()).replace("|", "\\|") for cell in row] for row in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in [headings, ["---"] * len(headings), *lines])


PAGES = {DOCS / "api.md": api_page, DOCS / "commands.md": commands_page}

if __name__ == "__main__":
    for file, build in PAGES.items():
        file.write_text(build(), encoding="utf-8", newline="\n")
