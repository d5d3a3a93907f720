"""Ultralytics' networks, as the oracle of the tests and the peer of the benchmarks."""

import torch


def ultralytics_model(name, num_classes):
    """The network that we call `yolov8n` or `yolov8n+p2`, and so on, with its loss set to the default gains."""
    from ultralytics.cfg import get_cfg
    from ultralytics.nn.tasks import DetectionModel

    model = DetectionModel(f"{name.replace('+', '-')}.yaml", nc=num_classes, verbose=False)
    model.args = get_cfg()
    return model


def settled(model, images):
    """`model` in evaluation, with batch norms as after training: unequal gains, and the statistics of `images`."""
    norms = [module for module in model.modules() if isinstance(module, torch.nn.BatchNorm2d)]
    with torch.no_grad():
        for norm in norms:
            norm.weight.uniform_(0.5, 1.2), norm.bias.normal_(0, 0.3)
            norm.momentum = 1.0
        model.train()(images)
        for norm in norms:
            norm.momentum = 0.03
    return model.eval()


def save_checkpoint(model, path, **train_args):
    """Write `model` with `YOLO.save`."""
    from ultralytics import YOLO

    wrapper = YOLO.__new__(YOLO)  # its constructor would build another network
    torch.nn.Module.__init__(wrapper)
    wrapper.model, wrapper.ckpt = model, {"train_args": train_args}
    wrapper.save(path)
    return path
