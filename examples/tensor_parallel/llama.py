"""One rank's share of a Llama-style model, for greedy decoding of one sequence.

Ranks split the attention heads, the feed-forward units and the vocabulary. So each layer has two sums over the ranks,
and both come just before a residual and a norm. How those are done is left to a `Team`.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, scaled_dot_product_attention, silu

from decoding import Team, Weights, likeliest, share


@dataclass(frozen=True)
class Shapes:
    """The defaults are those of Llama-3.2-1B."""

    hidden: int = 2048
    units: int = 8192
    layers: int = 16
    heads: int = 32
    kv_heads: int = 8
    head_size: int = 64
    vocabulary: int = 128256
    eps: float = 1e-5
    tied: bool = True
    rope: tuple[tuple[str, Any], ...] = (("rope_theta", 500000.0),)

    @staticmethod
    def read(config: dict[str, Any]) -> "Shapes":
        rope = {"rope_theta": config.get("rope_theta", 1e4)}
        rope |= config.get("rope_scaling") or config.get("rope_parameters") or {}
        plain = not config.get("attention_bias") and not config.get("mlp_bias") and config.get("hidden_act") == "silu"
        kind = rope.get("rope_type", rope.get("type", "default"))
        if config.get("model_type") != "llama" or not plain or kind not in ("default", "llama3"):
            raise ValueError(
                "the model is neither a GPT-2 nor a Llama with no biases, SiLU, and plain or llama3 rotary positions"
            )
        heads = config["num_attention_heads"]
        return Shapes(
            hidden=config["hidden_size"],
            units=config["intermediate_size"],
            layers=config["num_hidden_layers"],
            heads=heads,
            kv_heads=config.get("num_key_value_heads") or heads,
            head_size=config.get("head_dim") or config["hidden_size"] // heads,
            vocabulary=config["vocab_size"],
            eps=config["rms_norm_eps"],
            tied=config.get("tie_word_embeddings", False),
            rope=tuple(rope.items()),
        )

    def frequencies(self) -> Tensor:
        rope = dict(self.rope)
        plain: Tensor = 1 / rope["rope_theta"] ** (torch.arange(0, self.head_size, 2) / self.head_size)
        if rope.get("rope_type") != "llama3":
            return plain
        # Slow rotations are slowed further, and there is a ramp between those and the fast ones.
        turns = rope["original_max_position_embeddings"] * plain / (2 * math.pi)
        fast = ((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])).clamp(0, 1)
        scaled: Tensor = (1 - fast) * plain / rope["factor"] + fast * plain
        return scaled


def random_weights(device: torch.device) -> Weights:
    """The same on every rank."""
    generator = torch.Generator(device)

    def make(name: str, shape: tuple[int, ...]) -> Tensor:
        if len(shape) == 1:
            return torch.ones(shape)
        generator.manual_seed(int.from_bytes(name.encode(), "little") % (2**61 - 1))
        return torch.randn(shape, device=device, generator=generator) * float(shape[1] ** -0.5)

    return make


class Llama:
    def __init__(
        self, shapes: Shapes, weights: Weights, team: Team, length: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        """`length` is the most tokens of a sequence."""
        if team.size > shapes.heads:
            raise ValueError(f"{team.size} ranks cannot split {shapes.heads} attention heads")
        self.shapes, self.team = shapes, team
        hidden, size = shapes.hidden, shapes.head_size
        heads, units, self._words = (share(n, team) for n in (shapes.heads, shapes.units, shapes.vocabulary))
        group = shapes.heads // shapes.kv_heads
        # Where ranks cut through a group of heads, each head gets its own copy of the group's keys and values.
        whole_groups = heads.start % group == 0 and heads.stop % group == 0
        kv_heads = [head // group for head in (heads[::group] if whole_groups else heads)]
        self._counts = [len(heads), len(kv_heads), len(kv_heads)]

        def own(x: Tensor) -> Tensor:
            return x.to(device, dtype, copy=True).contiguous()

        def read_layer(prefix: str) -> dict[str, Tensor]:
            def read(name: str, *shape: int) -> Tensor:
                return weights(f"{prefix}.{name}.weight", shape)

            def of_heads(name: str, count: int, which: list[int]) -> Tensor:
                return read(f"self_attn.{name}_proj", count * size, hidden).view(count, size, hidden)[which]

            keys_and_values = [of_heads(name, shapes.kv_heads, kv_heads) for name in "kv"]
            qkv = torch.cat([of_heads("q", shapes.heads, list(heads)), *keys_and_values]).flatten(0, 1)
            up = [read(f"mlp.{name}_proj", shapes.units, hidden)[units.start : units.stop] for name in ("gate", "up")]
            back = read("self_attn.o_proj", hidden, shapes.heads * size)[:, heads.start * size : heads.stop * size]
            return {
                "first_norm": own(read("input_layernorm", hidden)),
                "qkv": own(qkv),
                "back": own(back),
                "second_norm": own(read("post_attention_layernorm", hidden)),
                "up": own(torch.cat(up)),
                "down": own(read("mlp.down_proj", hidden, shapes.units)[:, units.start : units.stop]),
                "cache": torch.zeros(2, 1, len(kv_heads), length, size, device=device, dtype=dtype),
            }

        self._layers = [read_layer(f"model.layers.{index}") for index in range(shapes.layers)]
        self._last_norm = own(weights("model.norm.weight", (hidden,)))
        self._embedding = own(weights("model.embed_tokens.weight", (shapes.vocabulary, hidden)))
        head = self._embedding if shapes.tied else weights("lm_head.weight", (shapes.vocabulary, hidden))
        self._head = own(head[self._words.start : self._words.stop])
        self._places = torch.arange(length, device=device)
        angles = torch.outer(torch.arange(length).float(), shapes.frequencies()).repeat(1, 2)
        self._cos, self._sin = own(angles.cos()), own(angles.sin())

    def _attend(
        self, layer: dict[str, Tensor], x: Tensor, places: Tensor, turn: tuple[Tensor, Tensor], mask: Tensor
    ) -> Tensor:
        qkv = linear(x, layer["qkv"]).view(1, len(x), -1, self.shapes.head_size).transpose(1, 2)
        rotated, values = qkv.split([sum(self._counts[:2]), self._counts[2]], 1)
        low, high = rotated.chunk(2, -1)
        queries, keys = (rotated * turn[0] + torch.cat([-high, low], -1) * turn[1]).split(self._counts[:2], 1)
        all_keys, all_values = layer["cache"]
        all_keys.index_copy_(2, places, keys)
        all_values.index_copy_(2, places, values)
        seen = scaled_dot_product_attention(queries, all_keys, all_values, mask, enable_gqa=True)
        return linear(seen.transpose(1, 2).reshape(len(x), -1), layer["back"])

    def next_token(self, tokens: Tensor, places: Tensor) -> Tensor:
        team, eps = self.team, self.shapes.eps
        turn, mask = (self._cos[places], self._sin[places]), self._places <= places[:, None]
        residual = self._embedding[tokens]
        norms = [layer["first_norm"] for layer in self._layers] + [self._last_norm]
        x = torch.rms_norm(residual, norms[0].shape, norms[0], eps)
        for layer, next_norm in zip(self._layers, norms[1:], strict=True):
            x, residual = team.sum_add_norm(
                self._attend(layer, x, places, turn, mask), residual, layer["second_norm"], eps
            )
            gate, up = linear(x, layer["up"]).chunk(2, -1)
            x, residual = team.sum_add_norm(linear(silu(gate) * up, layer["down"]), residual, next_norm, eps)

        return likeliest(linear(x[-1], self._head), self._words, team)
