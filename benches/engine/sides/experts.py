"""Our side of the case "moe", which flashinfer_moe.cu mirrors."""

import anyshmem.moe
import torch

from ..cases import EXPERTS, ROW_LENGTH, TOP_K
from .values import Inputs, ordinary, tiled


def routing(rank: int, tokens: int) -> torch.Tensor:
    """Each token's experts are distinct, and all are equally likely."""
    state, chosen = rank + 1, []
    for _ in range(tokens):
        ids: dict[int, None] = {}
        while len(ids) < TOP_K:
            state = (state * 6364136223846793005 + 1442695040888963407) % 2**64
            ids[(state >> 33) % EXPERTS] = None
        chosen.append(list(ids))
    return torch.tensor(chosen, dtype=torch.int32)


class Round:
    def __init__(self, tokens: int, device: torch.device) -> None:
        self.rank, self.n_pes = anyshmem.rank(), anyshmem.n_pes()
        self.exchange = anyshmem.moe.Exchange(
            experts=EXPERTS, top_k=TOP_K, max_tokens=tokens, token_bytes=2 * ROW_LENGTH + 4 * TOP_K
        )
        self.all_ids = torch.stack([routing(pe, tokens) for pe in range(self.n_pes)]).to(device)
        self.ids, self.weights = self.all_ids[self.rank], self.all_ids[self.rank].float()
        self.x, self.out = ordinary(tokens, device), ordinary(tokens, device)
        self.answers = self.exchange.answers(ROW_LENGTH, torch.bfloat16)
        self.call()

    @torch.no_grad()
    def call(self) -> None:
        self.received = self.exchange.dispatch(self.ids, self.x, self.weights, borrow=True)
        self.exchange.combine(self.answers, self.received, out=self.out)

    def prepare(self, inputs: Inputs) -> None:
        self.x.copy_(tiled(inputs.source, self.x))
        for pe in range(self.n_pes):
            self.answers[pe] = tiled(inputs.sources[self.rank].roll(pe), self.x)
        for poisoned in self.out, *self.received.payloads:
            poisoned.view(torch.uint8).fill_(0xFF)

    def is_right(self, inputs: Inputs, calls: int) -> bool:
        owners = self.all_ids // (EXPERTS // self.n_pes)
        (rows, weights), total = self.received.payloads, torch.zeros_like(self.out)
        is_right = torch.equal(self.received.ids, self.all_ids.where(owners == self.rank, -1))
        for pe in range(self.n_pes):
            came, went = (owners[pe] == self.rank).any(1), (owners[self.rank] == pe).any(1)
            is_right &= torch.equal(rows[pe][came], tiled(inputs.sources[pe], self.x)[came])
            is_right &= torch.equal(weights[pe][came], self.all_ids[pe][came].float())
            total += tiled(inputs.sources[pe].roll(self.rank), self.x) * went[:, None]
        return is_right and torch.equal(self.out, total)
