"""Random ops. A kernel need not make the same draws, only draws of the same distribution."""

import torch
import torch.nn.functional as F

import kverify as kv


@kv.op(args={"x": "... D", "p": [0.1, 0.5, 0.0]})
def dropout(x: torch.Tensor, p: float) -> torch.Tensor:
    """Zeroes each element with probability `p`, and divides the others by 1 - p."""
    return F.dropout(x, p)


@kv.op(args={"logits": "B V", "k": [5, 1, 50], "temperature": [1.0, 0.7]}, grad=False)
def top_k_sample(logits: torch.Tensor, k: int, temperature: float = 1.0) -> torch.Tensor:
    """One token for each row, from the softmax over its `k` largest logits and those that tie with them."""
    least = logits.topk(min(k, logits.shape[-1])).values[:, -1:]
    return _sample((logits.float() / temperature).masked_fill(logits < least, -torch.inf))


@kv.op(args={"logits": "B V", "p": [0.9, 0.5, 1.0], "temperature": [1.0, 0.7]}, grad=False)
def top_p_sample(logits: torch.Tensor, p: float, temperature: float = 1.0) -> torch.Tensor:
    """One token for each row, from the fewest of its likeliest tokens whose probabilities reach `p`."""
    ordered, tokens = (logits.float() / temperature).sort(descending=True, stable=True)
    probabilities = ordered.softmax(-1)
    is_cut = probabilities.cumsum(-1) - probabilities >= p
    return tokens.gather(-1, _sample(ordered.masked_fill(is_cut, -torch.inf))[:, None])[:, 0]


def _sample(logits: torch.Tensor) -> torch.Tensor:
    return torch.multinomial(logits.softmax(-1), 1)[:, 0]
