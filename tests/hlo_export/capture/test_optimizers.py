import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler

from hlo_export import CaptureError, export_to_stablehlo
from tests.harness.training import ROWS, Learner, check_training, rows, usual_step


class Lion(optim.Optimizer):
    """Its first state is no zeros, and it counts in Python."""

    def __init__(self, weights):
        super().__init__(weights, {"lr": 0.05})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                state = self.state[weight]
                if len(state) == 0:
                    state["average"], state["count"] = weight.grad.clone(), 0
                state["count"] += 1
                state["average"].lerp_(weight.grad, 0.1)
                weight.sub_(state["average"].tanh(), alpha=group["lr"] / state["count"])


def in_groups(net):
    groups = [
        {"params": net[0].parameters(), "lr": 0.01, "weight_decay": 0.0},
        {"params": net[2].parameters()},
    ]
    return optim.AdamW(groups, lr=0.05, weight_decay=0.1)


def of(kind, **options):
    return lambda net: kind(net.parameters(), **options)


OPTIMIZERS = {
    "momentum": of(optim.SGD, lr=0.1, momentum=0.9),
    "nesterov": of(optim.SGD, lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.01, foreach=True),
    "dampening": of(optim.SGD, lr=0.1, momentum=0.9, dampening=0.5),
    "adam": of(optim.Adam, lr=0.05),
    "amsgrad": of(optim.Adam, lr=0.05, amsgrad=True, maximize=True, weight_decay=0.1, foreach=True),
    "fused": of(optim.AdamW, lr=0.05, fused=True),
    "tensor-rate": lambda net: optim.Adam(net.parameters(), lr=torch.tensor(0.05)),
    "groups": in_groups,
    "adadelta": of(optim.Adadelta),
    "adafactor": of(optim.Adafactor, weight_decay=0.1),
    "adagrad": of(optim.Adagrad, lr_decay=0.1, initial_accumulator_value=0.1),
    "adamax": of(optim.Adamax),
    "asgd": of(optim.ASGD),
    "nadam": of(optim.NAdam),
    "radam": of(optim.RAdam, lr=0.1, weight_decay=0.1),
    "quick-radam": of(optim.RAdam, lr=0.1, betas=(0.5, 0.9), decoupled_weight_decay=True, weight_decay=0.1),
    "rmsprop": of(optim.RMSprop, momentum=0.5, centered=True),
    "rprop": of(optim.Rprop),
    "own": of(Lion),
}


@pytest.mark.sampled(one_in=4)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_steps_as_in_pytorch(name):
    check_training(Learner(usual_step, OPTIMIZERS[name]), [rows(count) for count in (4, 1, 8, 3, 4, 2, 5, 6)])


def test_the_state_of_adam_is_named_after_the_weights_and_needs_no_gradients():
    artifact = check_training(Learner(usual_step, OPTIMIZERS["adam"]), on_xla=True)
    weights = [f"net.{layer}.{kind}" for layer in (0, 2) for kind in ("weight", "bias")]
    moments = [
        f"optimizer.state.{name}.{part}" for name in weights for part in ("step", "exp_avg", "exp_avg_sq")
    ]
    assert set(artifact.state) == {*weights, *moments}


def clears_last(self, x, y):
    loss = self.loss(x, y)
    loss.backward()
    self.optimizer.step()
    self.zero_grad()
    return loss.item()


def keeps_zeros(self, x, y):
    self.optimizer.zero_grad(set_to_none=False)
    self.loss(x, y).backward()
    self.optimizer.step()
    return self.net(x).detach()


def with_a_closure(self, x, y):
    def closure():
        self.optimizer.zero_grad()
        (loss := self.loss(x, y)).backward()
        return loss

    return self.optimizer.step(closure)


def clips(self, x, y):
    self.optimizer.zero_grad()
    (self.loss(x, y) * 10).backward()
    norm = nn.utils.clip_grad_norm_(self.parameters(), 0.5)
    nn.utils.clip_grad_value_(self.parameters(), 0.1, foreach=True)
    self.optimizer.step()
    return norm


def accumulates(self, x, y):
    (loss := self.loss(x, y)).backward()
    self.calls = getattr(self, "calls", 0) + 1
    if self.calls % 2 == 0:
        self.optimizer.step()
        self.optimizer.zero_grad()
    return loss.detach()


def never_clears(self, x, y):
    self.loss(x, y).backward()
    self.optimizer.step()
    return self.net(x).detach()


def only_if_it_can(self, x, y):
    loss = self.loss(x, y)
    if loss.requires_grad:
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
    return loss.detach()


