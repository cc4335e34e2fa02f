"""Imported state goes on in Paddle 3 as it did in the tool that saved it."""

import shutil

import numpy as np
import paddle
import pytest
from paddle.nn import functional

from resumer.errors import CheckpointError
from tests.importing.applying import init_from
from tests.importing.hints import hints, refusal
from tests.importing.legacy_sets import SETS, SmallNet, arrays, ckpt, conv_net, deep_mlp, network_of, optimizer_of

pytestmark = pytest.mark.filterwarnings("ignore:When training, we now always track")

WITH_OUTPUTS = [name for name in SETS if "bf16" not in name]
WITH_OPTIMIZER = [name for name in WITH_OUTPUTS if "next_loss" in arrays(name, "io.npz")]
NEEDING_A_HINT = ("fluid-1.8-combined-twice", "fluid-1.8-dygraph")  # two copies; names that are not the model's


def init_from_set(name, *objects):
    if name not in NEEDING_A_HINT:
        return init_from(ckpt(name), *objects)
    rename = hints(refusal(init_from, ckpt(name), *objects), "rename")[0]
    return init_from(ckpt(name), *objects, rename=rename)


def train(model, optimizer, x, y):
    loss = functional.cross_entropy(model(paddle.to_tensor(x)), paddle.to_tensor(y))
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
    return loss.item()


@pytest.mark.parametrize("name", WITH_OUTPUTS)
def test_a_warm_start_gives_the_saved_outputs(name):
    model, io = network_of(name), arrays(name, "io.npz")
    transfer = init_from_set(name, model)
    model.eval()
    np.testing.assert_allclose(model(paddle.to_tensor(io["x"])).numpy(), io["logits"], rtol=0, atol=1e-5)
    assert (transfer.slots, transfer.step, transfer.schedule_position) == ({}, 0, 0)


@pytest.mark.parametrize("name", WITH_OPTIMIZER)
def test_training_goes_on_to_the_same_losses(name):
    model, io = network_of(name), arrays(name, "io.npz")
    optimizer, schedule = optimizer_of(name, model)
    assert init_from_set(name, model, optimizer, schedule).step == 20
    rates, losses = [], []
    for x, y in zip(io["next_x"], io["next_y"], strict=True):
        rates.append(optimizer.get_lr())
        losses.append(train(model, optimizer, x, y))
        schedule.step()
    np.testing.assert_allclose(rates, io["next_lr"], rtol=1e-5)
    np.testing.assert_allclose(losses, io["next_loss"], rtol=0, atol=1e-5)


@pytest.mark.parametrize("kind", ["Momentum", "Adagrad", "Adadelta", "Adamax", "RMSProp", "Lamb", "NAdam", "RAdam"])
def test_other_optimizers_go_on_exactly(tmp_path, kind):
    io = arrays("paddle-3.3-state", "io.npz")
    old, new = (
        (model, getattr(paddle.optimizer, kind)(0.01, parameters=model.parameters()))
        for model in (SmallNet(), SmallNet())
    )
    batches = list(zip(io["next_x"], io["next_y"], strict=True))
    train(*old, *batches[0])
    paddle.save(old[0].state_dict(), str(tmp_path / "a.pdparams"))
    paddle.save(old[1].state_dict(), str(tmp_path / "a.pdopt"))
    init_from(tmp_path, *new)
    assert [train(*new, *batch) for batch in batches] == [train(*old, *batch) for batch in batches]


def test_each_copy_of_a_network_built_twice_can_be_had():
    name = "fluid-1.8-combined-twice"
    message = refusal(init_from, ckpt(name), deep_mlp())
    assert "fits this model in 2 ways" in message
    for rename, first in zip(hints(message, "rename"), (13, 0), strict=True):
        weights, expected = init_from(ckpt(name), deep_mlp(), rename=rename).weights, arrays(name)
        for index in range(13):
            np.testing.assert_array_equal(weights[f"{2 * index}.weight"], expected[f"fc_{first + index}.w_0"])


def test_velocities_find_their_parameters_though_the_program_does_not_list_them():
    name, model = "fluid-1.8-inference-retrain", conv_net()
    slots = init_from(ckpt(name) / "net-retrain", model, *optimizer_of(name, model)).slots
    np.testing.assert_array_equal(slots["1.bias"]["velocity"], arrays(name)["batch_norm_0.b_0_velocity_0"])
    np.testing.assert_array_equal(slots["5.weight"]["velocity"], arrays(name)["fc_0.w_0_velocity_0"])


@pytest.mark.parametrize("with_program", [True, False])
def test_a_velocity_is_not_given_to_a_head_of_another_shape(tmp_path, with_program):
    name, model = "fluid-1.8-inference-retrain", conv_net(classes=5)
    path = ckpt(name) if with_program else shutil.copy(ckpt(name) / "net-retrain", tmp_path)
    optimizer, schedule = optimizer_of(name, model)
    message = refusal(init_from, path, model, optimizer, schedule)
    assert "5.weight   saved [64, 3]   now [64, 5]" in message

    (skip,) = hints(message, "skip")
    transfer = init_from(path, model, optimizer, schedule, skip=skip)
    io = arrays(name, "io.npz")
    assert (list(transfer.slots), transfer.step) == (["0.weight", "0.bias", "1.weight", "1.bias"], 20)
    assert "optimizer state left fresh: 5.weight, 5.bias" in transfer.report
    assert np.isfinite(train(model, optimizer, io["next_x"][0], io["next_y"][0]))


def test_optimizer_state_of_another_build_is_refused(tmp_path):
    shutil.copy(ckpt("paddle-3.3-second") / "model.pdparams", tmp_path)
    shutil.copy(ckpt("paddle-3.3-state") / "model.pdopt", tmp_path)
    model = SmallNet()
    with pytest.raises(CheckpointError, match="of other parameters than its weights"):
        init_from(tmp_path, model, *optimizer_of("paddle-3.3-state", model))


def test_an_inference_model_of_paddle_3_is_a_warm_start(tmp_path):
    old, new = deep_mlp(), deep_mlp()
    for index, layer in enumerate(old[::2]):  # as in a process that has built no other network
        layer.weight.name, layer.bias.name = f"linear_{index}.w_0", f"linear_{index}.b_0"
    paddle.jit.save(old, str(tmp_path / "net"), input_spec=[paddle.static.InputSpec([None, 6])])
    init_from(tmp_path / "net", new)
    for name, tensor in old.state_dict().items():
        np.testing.assert_array_equal(new.state_dict()[name].numpy(), tensor.numpy())
