"""Fine-tuning ResNet-18 in the stock LiteRT interpreter. Usage: python fine_tuning.py [timm's model id]

It needs timm and matplotlib, and writes learner.tflite and fine-tuning.svg.
"""

import math
import sys

import matplotlib.pyplot as plt
import timm
import torch
import torch.nn.functional as F
from ai_edge_litert.interpreter import Interpreter
from torch.export import Dim

import hlo_export

CLASSES, STEPS, SIDE = 4, 40, 64


class Learner(torch.nn.Module):
    def __init__(self, name):
        super().__init__()
        self.net = timm.create_model(name, pretrained=True, num_classes=CLASSES).eval().requires_grad_(False)
        self.learning = torch.nn.ModuleList([self.net.layer4[-1], self.net.fc]).requires_grad_(True)
        self.optimizer = torch.optim.SGD(self.learning.parameters(), lr=0.02, momentum=0.9)

    def learn(self, images, labels):
        self.learning.train()
        self.optimizer.zero_grad()
        loss = F.cross_entropy(self.net(images), labels)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.learning.parameters(), 1.0)
        self.optimizer.step()
        self.learning.eval()
        return {"loss": loss.detach()}

    @torch.no_grad()
    def predict(self, images):
        return {"labels": self.net(images).argmax(1)}


def stripes(count):
    """Noisy pictures of stripes, whose class is their direction."""
    labels = torch.randint(CLASSES, (count,))
    angle = (labels * math.pi / CLASSES).view(-1, 1, 1, 1)
    rate, phase = torch.rand(2, count, 1, 1, 1)
    across = angle.cos() * torch.arange(SIDE) + angle.sin() * torch.arange(SIDE)[:, None]
    return (across * (0.3 + 0.5 * rate) + 6 * phase).sin() + 0.3 * torch.randn(count, 3, SIDE, SIDE), labels


torch.manual_seed(0)
model = Learner(sys.argv[1] if len(sys.argv) > 1 else "resnet18.a1_in1k")
images, labels = stripes(8)
batch = {0: Dim("batch", min=1, max=64)}
methods = hlo_export.export_methods(
    model,
    {"learn": (images, labels), "predict": (images,)},
    dynamic_shapes={"learn": (batch, batch), "predict": (batch,)},
)
hlo_export.to_tflite(methods, state="variables").save("learner.tflite")

# From here on the file needs nothing but LiteRT, which keeps the weights and the momentum between calls.
interpreter = Interpreter("learner.tflite")
learn, predict = map(interpreter.get_signature_runner, ("learn", "predict"))
test_images, test_labels = stripes(64)


def accuracy():
    return (predict(images=test_images.numpy())["labels"] == test_labels.numpy()).mean()


print(f"accuracy before: {accuracy():.0%}")
on_device, in_pytorch = [], []
for size in torch.randint(6, 17, (STEPS,)).tolist():
    images, labels = stripes(size)
    on_device.append(float(learn(images=images.numpy(), labels=labels.numpy())["loss"]))
    in_pytorch.append(float(model.learn(images, labels)["loss"]))
print(f"accuracy after {STEPS} steps: {accuracy():.0%}")
gap = max(abs(ours - theirs) for ours, theirs in zip(on_device, in_pytorch, strict=True))
print(f"loss from {on_device[0]:.3f} to {on_device[-1]:.3f}, within {gap:.0e} of PyTorch's")

figure, axes = plt.subplots(figsize=(6.4, 3.2), layout="constrained")
axes.plot(range(1, STEPS + 1), in_pytorch, color="0.7", linewidth=3, label="PyTorch")
axes.plot(range(1, STEPS + 1), on_device, "o", color="tab:blue", markersize=4, label="LiteRT")
axes.set(xlabel="Step, with a batch of 6 to 16 pictures", ylabel="Loss", ylim=(0, None))
axes.spines[["top", "right"]].set_visible(False)
axes.legend(frameon=False)
figure.savefig("fine-tuning.svg", metadata={"Date": None})
