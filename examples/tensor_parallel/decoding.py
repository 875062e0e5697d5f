"""Greedy decoding of one sequence, for any model that is split over the ranks."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

Weights = Callable[[str, tuple[int, ...]], Tensor]
"""Gives a whole tensor by its name in Hugging Face's format, and its shape."""


class Team(Protocol):
    rank: int
    size: int

    def sum(self, x: Tensor) -> Tensor: ...

    def sum_add_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        """The norm of the new residual, and that. It may overwrite its arguments."""


class Model(Protocol):
    def next_token(self, tokens: Tensor, places: Tensor) -> Tensor:
        """The likeliest one after `tokens`, which are at `places` of the sequence. A CUDA graph can capture it."""


def share(total: int, team: Team) -> range:
    return range(total * team.rank // team.size, total * (team.rank + 1) // team.size)


def likeliest(own_scores: Tensor, own_words: range, team: Team) -> Tensor:
    """Each rank puts its best word and that word's score into its own column. fp32 holds the word exactly."""
    score, word = own_scores.max(0)
    votes = torch.zeros(2, team.size, device=score.device)
    votes[0, team.rank], votes[1, team.rank] = score, word + own_words.start
    scores, words = team.sum(votes)
    best: Tensor = words.gather(0, scores.argmax(0, keepdim=True))
    return best.nan_to_num().long()  # after a failure it is NaN, which must not become an index


class Decoder:
    """Goes on from a prompt, a token at each `step`. On a GPU a step is a graph's replay, and the host never waits."""

    def __init__(self, model: Model, prompt: Tensor, count: int, graph: bool) -> None:
        self._model, self._prompt = model, prompt
        self.tokens = torch.cat([prompt, prompt.new_zeros(count)])
        self._place = prompt.new_zeros(1)
        self.step: Callable[[], None] = self._step
        self.restart()
        if graph:
            self._step()  # libraries set themselves up in their first call
            captured = torch.cuda.CUDAGraph()
            with torch.cuda.graph(captured):
                self._step()
            self.step = captured.replay
            self.restart()

    def restart(self) -> None:
        """Reads the prompt, which gives the first new token."""
        self._place.fill_(len(self._prompt))
        places = torch.arange(len(self._prompt), device=self._prompt.device)
        self.tokens.index_copy_(0, self._place, self._model.next_token(self._prompt, places))

    def _step(self) -> None:
        token = self._model.next_token(self.tokens[self._place], self._place)
        self.tokens.index_copy_(0, self._place.add_(1), token)
