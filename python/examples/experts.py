"""Runs a mixture-of-experts layer whose experts are spread over the PEs, beside the same layer in one process.

anyshmem run -n 4 -- python3 python/examples/experts.py
"""

import argparse

import anyshmem
import anyshmem.moe
import torch
from torch import Tensor, nn
from torch.nn import functional


class Layer(nn.Module):
    """The layer as one process runs it."""

    def __init__(self, experts: int, top_k: int, hidden: int) -> None:
        super().__init__()
        self.top_k, self.router = top_k, nn.Linear(hidden, experts, bias=False)
        self.up = nn.Parameter(torch.randn(experts, hidden, 2 * hidden) * hidden**-0.5)
        self.down = nn.Parameter(torch.randn(experts, 2 * hidden, hidden) * hidden**-0.5)

    def route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        scores, ids = self.router(x).topk(self.top_k)
        return ids, scores.softmax(1)

    def forward(self, x: Tensor) -> Tensor:
        (ids, weights), y = self.route(x), torch.zeros_like(x)
        for expert, (up, down) in enumerate(zip(self.up, self.down)):
            tokens, k = torch.where(ids == expert)
            y = y.index_add(
                0, tokens, functional.silu(x[tokens] @ up) @ down * weights[tokens, k, None]
            )
        return y


class ParallelLayer(nn.Module):
    """It has the whole router, and only this PE's experts."""

    def __init__(self, whole: Layer, exchange: anyshmem.moe.Exchange) -> None:
        super().__init__()
        self.route, self.exchange, mine = whole.route, exchange, list(exchange.local_experts)
        self.up, self.down = nn.Parameter(whole.up[mine]), nn.Parameter(whole.down[mine])

    def forward(self, x: Tensor) -> Tensor:
        ids, weights = self.route(x)
        received = self.exchange.dispatch(ids, x, weights)
        tokens, their_weights = received.payloads
        groups = anyshmem.moe.Groups(self.exchange, received)
        inner = functional.grouped_mm(groups.gather(tokens), self.up, offs=groups.ends)
        results = functional.grouped_mm(functional.silu(inner), self.down, offs=groups.ends)
        return self.exchange.combine(groups.scatter(results, their_weights), received)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in ("--tokens", 32), ("--hidden", 64), ("--experts", 16), ("--top-k", 4):
        parser.add_argument(name, type=int, default=default, help=f"[{default}]")
    args = parser.parse_args()
    anyshmem.init()
    me, n, device = anyshmem.rank(), anyshmem.n_pes(), anyshmem.device()
    if not max(args.top_k, n) <= args.experts or args.hidden % 4:
        parser.error(f"--experts must be at least --top-k and {n}, and --hidden a multiple of 4")
    exchange = anyshmem.moe.Exchange(
        experts=args.experts,
        top_k=args.top_k,
        max_tokens=args.tokens,
        token_bytes=4 * (args.hidden + args.top_k),
    )

    torch.manual_seed(0)
    whole = Layer(args.experts, args.top_k, args.hidden).to(device)
    layer, mine = ParallelLayer(whole, exchange), list(exchange.local_experts)
    # Each PE has a token fewer than the one before.
    batches = [torch.randn(max(args.tokens - pe, 0), args.hidden).to(device) for pe in range(n)]
    x = batches[me].requires_grad_()

    y, expected = layer(x), [whole(batch) for batch in batches]
    found = torch.autograd.grad(y.square().sum(), [x, layer.up, layer.down])
    of_x, of_up, of_down = torch.autograd.grad(
        torch.cat(expected).square().sum(), [x, whole.up, whole.down]
    )
    torch.testing.assert_close(
        (y, *found), (expected[me], of_x, of_up[mine], of_down[mine]), rtol=1e-4, atol=1e-3
    )
    print(f"PE {me}, with experts {mine[0]} to {mine[-1]}: the output and the gradients match")


if __name__ == "__main__":
    main()
