"""What does a short run on a few hundred images reach? It tunes a COCO YOLOv8n on part of VisDrone.

    python -m benchmarks.short_runs VisDrone/ yolov8n.pt

Every fourth sequence of the val split is scored, from the second on. The rest of it, and the train split, are trained
on. Finished runs in --out are kept.
"""

import argparse
from pathlib import Path

import fastuav
from fastuav.checkpoints.weights import Weights
from fastuav.data.load import load_dataset
from fastuav.training.run import Run

RECIPE = {"recipe": "small-objects"}
PROXY = RECIPE | {"model": "ada-yolo", "tile": False, "epochs": 1, "batch": 4, "nominal_batch": 4}
SECTIONS = {
    "comparison": {
        "yolov8n": {"model": "yolov8n", "epochs": 6},
        "ada-yolo": {"model": "ada-yolo", "epochs": 6},
        "yolov8n-tile": {"model": "yolov8n", "epochs": 3, "tile": True},
        "ada-yolo-tile": {"model": "ada-yolo", "epochs": 3, "tile": True},
        "yolov8n-recipe-no-tile": RECIPE | {"model": "yolov8n", "epochs": 6, "tile": False},
        "ada-yolo-recipe-no-tile": RECIPE | {"model": "ada-yolo", "epochs": 6, "tile": False},
        "yolov8n-recipe": RECIPE | {"model": "yolov8n", "epochs": 4},
        "ada-yolo-recipe": RECIPE | {"model": "ada-yolo", "epochs": 4},
    },
    "proxy": {name: PROXY | {"optimizer": name} for name in ("sgd", "adamw", "muon")},
}
"""The proxy is for choosing settings. It leaves the comparison's scored sequences out, and scores others."""


def link_split(data, folder, proxy):
    splits = load_dataset(data).splits
    sequences = sorted({sample.path.name[:7] for sample in splits["val"]})
    scored, unused = (sequences[3::4], sequences[1::4]) if proxy else (sequences[1::4], [])
    for sample in *splits["train"], *splits["val"]:
        if (sequence := sample.path.name[:7]) in unused:
            continue
        labels = sample.path.parent.with_name("annotations") / f"{sample.path.stem}.txt"
        for file in sample.path, labels:
            link = (
                folder / f"VisDrone2019-DET-{'val' if sequence in scored else 'train'}" / file.parent.name / file.name
            )
            link.parent.mkdir(parents=True, exist_ok=True)
            link.unlink(missing_ok=True)
            link.symlink_to(file.absolute())
    return folder


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("weights")
    parser.add_argument("--section", choices=SECTIONS, default="comparison")
    parser.add_argument("--rows", nargs="+", help="by default all of the section")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path(".benchmarks/short_runs"))
    options = parser.parse_args()

    out, rows = options.out / options.section, SECTIONS[options.section]
    data = link_split(options.data, out / "data", options.section == "proxy")
    start = Weights.load(options.weights)
    start.model.model[9].set_linear(False)  # COCO's SPPF was trained with the activation that some files have lost
    start.save(out / "start.safetensors")
    for name in options.rows or rows:
        run = Run(out / f"{name}-{options.seed}")
        if run.folder.exists():
            fastuav.Detector.resume(run.folder)
        else:
            settings = {"batch": 8, "seed": options.seed, "val_every": rows[name]["epochs"], "plots": False}
            fastuav.Detector(out / "start.safetensors").train(data, out=run.folder, **settings | rows[name])
        last, minutes = run.history[-1], sum(row["seconds"] for row in run.history) / 60
        print(
            f"| {name} | {last['epoch']} epochs | AP50 {last['ap50']:.3f} | AP {last['ap']:.3f} | {minutes:.1f} min |"
        )


if __name__ == "__main__":
    main()
