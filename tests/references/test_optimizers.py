"""The optimizers against torch's own."""

import torch

from kverify.references.optimizers import multi_tensor_adamw


def test_adamw_follows_torch():
    torch.manual_seed(0)
    params = [torch.randn(5, 3), torch.randn(())]
    theirs = [x.clone().requires_grad_() for x in params]
    optimizer = torch.optim.AdamW(theirs, lr=0.1, betas=(0.8, 0.95), eps=0.01, weight_decay=0.3)
    means, squares = ([torch.zeros_like(x) for x in params] for _ in range(2))
    for step in range(1, 20):
        for x in theirs:
            x.grad = torch.randn_like(x)
        optimizer.step()
        multi_tensor_adamw(params, [x.grad for x in theirs], means, squares, step, 0.1, 0.8, 0.95, 0.01, 0.3)
    state = [optimizer.state[x] for x in theirs]
    torch.testing.assert_close(params, theirs)
    torch.testing.assert_close(means, [each["exp_avg"] for each in state])
    torch.testing.assert_close(squares, [each["exp_avg_sq"] for each in state])
