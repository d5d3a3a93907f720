import ast
import shutil
import subprocess
import sys
import zipfile

import pytest

# A module may import from its own part and from those after it.
ORDER = ["__main__", "cli", "demo", "detector", "experiments", "training", "inference", "checkpoints", "integrations"]
ORDER += ["viz", "metrics", "geo", "io", "data", "runtime", "models", "nn", "ops", "kernels"]
ORDER += ["settings", "detections", "option_hints", "geometry", "draw", "console", "errors"]


def python(code, **options):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def modules(root):
    """Each module's file, by its path in the installed package."""
    own = {path.relative_to(root).as_posix(): path for path in (root / "fastuav").rglob("*.py")}
    return own | {f"fastuav/kernels/{path.name}": path for path in (root / "kernels").glob("*.py")}


def test_imports_point_one_way(pytestconfig):
    for name, path in modules(pytestconfig.rootpath).items():
        part = name.split("/")[1].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                target = (getattr(node, "module", None) or node.names[0].name).split(".")
                assert target[0] not in ("ultralytics", "tests", "benchmarks", "pickle"), name
                if target[0] == "fastuav" and len(target) > 1 and part != "__init__":
                    assert ORDER.index(target[1]) >= ORDER.index(part), f"{name} imports {'.'.join(target)}"


def test_the_wheel_holds_every_module_even_from_a_copy_without_links(pytestconfig, tmp_path):
    root = pytestconfig.rootpath
    shutil.copytree(root / "fastuav", tmp_path / "fastuav", ignore=shutil.ignore_patterns("kernels"))
    shutil.copytree(root / "kernels", tmp_path / "kernels")
    for name in "pyproject.toml", "README.md", "LICENSE", "NOTICE":
        shutil.copy(root / name, tmp_path)
    python("import setuptools.build_meta as backend; backend.build_wheel('dist')", cwd=tmp_path)
    with zipfile.ZipFile(next((tmp_path / "dist").glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if name.endswith(".py")} == set(modules(root))
        assert "fastuav/checkpoints/ada-yolo-thermal.safetensors" in wheel.namelist()


@pytest.mark.parametrize(
    ("code", "unwanted"),
    [
        ("import fastuav; fastuav.create_model('ada-yolo'), fastuav.BoxLoss, fastuav.ops.dysample", "cv2 matplotlib"),
        ("import fastuav.cli, fastuav.metrics.score_predictions, fastuav.data.summary", "torch"),
    ],
)
def test_nothing_is_imported_that_is_not_needed(code, unwanted):
    loaded = python(f"{code}; import sys; print(*sys.modules)").split()
    assert not set(loaded) & {*unwanted.split(), "pycocotools", "triton", "torchvision"}


def test_counting_gflops_does_not_import_the_compiler():
    code = "import sys, fastuav; fastuav.Detector('ada-yolo').info(); print('torch._dynamo' in sys.modules)"
    assert python(code) == "False\n"


def test_it_trains_and_predicts_without_triton(tmp_path):
    code = """
import pathlib, sys
sys.modules["triton"] = None
import torch, fastuav
from fastuav.data.scenes import write_scenes

write_scenes(pathlib.Path("data"), {"train": 2, "val": 1}, 64)
detector = fastuav.Detector("ada-yolo+msconv")
detector.train("data", epochs=1, imgsz=64)
print(len(detector.predict("data/images/train")))
try:
    with fastuav.use_backend("triton"):
        fastuav.DySample(8)(torch.zeros(1, 8, 2, 2))
except fastuav.InputError as error:
    print(error)
"""
    assert python(code, cwd=tmp_path).startswith('2\nthe "triton" backend cannot run: Triton is not installed')
