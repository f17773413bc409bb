"""Fine-tuning by transformers: WEIGHTS TOKENS.npy RATE CHECKPOINTED. Prints its losses, peak and times as JSON."""

import json
import sys
import time

import numpy as np
import torch
import transformers

from benchmarks.pytorch.torch_peers import cpu_peak

weights, tokens, rate, checkpointed = sys.argv[1:]
no_dropout = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
model = transformers.AutoModelForCausalLM.from_pretrained(weights, use_cache=False, **no_dropout).train()
if json.loads(checkpointed):
    model.gradient_checkpointing_enable()
optimizer = torch.optim.SGD(model.parameters(), float(rate))
batches = torch.from_numpy(np.load(tokens)).long()


def step(batch: torch.Tensor) -> float:
    loss = model(batch[:, :-1], labels=batch[:, :-1], shift_labels=batch[:, 1:].contiguous()).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


losses, seconds = [], []
for batch in batches:
    start = time.perf_counter()
    losses.append(step(batch))
    seconds.append(time.perf_counter() - start)
peak = cpu_peak(lambda: step(batches[0])) + sum(weight.nbytes for weight in model.parameters())
versions = f"transformers {transformers.__version__}, torch {torch.__version__}"
print(json.dumps({"losses": losses, "seconds": seconds, "peak": peak, "versions": versions}))
