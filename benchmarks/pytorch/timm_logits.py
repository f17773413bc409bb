"""timm's logits for some photos. It needs torch and timm, which the zoo does not. It takes NAME OUT FILE..."""

import sys

import numpy as np
import timm
import torch
from PIL import Image

name, out, *files = sys.argv[1:]
model = timm.create_model(f"hf-hub:{name}", pretrained=True).eval()
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
with torch.no_grad():
    np.save(out, model(torch.stack([transform(Image.open(file).convert("RGB")) for file in files])).numpy())
print(f"timm {timm.__version__}, torch {torch.__version__}")
