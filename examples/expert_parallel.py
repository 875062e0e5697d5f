"""Greedy generation with a mixture of experts from Hugging Face, whose experts are split over the ranks.

    pip install torch transformers
    peerheap launch -n 2 -- python examples/expert_parallel.py "The capital of France is" "One, two, three,"

Each rank takes one prompt, in turn, and keeps all of the model but the other ranks' experts. In float32 the tokens are
those of the unsplit model. The experts must be laid out as Mixtral's, as they are in Granite.
"""

import argparse
from typing import Any

import torch
import transformers
from torch import Tensor, nn

import peerheap


class SplitExperts(nn.Module):
    """Takes the place of a layer's experts, and keeps this rank's."""

    def __init__(self, experts: Any, plan: peerheap.Experts, dtype: torch.dtype) -> None:
        super().__init__()
        own = slice(plan.first_expert, plan.first_expert + plan.local_experts)
        self.plan, self.activation = plan, experts.act_fn
        self.gate_and_up = nn.Parameter(experts.gate_up_proj[own].to(dtype, copy=True))
        self.down = nn.Parameter(experts.down_proj[own].to(dtype, copy=True))

    def forward(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
        routed = self.plan.dispatch(x.contiguous(), expert_ids.contiguous())
        out = routed.tokens
        if self.plan.local_experts != 0:
            gate, up = torch._grouped_mm(routed.tokens, self.gate_and_up.mT, routed.offsets).chunk(2, -1)
            out = torch._grouped_mm(self.activation(gate) * up, self.down.mT, routed.offsets)
        y: Tensor = self.plan.combine(routed, out, weights.contiguous())
        return y


def split_experts(model: Any, comm: peerheap.Communicator, max_tokens: int, dtype: torch.dtype) -> None:
    holders = [it for it in model.modules() if hasattr(getattr(it, "experts", None), "gate_up_proj")]
    if not holders:
        raise SystemExit(f"{model.name_or_path} has no experts that are laid out as Mixtral's")
    experts, _, hidden = holders[0].experts.gate_up_proj.shape
    plan = comm.experts(experts, model.config.num_experts_per_tok, hidden, max_tokens, dtype)  # one for all layers
    for holder in holders:
        holder.experts = SplitExperts(holder.experts, plan, dtype)


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompts", nargs="*", default=["The capital of France is"])
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="a name, or a folder")
    parser.add_argument("--tokens", type=int, default=16, help="how many to generate")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    prompts = [tokenizer.encode(prompt) for prompt in arguments.prompts]
    if not all(prompts):
        raise SystemExit("a prompt has no tokens")
    with peerheap.init(arguments.device) as comm:
        dtype = getattr(torch, arguments.dtype)
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(arguments.model)
        split_experts(model, comm, max(map(len, prompts)), dtype)
        model.to(comm.device, dtype)

        # All ranks take the same number of steps, since each is collective. So none stops at the end of a text.
        tokens = prompts[comm.rank % len(prompts)]
        fresh, cache = tokens, None
        for _ in range(arguments.tokens):
            step = model(torch.tensor([fresh], device=comm.device), past_key_values=cache, use_cache=True)
            fresh, cache = [int(step.logits[0, -1].argmax())], step.past_key_values
            tokens = tokens + fresh
        print(f"rank {comm.rank}: {tokenizer.decode(tokens)!r} {tokens}\n", end="", flush=True)


if __name__ == "__main__":
    main()
