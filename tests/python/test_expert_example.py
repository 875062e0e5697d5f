"""examples/expert_parallel.py against Hugging Face's own, unsplit model."""

import os
import re
import sys
from pathlib import Path

import pytest
import torch

from programs import run

EXAMPLE = Path(__file__).parents[2] / "examples" / "expert_parallel.py"
PROMPTS, COUNT = ["The capital of France is", "France is"], 6


def generated(ranks, model, device):
    launch = sys.executable, "-m", "peerheap", "launch", "-n", str(ranks), "--", sys.executable
    options = f"--model={model}", f"--tokens={COUNT}", f"--device={device}"
    status, output = run(*launch, EXAMPLE, *PROMPTS, *options, env={**os.environ, "OMP_NUM_THREADS": "1"})
    assert status == 0, output
    return [tokens for _, tokens in sorted(re.findall(r"rank (\d): .* (\[[\d, ]+\])\n", output))]


def unsplit(name):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    for prompt in PROMPTS:
        tokens = torch.tensor([tokenizer.encode(prompt)])
        with torch.inference_mode():
            for _ in range(COUNT):
                tokens = torch.cat([tokens, model(tokens).logits[:, -1:].argmax(-1)], 1)
        yield str(tokens[0].tolist())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_random_experts_that_do_not_divide_give_the_unsplit_tokens(device, tmp_path):
    import tokenizers
    import transformers

    sizes = {"vocab_size": 101, "hidden_size": 64, "intermediate_size": 48, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.GraniteMoeConfig(
        **sizes, **heads, num_local_experts=5, num_experts_per_tok=2, initializer_range=0.3
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(PROMPTS[0].split())}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    assert generated(2, tmp_path, device) == list(unsplit(tmp_path))


@pytest.mark.skipif("PEERHEAP_SOAK" not in os.environ, reason="set PEERHEAP_SOAK to download a model of 2.7 GB")
def test_granite_gives_the_unsplit_tokens():
    name = "ibm-granite/granite-3.1-1b-a400m-instruct"
    expected = list(unsplit(name))
    assert generated(2, name, "cuda" if torch.cuda.is_available() else "cpu") == expected
