"""Greedy generation with a Llama-style model or a GPT-2 that is split over the ranks, on GPUs if there are any.

    pip install torch transformers
    torchrun --standalone --nproc-per-node 4 examples/tensor_parallel/generate.py "The capital of France is"

In float32 the tokens are those of the unsplit model.
"""

import argparse
import json
import os
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import peerheap
from decoding import Decoder, Model, Team, Weights
from gpt2 import Gpt2
from llama import Llama, Shapes, random_weights
from teams import InProcessGroup, OnPeerheap, blocks_beside_a_model


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompt", nargs="?", default="The capital of France is")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on Hugging Face, or a folder"
    )
    parser.add_argument(
        "--random",
        type=int,
        metavar="LAYERS",
        help="instead, random weights in the shapes of Llama-3.2-1B, which has 16 layers",
    )
    parser.add_argument("--tokens", type=int, default=32, help="how many to generate")
    parser.add_argument("--backend", choices=["peerheap", "nccl", "gloo"], default="peerheap")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    if arguments.tokens < 2:
        parser.error("--tokens must be at least 2")
    if arguments.backend == "nccl" and arguments.device == "cpu":
        parser.error("NCCL needs GPUs")
    if arguments.backend != "peerheap" and "MASTER_ADDR" not in os.environ:
        parser.error(f"start the ranks with torchrun to use {arguments.backend}")
    return arguments


def load(model: str) -> tuple[dict[str, Any], Weights, Any]:
    """Its config.json, its weights and its tokenizer."""
    from huggingface_hub import snapshot_download
    from safetensors import safe_open
    from tokenizers import Tokenizer

    folder = Path(
        model if Path(model).is_dir() else snapshot_download(model, allow_patterns=["*.json", "*.safetensors"])
    )
    files = [safe_open(path, "pt") for path in folder.glob("*.safetensors")]
    # Some GPT-2s have the prefix, and some do not.
    holding = {name.removeprefix("transformer."): (file, name) for file in files for name in file.keys()}  # noqa: SIM118

    def read(name: str, shape: tuple[int, ...]) -> torch.Tensor:
        if name not in holding:
            raise ValueError(f"no safetensors file in {folder} has {name}")
        file, full_name = holding[name]
        tensor: torch.Tensor = file.get_tensor(full_name)
        if tensor.shape != shape:
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}, and config.json says {shape}")
        return tensor

    return json.loads((folder / "config.json").read_text()), read, Tokenizer.from_file(str(folder / "tokenizer.json"))


def join(backend: str, device: str) -> tuple[Team, torch.device]:
    if backend == "peerheap":
        ranks_here, gpus = int(os.environ.get("LOCAL_WORLD_SIZE", "1")), max(torch.cuda.device_count(), 1)
        blocks = blocks_beside_a_model(-(-ranks_here // gpus)) if device == "cuda" else 0
        comm = peerheap.init(device, max_blocks=blocks)
        return OnPeerheap(comm), torch.device(comm.device)
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group(backend)
    return InProcessGroup(), torch.device(device)


@torch.inference_mode()
def main() -> None:
    arguments = parse()
    team, device = join(arguments.backend, arguments.device)
    config, weights, tokenizer = ({}, random_weights(device), None) if arguments.random else load(arguments.model)
    prompt = tokenizer.encode(arguments.prompt).ids if tokenizer else list(arguments.prompt.encode())
    if not prompt:
        raise SystemExit("the prompt has no tokens")

    common = weights, team, len(prompt) + arguments.tokens, device, getattr(torch, arguments.dtype)
    model: Model
    if config.get("model_type") == "gpt2":
        model = Gpt2(config, *common)
    else:
        model = Llama(Shapes(layers=arguments.random) if arguments.random else Shapes.read(config), *common)
    graph = device.type == "cuda" and arguments.backend != "gloo"
    decoder = Decoder(model, torch.tensor(prompt, device=device), arguments.tokens, graph)
    decoder.tokens.cpu()  # waits for the prompt
    start = time.perf_counter()
    for _ in range(arguments.tokens - 1):
        decoder.step()
    tokens = decoder.tokens.tolist()
    rate = (arguments.tokens - 1) / (time.perf_counter() - start)
    if isinstance(team, OnPeerheap):
        team.comm.synchronize()  # raises if a rank was lost
    if team.rank == 0:
        print(tokenizer.decode(tokens) if tokenizer else "(random weights)")
        print(f"tokens: {tokens[len(prompt) :]}")
        print(f"{rate:.1f} tokens a second, on {team.size} ranks with {arguments.backend} on {device.type}")
    if dist.is_initialized():
        del decoder  # NCCL would wait for its graph
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
