"""examples/tensor_parallel against Hugging Face's own, unsplit model."""

import os
import sys
from pathlib import Path

import pytest
import torch

from programs import run
from real_nccl import real_nccl

EXAMPLE = Path(__file__).parents[2] / "examples" / "tensor_parallel" / "generate.py"
PROMPT, COUNT = "The capital of France is", 12
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def generated(ranks, *options):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}", EXAMPLE]
    settings = {**os.environ, "OMP_NUM_THREADS": "1", "PEERHEAP_TIMEOUT": "120"}
    status, output = run(*command, PROMPT, f"--tokens={COUNT}", *options, env=settings)
    assert status == 0 and "tokens a second" in output, output
    return output.partition("tokens: ")[2].splitlines()[0]


def unsplit(folder):
    import tokenizers
    import transformers

    prompt = torch.tensor([tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json").encode(PROMPT).ids])
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.inference_mode():
        for _ in range(COUNT):
            prompt = torch.cat([prompt, model(prompt).logits[:, -1:].argmax(-1)], 1)
    return str(prompt[0, -COUNT:].tolist())


@pytest.fixture(scope="module", params=["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
def pretrained(request):
    """A name and its tokens. The first has 9 heads in 3 groups, which neither 2 nor 4 ranks divide."""
    from huggingface_hub import snapshot_download

    try:
        folder = snapshot_download(request.param, allow_patterns=["*.json", "*.safetensors"])
    except Exception as error:
        pytest.skip(f"the model cannot be downloaded: {type(error).__name__}")
    return request.param, unsplit(folder)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("ranks", [2, 4])
def test_a_pretrained_model_gives_the_unsplit_tokens(pretrained, device, ranks):
    name, tokens = pretrained
    assert generated(ranks, f"--model={name}", f"--device={device}") == tokens


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_folder_with_random_weights_does_on_both_back_ends(kind, device, tmp_path):
    """The Llama has scaled positions and its own head."""
    import tokenizers
    import transformers

    rope = {"rope_type": "llama3", "rope_theta": 100.0, "factor": 8.0, "original_max_position_embeddings": 32}
    config = transformers.LlamaConfig(
        vocab_size=101,
        hidden_size=64,
        intermediate_size=90,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.3,
        rope_parameters={**rope, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    )
    if kind == "gpt2":
        sizes = {"vocab_size": 101, "n_embd": 48, "n_inner": 91, "n_layer": 2, "n_head": 3}
        config = transformers.GPT2Config(**sizes, initializer_range=0.3, bos_token_id=0, eos_token_id=0)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(PROMPT.split())}))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    for backend in ("peerheap", "gloo"):
        assert generated(2, f"--model={tmp_path}", f"--device={device}", f"--backend={backend}") == unsplit(tmp_path)


@pytest.mark.gpu
def test_random_weights_give_the_same_tokens_on_one_rank_and_four():
    assert generated(1, "--random=2") == generated(4, "--random=2")


@pytest.mark.gpu
def test_nccl_gives_the_same_tokens():
    real_nccl(2)
    assert generated(2, "--random=2", "--backend=nccl") == generated(2, "--random=2")
