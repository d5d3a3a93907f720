"""Ultralytics' networks, as the oracle of the tests and the peer of the benchmarks."""


def ultralytics_model(name, num_classes):
    """The network that we call `yolov8n` or `yolov8n+p2`, and so on, with its loss set to the default gains."""
    from ultralytics.cfg import get_cfg
    from ultralytics.nn.tasks import DetectionModel

    model = DetectionModel(f"{name.replace('+', '-')}.yaml", nc=num_classes, verbose=False)
    model.args = get_cfg()
    return model
