"""Runs training steps as a GPU would, on meta tensors, and records every launch."""

import tempfile
from pathlib import Path
from unittest import mock

import torch
import triton

import fastuav
from fastuav.checkpoints.weights import Weights
from fastuav.data.load import load_dataset
from fastuav.data.loader import TrainLoader
from fastuav.runtime.distributed import DistributedContext
from fastuav.training.config import TrainConfig
from fastuav.training.distill import Teacher
from fastuav.training.schedule import Schedule
from fastuav.training.step import Step
from tests.support.census import Census, tensor_bytes
from tests.support.losses import CentreLoss


def record_steps(name, dataset, imgsz, batch, device, *, criterion=None, teacher=None, pretrained=(), **options):
    """What a step launches in the first and in the last epoch, with its batch. Kernels are noted and not run."""
    samples = dataset.split("train")
    config = TrainConfig(model=name, imgsz=imgsz, batch=batch, **options).resolve(images=len(samples))
    kernels, moved = [], []

    def record(kernel, *args, grid, warmup, **kwargs):
        shapes = [tuple(arg.shape) if torch.is_tensor(arg) else repr(arg) for arg in args]
        kernels.append((kernel.__name__, grid, shapes, repr(kwargs)))
        moved.append(tensor_bytes([arg for arg in args if getattr(arg, "dtype", None) != torch.uint8], kwargs))

    with (
        tempfile.TemporaryDirectory() as scratch,
        fastuav.use_backend("triton"),
        mock.patch("fastuav.ops.dispatch.triton_obstacle", return_value=None),
        mock.patch.object(triton.JITFunction, "run", record),
        TrainLoader(
            samples,
            imgsz=imgsz,
            long_side=imgsz,
            batch=batch,
            augmentation=config,
            device=device,
            seed=0,
            scratch=Path(scratch),
        ) as loader,
    ):
        step = Step(
            fastuav.create_model(name, len(dataset.classes)),
            config,
            loader.render,
            device,
            torch.float32,
            DistributedContext(),
            criterion,
            teacher,
            pretrained,
        )
        for epoch in 0, config.epochs - 1:
            rates = torch.tensor(Schedule(config, len(loader)).epoch(epoch)[0], device=device)
            tensors = next(loader.epoch(epoch, mosaic=epoch == 0))
            kernels.clear(), moved.clear()
            with Census() as census:
                step(rates, *tensors)
            yield (
                {
                    "kernels": list(kernels),
                    "ops": census.ops,
                    "syncs": census.syncs,
                    "bytes": census.bytes + sum(moved),
                },
                tensors,
            )


def with_teacher(name, data, device):
    weights = Weights(model=fastuav.create_model(name, 2), classes=data.classes[1:], category_ids=(), imgsz=128)
    return Teacher(weights, data.classes, (), device)


def launches_on_meta(folder):
    """For steps early and late in a run: both detectors', and those of every option for fine-tuning."""
    data, meta = load_dataset(folder), torch.device("meta")
    tuning = {"optimizer": "muon", "freeze": 4, "pretrained_lr_share": 0.1, "pretrained": ["model.5.conv.weight"]}
    weighted = fastuav.DetectionLoss((4, 8, 16, 32), "nwd", class_weights=[2] * len(data.classes))
    cases = {
        "ada-yolo": {},
        "msconv-yolo": {},
        "yolov8n+p2": tuning | {"criterion": weighted, "teacher": with_teacher("yolov8n", data, meta)},
        "yolov8n": {"criterion": CentreLoss((8, 16, 32)), "teacher": with_teacher("ada-yolo", data, meta)},
    }
    return {name: [step for step, _ in record_steps(name, data, 128, 2, meta, **each)] for name, each in cases.items()}
