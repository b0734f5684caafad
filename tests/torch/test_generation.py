"""transformers' `generate` on small random models, and with `--models` on published ones."""

import copy
import runpy

import pytest
import torch
import transformers as hf
from support import EXAMPLES
from torch_support import check, compiled

from fusec.api.torch import backend
from fusec.frontends.torch.parts import Part

_TOKENS = {"vocab_size": 61, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
STATIC = {"cache_implementation": "static"}
_LLAMA = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,
    **_TOKENS,
}


@pytest.fixture
def steps(monkeypatch):
    """Collects the steps of each graph that is compiled."""
    graphs, steps_of = [], backend.steps_of
    monkeypatch.setattr(backend, "steps_of", lambda *x: graphs.append(steps_of(*x)) or graphs[-1])
    return graphs


def in_torch(graphs):
    return [step for steps in graphs for step in steps if not isinstance(step, Part)]


def llama(**sizes):
    return hf.LlamaForCausalLM(hf.LlamaConfig(**_LLAMA | sizes))


def qwen():
    return hf.Qwen3ForCausalLM(hf.Qwen3Config(head_dim=16, **_LLAMA))


def gpt2():
    sizes = {"n_embd": 32, "n_layer": 1, "n_head": 2, "initializer_range": 0.2}
    return hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, **_TOKENS))


def whisper():
    sides = {"layers": 1, "attention_heads": 2, "ffn_dim": 48}
    sizes = {f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in sides.items()}
    sizes |= {"d_model": 32, "num_mel_bins": 8, "max_source_positions": 20, "init_std": 0.2}
    tokens = _TOKENS | {"eos_token_id": 2, "decoder_start_token_id": 1}
    config = hf.WhisperConfig(begin_suppress_tokens=None, **sizes, **tokens)
    return hf.WhisperForConditionalGeneration(config)


def prompts(*lengths):
    """Returns a batch that is padded on the left."""
    mask = torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]
    return {"input_ids": torch.randint(3, 61, mask.shape) * mask, "attention_mask": mask.long()}


def with_fusec(model, dynamic=None, **options):
    model = copy.deepcopy(model.eval())
    for module in (model, *([model.get_encoder()] if model.config.is_encoder_decoder else [])):
        module.forward = compiled(module.forward, dynamic, **options)
    return model


def generate(model, feeds, count=4, **options):
    options |= {"max_new_tokens": count, "min_new_tokens": count, "do_sample": False}
    result = model.generate(**feeds, return_dict_in_generate=True, output_logits=True, **options)
    return result.sequences.tolist(), torch.stack(result.logits)


def check_generation(ours, eager, feeds, **options):
    (tokens, logits), (expected, exact) = (generate(x, feeds, **options) for x in (ours, eager))
    assert tokens == expected
    torch.testing.assert_close(logits, exact, rtol=0, atol=1e-4 * exact.abs().max().item())


def test_equal_layers_compile_once_and_a_second_prompt_compiles_nothing(steps):
    model = llama(
        hidden_size=256, intermediate_size=1024, num_hidden_layers=3, initializer_range=0.05
    )
    ours = with_fusec(model, dynamic=True)
    check_generation(ours, model, prompts(7))
    check_generation(ours, model, prompts(12))
    assert not in_torch(steps)
    assert [len(parts) for parts in steps] == [5, 5]
    assert [len({part.key for part in parts}) for parts in steps] == [3, 3]


def test_frozen_layers_share_parts_whose_symbols_differ():
    model = llama(
        hidden_size=256, intermediate_size=1024, num_hidden_layers=3, initializer_range=0.05
    )
    ours = with_fusec(model, freeze=True)
    check_generation(ours, model, prompts(7))
    check_generation(ours, model, prompts(12))


@pytest.mark.parametrize(
    ("make", "options"),
    [(qwen, {}), (qwen, STATIC | {"num_beams": 2}), (gpt2, {"num_beams": 2}), (gpt2, STATIC)],
)
def test_a_padded_batch_gives_eagers_tokens(make, options, steps):
    model = make()
    check_generation(with_fusec(model), model, prompts(7, 4), **options)
    assert steps and not in_torch(steps)


@pytest.mark.parametrize("options", [{}, STATIC])
def test_whisper_gives_eagers_tokens(options, steps):
    model, feeds = whisper(), {"input_features": torch.randn(2, 8, 40)}
    check_generation(with_fusec(model), model, feeds, **options)
    assert steps and not in_torch(steps)


def test_bfloat16_is_as_near_to_float32_as_eager_is(steps):
    model, feeds = llama().bfloat16(), prompts(7)
    # The tokens are forced, since rounding may break a tie either way.
    options = STATIC | {"prefix_allowed_tokens_fn": lambda _, ids: [len(ids)]}
    versions = with_fusec(model), model, copy.deepcopy(model).float()
    ours, eager, exact = (generate(each, feeds, **options)[1] for each in versions)
    assert (ours - exact).norm() <= 2 * (eager - exact).norm()
    assert steps and not in_torch(steps)


@pytest.mark.parametrize(
    ("empty", "x", "is_fused"),
    [
        (torch.empty(0), torch.randn(2, 5, 3, 4).transpose(1, 2), True),
        (torch.empty(2, 3, 0, 4), torch.randn(2, 3, 5, 4), True),
        (torch.empty(0, dtype=torch.float64), torch.randn(2, 3, 5, 4), False),
        (torch.empty(0), torch.randn(2, 5, 4, 3).permute(0, 3, 1, 2), False),
    ],
)
def test_cat_leaves_out_an_empty_tensor_unless_it_decides_the_layout(empty, x, is_fused, steps):
    check(lambda empty, x: torch.cat([empty, x], 2), empty, x)
    assert (not in_torch(steps)) == is_fused


@pytest.fixture
def published(request):
    if not request.config.option.models:
        pytest.skip("it needs --models")


@pytest.mark.parametrize("options", [{}, STATIC])
def test_whisper_tiny_gives_eagers_tokens(options, published, steps):
    model = hf.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    chirp = (torch.arange(48_000) ** 1.3 / 300).sin().numpy()
    extractor = hf.AutoFeatureExtractor.from_pretrained("openai/whisper-tiny")
    feeds = extractor(chirp, sampling_rate=16_000, return_tensors="pt")
    check_generation(with_fusec(model), model, feeds, count=12, language="en", **options)
    assert not in_torch(steps)


def test_the_chat_example_gives_eagers_answers(published, steps, monkeypatch):
    def chat():
        lines = iter(["What is the capital of France?", "Name three rivers there.", ""])
        monkeypatch.setattr("builtins.input", lambda _: next(lines))
        return runpy.run_path(str(EXAMPLES / "chat.py"))["chat"]

    ours = chat()
    with torch.compiler.set_stance("force_eager"):
        assert ours == chat()
    assert "Paris" in ours[1]["content"]
    assert len(steps) == 2 and not in_torch(steps)


def test_smollm2_gives_eagers_tokens_with_a_static_cache(published, steps):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    feeds = hf.AutoTokenizer.from_pretrained(name)("Once upon a time", return_tensors="pt")
    check_generation(with_fusec(model), model, feeds, count=32, **STATIC)
    assert not in_torch(steps)
