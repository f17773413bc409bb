"""The peers' networks in PyTorch, with its own checkpointing: `torch_peers.py NAME BATCH SIZE`.

It needs the `peers` extra. It prints one line of JSON with its versions, peaks and errors. Then, for each line "plain"
or "checkpointed" that it reads, it takes that step and prints the seconds.
"""

import copy
import itertools
import json
import sys
import time
from collections.abc import Iterable

import timm
import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint


class Generator(nn.Module):
    """CycleGAN's, with the cuts of the Keras peer."""

    def __init__(self) -> None:
        super().__init__()

        def unit(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Sequential:
            padding = "reflect" if stride == 1 else "zeros"
            conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, padding_mode=padding)
            return nn.Sequential(conv, nn.InstanceNorm2d(outputs), nn.ReLU(inplace=True))

        def up(inputs: int) -> nn.Sequential:
            conv = nn.ConvTranspose2d(inputs, inputs // 2, 3, 2, 1, 1)
            return nn.Sequential(conv, nn.InstanceNorm2d(inputs // 2), nn.ReLU(inplace=True))

        self.down = nn.ModuleList([unit(3, 64, 7), unit(64, 128, 3, 2), unit(128, 256, 3, 2)])
        self.residual = nn.ModuleList(nn.Sequential(unit(256, 256, 3), unit(256, 256, 3)[:2]) for _ in range(9))
        self.up = nn.ModuleList([up(256), up(128), nn.Sequential(unit(64, 3, 7)[0], nn.Tanh())])
        self.recomputes = False

    def set_grad_checkpointing(self) -> None:
        self.recomputes = True

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for block in (*self.down, *self.residual, *self.up):
            y = checkpoint(block, x, use_reentrant=False) if self.recomputes else block(x)
            x = x + y if block in self.residual else y
        return x


def built(name: str, batch_size: int, size: int) -> tuple[nn.Module, nn.Module, torch.Tensor]:
    """The plain network, a checkpointed copy, and a batch."""
    if name == "bert":
        plain = transformers.BertForSequenceClassification(transformers.BertConfig(num_hidden_layers=4))
        recomputed = copy.deepcopy(plain)
        recomputed.gradient_checkpointing_enable()
        return plain.train(), recomputed.train(), torch.ones(batch_size, size, dtype=torch.long)
    # Channels come last where that is faster on a CPU. Instance norm would convert them back each time.
    layout = torch.contiguous_format if name == "generator" else torch.channels_last
    plain = (Generator() if name == "generator" else timm.create_model(name)).to(memory_format=layout)
    recomputed = copy.deepcopy(plain)
    recomputed.set_grad_checkpointing()
    return plain, recomputed, torch.rand(batch_size, 3, size, size).to(memory_format=layout)


def step(model: nn.Module, x: torch.Tensor) -> None:
    torch.manual_seed(1)
    y = model(x)
    y = getattr(y, "logits", y)
    (y * torch.randn(y.shape)).mean().backward()


def peak_bytes(model: nn.Module, x: torch.Tensor) -> int:
    """Of the allocator during one step, with the weights and the batch."""
    with torch.profiler.profile(profile_memory=True) as profile:
        step(model, x)
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return max(itertools.accumulate(changes)) + sum(y.nbytes for y in (*model.parameters(), *model.buffers(), x))


def joined(tensors: Iterable[torch.Tensor]) -> torch.Tensor:
    return torch.cat([torch.zeros(1), *(x.flatten() for x in tensors if x.is_floating_point())]).double()


def main(name: str, batch_size: int, size: int) -> None:
    torch.manual_seed(0)
    plain, recomputed, x = built(name, batch_size, size)
    models, before = {"plain": plain, "checkpointed": recomputed}, joined(plain.buffers())
    peaks = {key: peak_bytes(model, x) for key, model in models.items()}
    gradients = [joined(weight.grad for weight in model.parameters()) for model in models.values()]
    updates = [joined(model.buffers()) - before for model in models.values()]
    errors = [float((b - a).norm() / a.norm()) if a.any() else None for a, b in (gradients, updates)]
    versions = f"torch {torch.__version__}, timm {timm.__version__}, transformers {transformers.__version__}"
    print(json.dumps({"versions": versions, "peaks": peaks, "errors": errors}), flush=True)
    for line in sys.stdin:
        models[line.strip()].zero_grad()
        start = time.perf_counter()
        step(models[line.strip()], x)
        print(time.perf_counter() - start, flush=True)


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
