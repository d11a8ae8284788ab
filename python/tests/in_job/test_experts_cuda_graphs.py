import pytest
import torch
from test_experts import EXPERTS, batch, expert_layer, new_exchange, reference_layer


@pytest.mark.parametrize("in_halves", [False, True])
def test_a_training_step_replays_with_new_routes(in_halves, me, device):
    exchange, gains = new_exchange(), torch.arange(1.0, EXPERTS + 1, device=device).double()
    ids, x, weights = batch(0, me, tokens=5)
    x.requires_grad_()

    def step(layer):
        y = layer(ids, x, weights, gains)
        return y.detach(), *torch.autograd.grad(y.square().sum(), x)

    def parallel(*arguments):
        return expert_layer(exchange, *arguments, in_halves)

    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step(parallel)
    with torch.cuda.graph(graph, stream=side):
        found = step(parallel)
    for seed in range(1, 4):
        for static, new in zip((ids, x.detach(), weights), batch(seed, me, tokens=5)):
            static.copy_(new)
        graph.replay()
        torch.testing.assert_close(found, step(reference_layer))
        torch.testing.assert_close(found, step(parallel))
