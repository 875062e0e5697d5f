"""One rank's share of a GPT-2. It is split as the Llama is, and its biases and LayerNorms follow the sums."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import gelu, layer_norm, linear, scaled_dot_product_attention

from decoding import Team, Weights, likeliest, share

Affine = tuple[Tensor, Tensor]
"""A weight and a bias."""


class Gpt2:
    def __init__(
        self,
        config: dict[str, Any],
        weights: Weights,
        team: Team,
        length: int,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        """`length` is the most tokens of a sequence."""
        usual = {
            "activation_function": "gelu_new",
            "scale_attn_weights": True,
            "scale_attn_by_inverse_layer_idx": False,
            "tie_word_embeddings": True,
        }
        for name, value in usual.items():
            if config.get(name, value) != value:
                raise ValueError(f"the GPT-2 has {name} = {config[name]}, and only {value} is supported")
        if team.size > config["n_head"]:
            raise ValueError(f"{team.size} ranks cannot split {config['n_head']} attention heads")
        if length > config["n_positions"]:
            raise ValueError(f"{length} tokens are more than the model's {config['n_positions']} positions")
        hidden, all_units = config["n_embd"], config.get("n_inner") or 4 * config["n_embd"]
        self._team, self._eps, self._head_size = team, config["layer_norm_epsilon"], hidden // config["n_head"]
        heads, units, self._words = (share(n, team) for n in (config["n_head"], all_units, config["vocab_size"]))
        features = range(heads.start * self._head_size, heads.stop * self._head_size)

        def read(name: str, *shape: int) -> Tensor:
            return weights(name, shape).to(device, dtype)

        def norm(name: str) -> Affine:
            return read(f"{name}.weight", hidden), read(f"{name}.bias", hidden)

        def own_outputs(name: str, outputs: int, own: list[int]) -> Affine:
            return read(f"{name}.weight", hidden, outputs).T[own], read(f"{name}.bias", outputs)[own]

        def own_inputs(name: str, inputs: int, own: range) -> Affine:
            return read(f"{name}.weight", inputs, hidden)[list(own)].T, read(f"{name}.bias", hidden)

        qkv = [part * hidden + feature for part in range(3) for feature in features]
        self._layers = [
            {
                "first_norm": norm(f"h.{index}.ln_1"),
                "qkv": own_outputs(f"h.{index}.attn.c_attn", 3 * hidden, qkv),
                "back": own_inputs(f"h.{index}.attn.c_proj", hidden, features),
                "second_norm": norm(f"h.{index}.ln_2"),
                "up": own_outputs(f"h.{index}.mlp.c_fc", all_units, list(units)),
                "down": own_inputs(f"h.{index}.mlp.c_proj", all_units, units),
            }
            for index in range(config["n_layer"])
        ]
        self._last_norm = norm("ln_f")
        self._embedding = read("wte.weight", config["vocab_size"], hidden)
        self._positions = read("wpe.weight", config["n_positions"], hidden)
        self._places = torch.arange(length, device=device)
        self._caches = self._embedding.new_zeros(len(self._layers), 2, 1, len(heads), length, self._head_size)

    def _normalise(self, x: Tensor, norm: Affine) -> Tensor:
        return layer_norm(x, x.shape[-1:], *norm, self._eps)

    def _summed(self, x: Tensor, affine: Affine) -> Tensor:
        return self._team.sum(linear(x, affine[0])) + affine[1]

    def next_token(self, tokens: Tensor, places: Tensor) -> Tensor:
        x, mask = self._embedding[tokens] + self._positions[places], self._places <= places[:, None]
        for layer, cache in zip(self._layers, self._caches, strict=True):
            qkv = linear(self._normalise(x, layer["first_norm"]), *layer["qkv"])
            qkv = qkv.view(1, len(x), 3, -1, self._head_size).permute(2, 0, 3, 1, 4)
            cache.index_copy_(3, places, qkv[1:])
            seen = scaled_dot_product_attention(qkv[0], cache[0], cache[1], mask)
            x = x + self._summed(seen.transpose(1, 2).reshape(len(x), -1), layer["back"])
            up = linear(self._normalise(x, layer["second_norm"]), *layer["up"])
            x = x + self._summed(gelu(up, approximate="tanh"), layer["down"])
        head = self._embedding[self._words.start : self._words.stop]
        return likeliest(linear(self._normalise(x[-1], self._last_norm), head), self._words, self._team)
