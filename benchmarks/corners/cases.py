"""Each case's name, and a function that gives its arguments for the usual size (1) or for ten times that (10).

Where a case is about the work around the network, a small --imgsz keeps the network from hiding it.
"""

SMALL = "--imgsz", 320
QUICK = "--epochs", 1, "--imgsz", 160
SHORT_RUN = *QUICK, "--model", "yolov8n"


def commands(inputs, weights):
    yield "`--help`", lambda n: n == 1 and ["--help"]
    yield "`info`", lambda n: n == 1 and ["info", "ada-yolo"]
    yield from _data(inputs)
    for name, arguments in _prediction(inputs):
        yield name, lambda n, arguments=arguments: ["predict", weights, *arguments(n)]
    yield "`val --out`, 20 images", lambda n: ["val", weights, inputs.labelled(20 * n), "--out", "val"]
    yield from _training(inputs, weights)
    yield "`explain`, 1920x1080", lambda n: ["explain", weights, inputs.image(*_scaled(n, 1920, 1080))]
    yield "`export` to ONNX", lambda n: n == 1 and ["export", weights, "--out", "model.onnx"]
    yield (
        "`predict` from ONNX, 20 images at 320 px",
        lambda n: ["predict", inputs.onnx(weights), inputs.photos(20 * n), "--format", "csv", *SMALL],
    )
    yield (
        "`export --int8 --static 320x192`, 20 images",
        lambda n: [
            "export",
            weights,
            "--out",
            "int8.onnx",
            "--int8",
            inputs.flights(20 * n, True),
            "--static",
            "320x192",
        ],
    )


def programs(inputs, weights):
    """Functions of `benchmarks.corners.programs`."""
    yield "Python: a `Detector` in a loop, 20 arrays at 320 px, tracked", lambda n: ["loop", 20 * n, weights]
    yield "Python: a `Tracker`, 100 frames of 100 objects", lambda n: ["tracker", 100 * n]
    yield "Python: 10,000 boxes with positions in each result format", lambda n: ["formats", 10_000 * n]
    yield "Python: `patch`, two steps of Ultralytics' loss on 50 objects an image", lambda n: ["patch", 50 * n]


def _data(inputs):
    yield "`inspect`, 500 images", lambda n: ["inspect", inputs.labelled(500 * n)]
    yield "`inspect`, the overlap check of 200 images", lambda n: ["inspect", inputs.flights(200 * n, True)]
    for format in "geojson", "deepforest", "dota":
        yield f"`inspect`, 10,000 boxes as {format}", lambda n, f=format: ["inspect", inputs.labels(f, 10_000 * n)]
    yield "`score`, 500 images, 150,000 boxes", lambda n: ["score", inputs.results(500 * n), inputs.labelled(500 * n)]


def _prediction(inputs):
    csv, geojson, mot = (("--format", name) for name in ("csv", "geojson", "mot"))
    yield "`predict`, one 1920x1080 image", lambda n: [inputs.image(*_scaled(n, 1920, 1080))]
    yield "`predict --format csv`, 20 images", lambda n: [inputs.labelled(20 * n) / "images/val", *csv]
    yield "`predict --tile`, 3840x2160", lambda n: [inputs.image(*_scaled(n, 3840, 2160)), "--tile"]
    yield "`predict`, 30 frames of 720p to MP4", lambda n: [inputs.video(30 * n)]
    yield "`predict --track`, a video of 30 frames at 320 px", lambda n: [inputs.video(30 * n), *mot, *SMALL]
    yield "`predict --track`, a folder of 30 frames at 320 px", lambda n: [inputs.frames(30 * n), *mot, *SMALL]
    yield "`predict --format geojson`, 20 photos at 320 px", lambda n: [inputs.photos(20 * n), *geojson, *SMALL]
    yield "`predict --unique`, 6 photos", lambda n: [inputs.photos(6 * n), *geojson, "--unique"]
    for kind, dtype in ("an RGB", "uint8"), ("a 16-bit", "uint16"):
        yield (
            f"`predict --tile --format geojson`, {kind} GeoTIFF of 1500x1500",
            lambda n, dtype=dtype: [inputs.raster(*_scaled(n, 1500), dtype), "--tile", *geojson],
        )


def _training(inputs, weights):
    def train(n, *options, val=True):
        return ["train", inputs.flights(20 * n, val), *SHORT_RUN, "--no-plots", *options]

    augmentations = "--rotate90", 0.5, "--degrees", 30, "--mixup", 0.5, "--copy-paste", 0.5, "--close-mosaic", 0
    yield "`train`, 20 images at 160 px, with pictures", lambda n: ["train", inputs.flights(20 * n, True), *SHORT_RUN]
    yield "`train`, with no val split", lambda n: train(n, val=False)
    yield "`train`, with rotation, mixup and copy-paste", lambda n: train(n, *augmentations)
    yield (
        "`train`, with a teacher and 6 unlabelled images",
        lambda n: train(n, "--teacher", weights, "--unlabelled", inputs.photos(6 * n)),
    )
    yield (
        "`ablate`, two such runs",
        lambda n: ["ablate", inputs.study(), inputs.flights(20 * n, True), *QUICK, "--no-plots"],
    )


def _scaled(times, *sides):
    """The sides of so many times the area."""
    return [round(side * times**0.5) for side in sides]
