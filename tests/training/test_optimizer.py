import copy
import math

import pytest
import torch
from torch import nn

import fastuav
from fastuav.nn.conv import Conv
from fastuav.runtime.devices import autocast
from fastuav.training.config import TrainConfig
from fastuav.training.optimizers.muon import orthogonalise
from fastuav.training.schedule import Rates, Schedule
from fastuav.training.updater import Updater
from tests.support.compare import assert_close


def small_network():
    return nn.Sequential(Conv(3, 5, 3), nn.Conv2d(5, 2, 1)).to(memory_format=torch.channels_last)


def as_tensors(**changes):
    rates = Rates(lr=0.05, bias_lr=0.02, momentum=0.9, weight_decay=0.1, update=1, ema_rate=0.3, norm_boost=1)
    return Rates(*torch.tensor(rates._replace(**changes)))


def snapshot(optimizer):
    return {name: tensor.clone() for name, tensor in optimizer.state().items() if tensor.is_floating_point()}


@pytest.mark.parametrize("scale_loss", [False, True])
@pytest.mark.parametrize("max_norm", [0.5, 1e6])
@pytest.mark.parametrize("kind", ["sgd", "adamw"])
def test_it_is_pytorchs_optimizer_with_accumulation_clipping_and_an_ema(kind, max_norm, scale_loss):
    model = small_network()
    plain, average = copy.deepcopy(model), copy.deepcopy(model.state_dict())
    optimizer = Updater(model, nn.Module(), max_norm=max_norm, scale_loss=scale_loss, optimizer=kind)
    groups = [
        {"params": [plain[0].conv.weight, plain[1].weight], "weight_decay": 0.1},
        {"params": [plain[0].bn.weight]},
        {"params": [plain[0].bn.bias, plain[1].bias], "lr": 0.02},
    ]
    if kind == "sgd":
        oracle = torch.optim.SGD(groups, lr=0.05, momentum=0.9, nesterov=True)
    else:
        oracle = torch.optim.AdamW(groups, lr=0.05, weight_decay=0)
    for update in 0, 1, 0, 0, 1, 0, 1:
        x = torch.randn(2, 3, 6, 6)
        optimizer.backward(model(x).square().mean())
        optimizer.step(as_tensors(update=update))
        plain(x).square().mean().backward()
        if update:
            nn.utils.clip_grad_norm_(plain.parameters(), max_norm)
            oracle.step()
            oracle.zero_grad()
            average = {name: 0.7 * average[name] + 0.3 * now for name, now in plain.state_dict().items()}
    for name, expected in plain.state_dict().items():
        if expected.is_floating_point():
            assert_close(model.state_dict()[name], expected, what=name)
            assert_close(optimizer.ema.model.state_dict()[name], average[name], what=name)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_muon_steps_as_its_formula_says_and_leaves_the_rest_to_adamw(layout):
    model = nn.Sequential(Conv(3, 5, 3), Conv(5, 8), Conv(8, 5), Conv(5, 5, 3, groups=5), nn.Conv2d(5, 2, 1))
    model[1].conv.weight.data *= 7  # of one shape with the next layer once transposed, and of another size
    plain = copy.deepcopy(model.to(memory_format=layout))
    updater = Updater(model, nn.Module(), max_norm=1e6, scale_loss=False, optimizer="muon")
    matrices = [layer.conv.weight for layer in plain[:3]]
    sizes = [weight.detach().square().mean().sqrt() for weight in matrices]
    momenta = [torch.zeros_like(weight) for weight in matrices]
    others = [each for each in plain.parameters() if all(each is not weight for weight in matrices)]
    adamw = torch.optim.AdamW(others, lr=0.05, weight_decay=0)
    for update in 1, 0, 1, 1:
        x = torch.randn(2, 3, 6, 6)
        updater.backward(model(x).square().mean())
        updater.step(as_tensors(update=update, bias_lr=0.05, weight_decay=0))
        plain(x).square().mean().backward()
        if not update:
            continue
        for weight, momentum, size in zip(matrices, momenta, sizes, strict=True):
            nesterov = weight.grad + 0.9 * momentum.mul_(0.9).add_(weight.grad)
            left, values, right = torch.linalg.svd(nesterov.flatten(1).double(), full_matrices=False)
            values = values / values.norm()
            for _ in range(5):
                values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
            step = (left * values @ right).view(weight.shape) * max(weight.flatten(1).shape) ** 0.5
            weight.data -= 0.05 * 1.25 * size * step.float()
        adamw.step()
        plain.zero_grad()
    for (name, ours), expected in zip(model.named_parameters(), plain.parameters(), strict=True):
        assert_close(ours, expected, what=name)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("scale", [1e-8, 1, 1e6])
def test_orthogonalising_brings_singular_values_near_one_at_any_scale(dtype, scale):
    matrices = scale * torch.randn(3, 8, 40)
    matrices[2] = 0
    with autocast(torch.device("cpu"), dtype):
        result = orthogonalise(matrices)
    assert result.dtype == dtype and not result[2].any()
    assert (torch.linalg.svdvals(result[:2].float()) - 1).abs().max() < 0.35  # the iteration's range is 0.68 to 1.14