def only_on_several_rows(self, x, y):
    return usual_step(self, x, y) if len(x) != 4 else self.loss(x, y).detach()


def by_hand(self, x, y):
    self.zero_grad()
    self.loss(x, y).backward()
    for weight in self.net[0].parameters():
        weight.data -= 0.1 * weight.grad
    with torch.no_grad():
        weights = list(self.net[2].parameters())
        slopes = torch._foreach_div([each.grad for each in weights], [2.0, 3.0])
        torch._foreach_addcmul_(weights, slopes, torch._foreach_norm(slopes), -0.5)
    return self.net(x).detach()


def freezes_for_a_while(self, x, y):
    self.net[0].requires_grad_(False)
    loss = usual_step(self, x, y)
    self.net[0].requires_grad_(True)
    return loss


STEPS = [
    clears_last,
    keeps_zeros,
    with_a_closure,
    clips,
    accumulates,
    never_clears,
    only_if_it_can,
    only_on_several_rows,
    by_hand,
    freezes_for_a_while,
]


@pytest.mark.sampled(one_in=4)
@pytest.mark.parametrize("has_trained", [False, True])
@pytest.mark.parametrize("step", STEPS)
def test_a_step_converts_as_it_is_written(step, has_trained):
    model = Learner(step, OPTIMIZERS["momentum"])
    if has_trained:
        usual_step(model, *rows(5))
    check_training(model)


def test_a_model_that_looks_into_the_state_finds_none_before_the_first_step():
    class WarmsUp(Learner):
        def loss(self, x, y):
            return super().loss(x, y) * (1 if self.optimizer.state else 0.1)

    check_training(WarmsUp(usual_step, OPTIMIZERS["momentum"]))


@pytest.mark.parametrize("has_state", [lambda it: it.state, lambda it: it.state_dict()["state"]])
def test_a_helper_that_looks_into_the_state_needs_a_first_step(has_state):
    class WarmsUp(Learner):
        def loss(self, x, y):
            return super().loss(x, y) * (1 if has_state(self.optimizer) else 0.1)

    model = WarmsUp(usual_step, OPTIMIZERS["momentum"])
    with pytest.raises(CaptureError, match="has not taken a step yet"):
        export_to_stablehlo(model, rows(4))
    assert not model.optimizer.state
    usual_step(model, *rows(5))
    check_training(model)


def test_lbfgs_is_refused_by_name():
    model = Learner(with_a_closure, of(optim.LBFGS, max_iter=2))
    with pytest.raises(CaptureError, match=r"(?s)LBFGS loops.*optimizer\.step\(closure\)"):
        export_to_stablehlo(model, rows(4))
    assert not model.optimizer.state
    assert not model.optimizer._optimizer_step_pre_hooks


def test_a_frozen_layer_is_no_state():
    model = Learner(usual_step, OPTIMIZERS["momentum"])
    model.net[0].requires_grad_(False)
    assert not [name for name in check_training(model).state if "net.0" in name]


def scheduled(self, x, y):
    loss = usual_step(self, x, y)
    self.scheduler.step()
    return loss


SCHEDULERS = {
    "step": lambda optimizer: lr_scheduler.StepLR(optimizer, 2, 0.5),
    "exponential": lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.8),
    "warm-up": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: min(1.0, (step + 1) / 3)),
    "linear": lambda optimizer: lr_scheduler.LinearLR(optimizer, total_iters=3),
    "milestones": lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [1, 3]),
    "cosine": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 4),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_scheduler_goes_on_from_call_to_call(name):
    model = Learner(scheduled, OPTIMIZERS["adam" if name == "warm-up" else "momentum"])
    model.scheduler = SCHEDULERS[name](model.optimizer)
    check_training(model)


def test_a_loss_that_is_kept_for_a_later_backward_pass_is_refused():
    def step(self, x, y):
        self.total = self.total + self.loss(x, y)
        if len(x) == 8:
            self.total.backward()
            self.optimizer.step()
            self.total = torch.zeros(())
        return self.total.detach()

    model = Learner(step)
    model.total = torch.zeros(())
    with pytest.raises(CaptureError, match="would go through total into an earlier call"):
        export_to_stablehlo(model, rows(8), dynamic_shapes=(ROWS, ROWS))


def test_a_running_total_of_losses_stays_a_leaf():
    def step(self, x, y):
        self.optimizer.zero_grad()
        (loss := self.loss(x, y)).backward()
        self.optimizer.step()
        self.total += loss
        return self.total.detach().clone()

    model = Learner(step)
    model.register_buffer("total", torch.zeros(()))
    check_training(model)
