"""Answers a question with a language model that onnxruntime-genai's builder has written.

    python -m onnxruntime_genai.models.builder -m HuggingFaceTB/SmolLM2-135M-Instruct \\
        -p int4 -e cpu -o smollm2
    python examples/generate_onnx.py smollm2 "Why is the sky blue?"
"""

import sys

import numpy as np
from transformers import AutoTokenizer

from fusec.onnx import InferenceSession, OrtValue

NEW_TOKENS, HEAD_SIZE = 200, 64

folder, question = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained(folder)
chat = [{"role": "user", "content": question}]
new = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]

session = InferenceSession(f"{folder}/model.onnx")
binding = session.io_binding()
binding.bind_output("logits")
for past in (x for x in session.get_inputs() if x.name.startswith("past_key_values")):
    shape = 1, past.shape[1], len(new) + NEW_TOKENS, HEAD_SIZE
    cache = OrtValue.ortvalue_from_shape_and_type(shape, np.float32)
    binding.bind_ortvalue_input(past.name, cache)  # One buffer for both, so a token adds a row.
    binding.bind_ortvalue_output(past.name.replace("past_key_values", "present"), cache)

for length in range(len(new), len(new) + NEW_TOKENS):
    binding.bind_cpu_input("input_ids", np.array([new]))
    binding.bind_cpu_input("attention_mask", np.ones((1, length), np.int64))
    session.run_with_iobinding(binding)
    new = [binding.get_outputs()[0].numpy()[0, -1].argmax()]
    if new == [tokenizer.eos_token_id]:
        break
    print(tokenizer.decode(new), end="", flush=True)
print()