@pytest.mark.parametrize("kind", ["sgd", "muon"])
@pytest.mark.parametrize("fault", ["input", "loss", "gradient", "statistics"])
def test_a_step_that_is_not_finite_changes_nothing_and_is_counted(fault, kind):
    model, criterion = small_network(), fastuav.BoxLoss("wiou3")
    optimizer = Updater(model, criterion, max_norm=10, scale_loss=False, optimizer=kind)
    x = torch.randn(2, 3, 6, 6)
    assert optimizer.backward(model(x).square().mean())
    optimizer.step(as_tensors())
    before = snapshot(optimizer)

    loss = model(x * math.nan if fault == "input" else x).square().mean()
    criterion.running_mean.mul_(0.5)
    if fault == "statistics":
        model[0].bn.running_var.data.fill_(math.inf)
    loss = {"loss": loss + math.inf, "gradient": (loss - loss.detach()).sqrt()}.get(fault, loss)
    assert not optimizer.backward(loss)
    optimizer.step(as_tensors(norm_boost=5))
    torch.testing.assert_close(snapshot(optimizer), before | {"bad_streak": torch.tensor(1.0)}, rtol=0, atol=0)

    assert optimizer.backward(model(x).square().mean())
    assert optimizer.bad_streak == 0


def test_the_loss_scale_halves_on_overflow_and_doubles_after_a_calm_run(monkeypatch):
    monkeypatch.setattr("fastuav.training.gradients._GROWTH_INTERVAL", 2)
    model = small_network()
    optimizer = Updater(model, nn.Module(), max_norm=10, scale_loss=True)
    scales = []
    for factor in 1, math.inf, 1, 1, 1:
        optimizer.backward(model(torch.randn(2, 3, 4, 4)).mean() * factor)
        scales.append(optimizer.scaler.scale.item())
    assert scales == [1024, 512, 512, 1024, 1024]


def schedule(model, images, **options):
    config = TrainConfig(model=model, **options).resolve(images=images)
    return config, Schedule(config, math.ceil(images / config.batch))


def test_statistics_forget_their_start_in_the_first_batch():
    model, x = small_network(), torch.randn(2, 3, 6, 6)
    optimizer = Updater(model, nn.Module(), max_norm=10, scale_loss=False)
    variance = model[0].conv(x).var((0, 2, 3))
    optimizer.backward(model(x).mean())
    optimizer.step(Rates(*torch.tensor(schedule("ada-yolo", 100)[1].epoch(0)[0])))
    assert_close(model[0].bn.running_var, variance)


def test_the_ada_yolo_recipe_on_all_of_visdrone():
    config, plan = schedule("ada-yolo", 6471)
    assert (config.epochs, config.batch, config.nominal_batch, config.close_mosaic) == (300, 8, 64, 10)
    assert plan.epoch(0)[0][:5] == pytest.approx((0, 0.1, 0.8, 5e-4, 1))
    middle = plan.epoch(150)
    assert middle[0][:4] == pytest.approx((0.00505, 0.00505, 0.937, 5e-4))
    assert [rates.update for rates in middle[:16]] == 2 * [0, 0, 0, 0, 0, 0, 0, 1]
    assert middle[-1].update == middle[-1].norm_boost == 1
    updates = sum(rates.update for epoch in range(6) for rates in plan.epoch(epoch))
    assert 1 - plan.epoch(5)[-1].ema_rate == pytest.approx(0.9999 * (1 - math.exp(-updates / 2000)))


def test_the_msconv_yolo_recipe_on_all_of_visdrone():
    config, plan = schedule("msconv-yolo", 6471)
    assert (config.epochs, config.batch, config.nominal_batch, config.box_loss) == (200, 32, 64, "wiou3")
    assert plan.epoch(50)[0].lr == pytest.approx(0.01 * (0.01 + 0.99 * 0.75))


@pytest.mark.parametrize("epochs", [1, 4])
def test_one_cycle_warms_up_for_a_twentieth_and_falls_with_every_batch(epochs):
    config, plan = schedule("ada-yolo", 800, recipe="small-objects", epochs=epochs)
    rates = torch.tensor([rates.lr for epoch in range(epochs) for rates in plan.epoch(epoch)]) / config.lr
    peak = len(rates) // 20
    assert rates[0] == 0 and rates.argmax() == peak and 0.01 < rates[-1] < 0.02
    assert (rates[: peak + 1].diff() > 0).all() and (rates[peak:].diff() < 0).all()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ("muon", 0.006, True, 320)),
        ({"optimizer": "sgd", "tile": False, "crop": 640}, ("sgd", 0.01, False, 640)),
        ({"imgsz": 256}, ("muon", 0.006, True, None)),
    ],
)
def test_options_override_the_recipe_for_small_objects(options, expected):
    config = TrainConfig(recipe="small-objects", **options).resolve()
    assert (config.optimizer, config.lr, config.tile, config.crop) == expected


def test_a_short_run_updates_after_every_batch():
    assert all(rates.update for rates in schedule("ada-yolo", 300, epochs=50)[1].epoch(10))


def test_a_batch_that_does_not_fit_is_accumulated_to():
    config = TrainConfig(model="msconv-yolo", epochs=1)
    fitted = config.resolve(images=1000, processes=2, room=5)
    assert (fitted.batch, fitted.nominal_batch) == (8, 32)
    assert TrainConfig(model="msconv-yolo", batch=32).resolve(images=1000, processes=1, room=5).batch == 32
