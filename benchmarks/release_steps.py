"""The steps that `pages/release.py` measures. As a script, it takes one of them with whichever `zoo` is on the path."""

import json
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import zoo
from zoo.memory.trace import trace_step


class Case(NamedTuple):
    build: Callable[[], Any]
    batch_size: int
    input_shape: tuple[int, ...] | None = None
    xla: bool = False


def _streamed() -> Any:
    return zoo.stream(zoo.blocks.freeze_norms(zoo.resnet50(input_shape=(640, 640, 3), checkpoint=True)), 320)


CASES = {
    "DenseNet-121, `True`": Case(lambda: zoo.densenet121(checkpoint=True), 4),
    "BERT-base, `True`": Case(lambda: zoo.bert_base(classes=2, checkpoint=True), 1, (256,)),
    "BERT-base, `'memory'`": Case(lambda: zoo.bert_base(classes=2, checkpoint="memory"), 1, (256,)),
    "BERT-base, `True`, XLA": Case(lambda: zoo.bert_base(classes=2, checkpoint=True), 1, (256,), xla=True),
    "DenseNet-BC-40, `True`, XLA": Case(lambda: zoo.densenet_cifar(40, checkpoint=True), 32, xla=True),
    "ResNet-50, `'speed'`": Case(lambda: zoo.resnet50(checkpoint="speed"), 4),
    "ResNet-50, `True`": Case(lambda: zoo.resnet50(checkpoint=True), 4),
    "ResNet-50, `'memory'`": Case(lambda: zoo.resnet50(checkpoint="memory"), 4),
    "ResNet-50 at 640×640, streamed": Case(_streamed, 1),
    "CycleGAN at 64×64, `True`": Case(lambda: zoo.cyclegan(input_shape=(64, 64, 3), checkpoint=True), 1),
}


def main(name: str) -> None:
    case, start = CASES[name], time.perf_counter()
    step = trace_step(case.build(), case.batch_size, input_shape=case.input_shape, xla=case.xla)
    step.run(step.batch())
    print(json.dumps(time.perf_counter() - start), flush=True)
    for _ in sys.stdin:
        measured = step.measure(steps=1)
        print(json.dumps([measured.peak_bytes, measured.step_seconds]), flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
