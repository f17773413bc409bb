"""The peers' networks in PyTorch, with its own checkpointing: `torch_peers.py NAME BATCH SIZE [DEVICE]`.

It needs the `peers` extra. It prints one line of JSON with its versions, peaks and errors. Then, for each line "plain"
or "checkpointed" that it reads, it takes that step and prints the seconds.
"""

import copy
import importlib
import itertools
import json
import sys
import time
from collections.abc import Callable, Iterable

import torch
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


class UNet(nn.Module):
    """With batch norm on images and instance norm on volumes, and the cuts of the Keras peer."""

    def __init__(self, axes: int) -> None:
        super().__init__()
        conv, up = getattr(nn, f"Conv{axes}d"), getattr(nn, f"ConvTranspose{axes}d")
        norm, widths = nn.BatchNorm2d if axes == 2 else nn.InstanceNorm3d, (32, 64, 128, 256, 512)

        def double(inputs: int, outputs: int) -> nn.Sequential:
            units = [(conv(each, outputs, 3, padding=1), norm(outputs, affine=True)) for each in (inputs, outputs)]
            return nn.Sequential(*(layer for unit in units for layer in (*unit, nn.LeakyReLU(inplace=True))))

        self.down = nn.ModuleList(double(*pair) for pair in itertools.pairwise((3 if axes == 2 else 1, *widths)))
        self.up = nn.ModuleList(nn.ModuleList([up(2 * n, n, 2, 2), double(2 * n, n)]) for n in widths[-2::-1])
        self.pool, self.head = getattr(nn, f"MaxPool{axes}d")(2), conv(widths[0], 3, 1)
        self.recomputes = False

    def set_grad_checkpointing(self) -> None:
        self.recomputes = True

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        def run(block: Callable[..., torch.Tensor], *inputs: object) -> torch.Tensor:
            return checkpoint(block, *inputs, use_reentrant=False) if self.recomputes else block(*inputs)

        skips = [run(self.down[0], x)]
        for block in self.down[1:]:
            skips.append(run(block, self.pool(skips[-1])))
        x = skips.pop()
        for pair in self.up:
            x = run(lambda pair, x, skip: pair[1](torch.cat([pair[0](x), skip], 1)), pair, x, skips.pop())
        return self.head(x)


def built(name: str, batch_size: int, size: int) -> tuple[nn.Module, nn.Module, torch.Tensor]:
    """The plain network, a checkpointed copy, and a batch."""
    if name == "bert":
        transformers = importlib.import_module("transformers")
        plain = transformers.BertForSequenceClassification(transformers.BertConfig(num_hidden_layers=4))
        recomputed = copy.deepcopy(plain)
        recomputed.gradient_checkpointing_enable()
        return plain.train(), recomputed.train(), torch.ones(batch_size, size, dtype=torch.long)
    # Channels come last where that is faster on a CPU. Instance norm would convert them back each time.
    layout = torch.contiguous_format if name in ("generator", "unet3d") else torch.channels_last
    own: dict[str, Callable[[], nn.Module]] = {
        "generator": Generator,
        "unet2d": lambda: UNet(2),
        "unet3d": lambda: UNet(3),
    }
    plain = (own[name]() if name in own else importlib.import_module("timm").create_model(name)).to(
        memory_format=layout
    )
    recomputed, shape = copy.deepcopy(plain), (1, size, size, size) if name == "unet3d" else (3, size, size)
    recomputed.set_grad_checkpointing()
    return plain, recomputed, torch.rand(batch_size, *shape).to(memory_format=layout)


def step(model: nn.Module, x: torch.Tensor) -> None:
    torch.manual_seed(1)
    y = model(x)
    y = getattr(y, "logits", y)
    (y * torch.randn_like(y)).mean().backward()
    if x.is_cuda:
        torch.cuda.synchronize()


def peak_bytes(model: nn.Module, x: torch.Tensor) -> int:
    """Of the allocator during one step, with the weights and the batch."""
    held = sum(y.nbytes for y in (*model.parameters(), *model.buffers(), x))
    if x.is_cuda:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step(model, x)
        return torch.cuda.max_memory_allocated() - before + held
    return cpu_peak(lambda: step(model, x)) + held


def cpu_peak(work: Callable[[], object]) -> int:
    """The most that `work` adds to what was held before it. On a CPU only the profiler can tell."""
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return max(itertools.accumulate(changes))


def joined(tensors: Iterable[torch.Tensor]) -> torch.Tensor:
    return torch.cat([torch.zeros(1), *(x.flatten().cpu() for x in tensors if x.is_floating_point())]).double()


def main(name: str, batch_size: int, size: int, device: str = "cpu") -> None:
    torch.manual_seed(0)
    plain, recomputed, x = (each.to(device) for each in built(name, batch_size, size))
    models, before = {"plain": plain, "checkpointed": recomputed}, joined(plain.buffers())
    peaks = {key: peak_bytes(model, x) for key, model in models.items()}
    updates = [joined(model.buffers()) - before for model in models.values()]
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for model in models.values():
            model.zero_grad()
            step(model, x)
    gradients = [joined(weight.grad for weight in model.parameters()) for model in models.values()]
    errors = [float((b - a).norm() / a.norm()) if a.any() else None for a, b in (gradients, updates)]
    used = [name for name in ("torch", "timm", "transformers") if name in sys.modules]
    versions = ", ".join(f"{name} {sys.modules[name].__version__}" for name in used)
    print(json.dumps({"versions": versions, "peaks": peaks, "errors": errors}), flush=True)
    for line in sys.stdin:
        models[line.strip()].zero_grad()
        start = time.perf_counter()
        step(models[line.strip()], x)
        print(time.perf_counter() - start, flush=True)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), *sys.argv[4:])
