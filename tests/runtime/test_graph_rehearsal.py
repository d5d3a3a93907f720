"""CUDA graphs give what eager calls give: on the GPU, or else with the stand-in graph in the simulator."""

import numpy as np
import pytest
import torch

import fastuav
from fastuav.checkpoints.weights import Weights
from fastuav.data.scenes import CLASSES
from fastuav.ops.norm_act import norm_act
from fastuav.runtime import graphs
from fastuav.runtime.graphs import Graphed
from fastuav.training.step import Step
from tests.support import ptxsim
from tests.support.cuda_graph import StaleBuffer, counted_graphs
from tests.support.rehearsal import assert_graph_trains_as_eager, small_models


def test_training_through_warm_up_accumulation_a_skip_growing_labels_and_the_end_of_mosaic(scenes, tmp_path, device):
    """Steps 3 to 6 replay one graph, in the warm-up. Steps 10 and 11 replay another, after mosaic has ended."""
    assert_graph_trains_as_eager(
        scenes, tmp_path, device, "every-layer", overflow_at=4, labels_grow_at=7, epochs=4, warmup_epochs=2
    )


def save_weights(name, path):
    with small_models():
        model = fastuav.create_model(name, len(CLASSES))
        Weights(model=model, classes=CLASSES, category_ids=(0, 1, 2), imgsz=64).save(path)
    return path


def test_training_with_every_option_that_adds_state_to_the_step(scenes, tmp_path, device):
    teacher = save_weights("small", tmp_path / "teacher.safetensors")
    options = {"precision": "fp16", "box_loss": "wiou3", "optimizer": "muon", "freeze": 1, "teacher": str(teacher)}
    options |= {"class_weights": "balanced", "rotate90": 0.5, "degrees": 30, "mixup": 0.5, "copy_paste": 0.5}
    assert_graph_trains_as_eager(scenes, tmp_path, device, **options)


def test_prediction_at_changing_shapes(tmp_path, device, monkeypatch):
    """With room for two graphs, a third shape drops the oldest, which is captured again when it comes back."""
    monkeypatch.setattr(graphs, "MAX_SHAPES", 2)
    monkeypatch.setattr(graphs, "WARMUP_CALLS", 1)
    monkeypatch.setattr("fastuav.runtime.doctor.check_ops", lambda *_: [])
    wide, tall, square = (32, 64), (64, 32), (64, 64)
    sizes = wide, wide, tall, tall, wide, square, square, wide, tall, tall, tall
    images = [np.random.default_rng(seed).integers(0, 256, (*size, 3), np.uint8) for seed, size in enumerate(sizes)]

    weights = save_weights("every-layer", tmp_path / "weights.safetensors")

    def predict():
        detector = fastuav.Detector(weights)
        results = [detector.predict(image, conf=1e-4, max_det=5)[0] for image in images]
        return np.stack([np.column_stack([found.xyxy, found.scores, found.class_ids]) for found in results])

    with small_models(torch.ones((), device=device)), fastuav.use_backend("triton"):
        with counted_graphs(device) as log:
            graphed = predict()
        monkeypatch.setattr(graphs, "MAX_PIXELS", 0)
        eager = predict()
    assert (log.captures, log.replays) == (4, 7)
    assert len(np.unique(eager, axis=0)) == len(images)  # or a stale result could pass
    np.testing.assert_array_equal(graphed, eager)


@pytest.fixture
def stand_in():
    ptxsim.skip_unless_available()
    with ptxsim.simulated_gpu(), counted_graphs(torch.device("cpu")) as log:
        yield log


def outputs(function, calls=4):
    """`function` of 0, 1, 2 and so on: one eager call, and then replays."""
    graphed = Graphed(function, pure=False, warmup=1)
    return [graphed(torch.tensor([float(call)])).item() for call in range(calls)]


def test_a_capture_runs_nothing_and_a_replay_runs_no_python(stand_in):
    total, calls = torch.zeros(1), []
    assert outputs(lambda x: calls.append(1) or total.add_(x) * 2) == [0, 2, 6, 12]
    assert (len(calls), stand_in.captures, stand_in.replays) == (2, 1, 3)


def test_a_python_number_is_baked_in(stand_in):
    rates = iter([1, 10, 100, 1000])
    assert outputs(lambda x: x * next(rates)) == [0, 10, 20, 30]


def test_a_tensor_made_anew_is_not_the_one_that_the_graph_reads(stand_in):
    history = [torch.zeros(1)]
    assert outputs(lambda x: history.append(history[-1] + x) or history[-1]) == [0, 1, 2, 3]  # eagerly 0, 1, 3, 6


@pytest.mark.parametrize("use", [lambda x, bias: x + bias, lambda x, bias: norm_act(x.view(1, 1, 1, 1), bias)])
def test_a_freed_buffer_is_caught_in_an_op_and_in_a_kernel(use, stand_in):
    state = {"bias": torch.ones(1)}
    graphed = Graphed(lambda x: use(x, state["bias"]), pure=False, warmup=1)
    for _ in range(3):
        graphed(torch.ones(1))
    state["bias"] = torch.zeros(1)
    with pytest.raises(StaleBuffer):
        graphed(torch.ones(1))


@pytest.mark.parametrize(
    "read", [lambda x: x.item(), lambda x: x.tolist(), lambda x: x[x > 0], lambda x: torch.tensor([1.0])]
)
def test_a_read_on_the_host_fails_the_capture_and_the_calls_go_on_eagerly(read, stand_in):
    total = torch.zeros(1)
    assert outputs(lambda x: [total.add_(x), read(x)][0]) == [0, 1, 3, 6]
    assert (stand_in.captures, stand_in.replays) == (0, 0)


def test_the_rehearsal_catches_a_step_whose_rates_are_baked_in(scenes, tmp_path, stand_in, monkeypatch):
    step, tolist = Step.__call__, torch.Tensor.tolist

    def baked(self, rates, *batch):
        step(self, torch.stack([torch.full((), rate) for rate in tolist(rates)]), *batch)

    monkeypatch.setattr(Step, "__call__", baked)
    with pytest.raises(AssertionError, match="the graph trains differently"):
        assert_graph_trains_as_eager(scenes, tmp_path, torch.device("cpu"))
