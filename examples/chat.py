"""Chats with SmolLM2, compiled by fusec. An empty line ends the chat.

It needs the `torch` extra and transformers, and downloads HuggingFaceTB/SmolLM2-135M-Instruct.
The first answer waits while torch traces the model.
"""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"

tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
model.forward = torch.compile(model.forward, backend="fusec", dynamic=True)
streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)

chat = []
while question := input("> "):
    chat.append({"role": "user", "content": question})
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    tokens = model.generate(**prompt, max_new_tokens=200, streamer=streamer)
    answer = tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)
    chat.append({"role": "assistant", "content": answer})
