import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from torch.utils.checkpoint import checkpoint

from hlo_export import CaptureError, export_to_stablehlo, to_tflite
from tests.harness.training import ROWS, Learner, check_training, rows, usual_step


class Cubed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x**3 * weight

    @staticmethod
    def backward(ctx, slope):
        x, weight = ctx.saved_tensors
        return (slope * weight).clamp(-0.1, 0.1), (slope * x).sum(0) / len(x)


def custom_function(self, x):
    return Cubed.apply(self.net(x), self.net[2].bias)


def hooked(self, x):
    hidden = self.net[0](x)
    hidden.register_hook(lambda slope: slope * int(slope.shape[0]))
    return self.net[1:](hidden)


def checkpointed(self, x):
    return checkpoint(self.net, x, use_reentrant=False)


def checkpointed_again(self, x):
    return checkpoint(self.net[1:], self.net[0](x), use_reentrant=True)


def penalised(self, x):
    x = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad((y := self.net(x)).sum(), x, create_graph=True)
    return y * slope.square().sum(1, keepdim=True)


def writes_a_view(self, x):
    y = torch.zeros(len(x), 3)
    first = y[:, :2]
    first += self.net(x)[:, 1:]
    return y


def assigns_items(self, x):
    y = self.net(x)
    y[:, 0] = y[:, 1] * 2
    y[0] = 0.5
    return y


def writes_a_copy(self, x):
    y = self.net(x)
    flat = y.t().reshape(-1)
    flat.mul_(2)
    y.t().contiguous().add_(1)
    return y * flat.mean()


def resized(self, x):
    y = F.interpolate(self.net(x).t()[None], scale_factor=2.0)
    return y[0].t()[::2]


def branches(self, x):
    return torch.cond(x.sum() > 0, lambda x: self.net(x), lambda x: -self.net(x * 2), (x,))


def keeps_its_type(self, x):
    with torch.no_grad():
        bias = self.net[2].bias.to(x.dtype)
    return self.net(x) * bias


FORWARDS = [
    custom_function,
    hooked,
    checkpointed,
    checkpointed_again,
    penalised,
    writes_a_view,
    assigns_items,
    writes_a_copy,
    resized,
    branches,
    keeps_its_type,
]


class Written(Learner):
    def __init__(self, scores):
        super().__init__(usual_step)
        self.scores = scores

    def loss(self, x, y):
        return F.cross_entropy(self.scores(self, x), y)


@pytest.mark.sampled(one_in=3)
@pytest.mark.parametrize("scores", FORWARDS)
def test_the_gradient_follows_the_forward_pass(scores):
    check_training(Written(scores))


def test_a_model_holds_the_function_that_checkpoints():
    model = Written(lambda self, x: self.recompute(self.net, x))
    model.recompute = functools.partial(checkpoint, use_reentrant=False)
    check_training(model)


def test_the_hooks_of_weights_and_of_layers_run():
    model = Learner(usual_step)
    model.net[0].weight.register_hook(lambda slope: slope.sign())
    model.net[2].bias.register_post_accumulate_grad_hook(lambda bias: setattr(bias, "grad", bias.grad * 3))
    model.net[2].register_full_backward_hook(lambda layer, inputs, outputs: (inputs[0] * 2,))
    check_training(model)


def test_a_hook_that_each_call_adds_to_a_weight_is_refused_and_taken_back():
    def step(self, x, y):
        self.net[0].weight.register_hook(lambda slope: slope * 2)
        return usual_step(self, x, y)

    model = Learner(step)
    with pytest.raises(CaptureError, match=r"hook.* net\.0\.weight"):
        export_to_stablehlo(model, rows(4))
    assert not model.net[0].weight._backward_hooks


def test_the_gradient_of_an_inner_activation_needs_no_state():
    def step(self, x, y):
        hidden = self.net[0](x)
        hidden.retain_grad()
        self.net[1:](hidden).square().sum().backward()
        return hidden.grad

    assert not check_training(Learner(step)).state


def test_an_input_has_a_gradient_if_its_example_does():
    def step(self, x, y):
        self.loss(x, y).backward()
        return x.grad

    model, (x, y) = Learner(step), rows(4)
    program = export_to_stablehlo(model, (x.requires_grad_(), y), dynamic_shapes=(ROWS, ROWS), verify=True)
    assert x.grad is None
    torch.testing.assert_close(program(x, y), model(x, y))


def test_a_model_that_relies_on_its_caller_to_turn_autograd_off():
    def step(self, x, y):
        with torch.enable_grad():
            (slope,) = torch.autograd.grad(self.loss(x, y), self.net[0].weight)
        self.net[0].weight.sub_(slope)
        return slope

    with torch.no_grad():
        check_training(Learner(step))
        export_to_stablehlo(Learner(step), rows(4), verify=True)


def test_a_gradient_through_a_loop_is_refused():
    def scores(self, x):
        start = torch.tensor(0), self.net(x)
        return torch.while_loop(lambda i, y: i < len(y), lambda i, y: (i + 1, y.tanh()), start)[1] + self.net(
            x
        )

    with pytest.raises(CaptureError, match="while_loop has no gradient"):
        export_to_stablehlo(Written(scores), rows(4), dynamic_shapes=(ROWS, ROWS))


def test_verify_runs_the_steps_and_takes_them_back():
    model = Learner(usual_step, lambda net: torch.optim.Adam(net.parameters(), lr=0.01))
    program = export_to_stablehlo(model, rows(4), dynamic_shapes=(ROWS, ROWS))
    versions = [each._version for each in model.parameters()]
    edge = to_tflite(program, verify=True)
    assert edge.verification.ok
    assert not model.optimizer.state
    assert all(each.grad is None for each in model.parameters())
    assert [each._version for each in model.parameters()] == versions


@pytest.mark.parametrize("on_xla", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_convolutional_net_trains_at_any_batch_and_image_size(on_xla):
    def step(self, x, y):
        self.train()
        loss = usual_step(self, x, y)
        self.eval()
        return loss, self.net(x).detach()

    net = nn.Sequential(
        *(nn.Conv2d(2, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4), nn.ReLU(inplace=True)),
        *(
            nn.MaxPool2d(3, 2, 1),
            nn.Conv2d(4, 6, 3, 2, 1),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(6, 3),
        ),
    )
    images = {**ROWS, 2: Dim("height", min=4, max=20), 3: Dim("width", min=4, max=20)}
    sizes = [(3, 9, 8), (1, 4, 4), (8, 20, 20), (2, 5, 14)]
    batches = [(torch.randn(n, 2, height, width), torch.randint(3, (n,))) for n, height, width in sizes]
    check_training(Learner(step, net=net).eval(), batches, (images, ROWS), on_xla)


@pytest.mark.parametrize("checkpoints", [False, True])
def test_the_gradient_of_dropout_has_the_mask_of_its_call(checkpoints):
    def step(self, x, y):
        x = x.clone().requires_grad_()
        dropped = (
            checkpoint(lambda x: F.dropout(x).square(), x, use_reentrant=False)
            if checkpoints
            else F.dropout(x).square()
        )
        return dropped.detach(), torch.autograd.grad(dropped.sum(), x)[0]

    x, y = rows(8)
    edge = to_tflite(export_to_stablehlo(Learner(step), (x, y), dynamic_shapes=(ROWS, ROWS)))
    (first, slope), (second, _) = edge(x, y), edge(x, y)
    torch.testing.assert_close(slope, (first != 0) * 8 * x)
    assert 0 < (first != 0).sum() < first.numel()
    assert not torch.equal(first, second)
