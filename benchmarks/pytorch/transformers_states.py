"""transformers' own tokens, hidden states and logits: WEIGHTS OUT.npz PAIRS_AS_JSON. Prints the versions."""

import json
import sys

import numpy as np
import torch
import transformers

weights, out, pairs = sys.argv[1:]
tokenizer = transformers.BertTokenizer.from_pretrained(weights)
inputs = tokenizer(*map(list, zip(*json.loads(pairs), strict=True)), padding=True, return_tensors="pt")
with torch.no_grad():
    outputs = transformers.BertModel.from_pretrained(weights).eval()(**inputs)
    logits = transformers.BertForMaskedLM.from_pretrained(weights).eval()(**inputs).logits
np.savez(
    out,
    token_ids=inputs["input_ids"],
    segment_ids=inputs["token_type_ids"],
    padding_mask=inputs["attention_mask"],
    sequence_output=outputs.last_hidden_state,
    pooled_output=outputs.pooler_output,
    logits=logits,
)
print(f"transformers {transformers.__version__}, torch {torch.__version__}")
