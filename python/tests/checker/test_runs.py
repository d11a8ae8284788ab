"""What `anyshmem.mock.run` gives, takes and refuses."""

import os
import pickle
import random
import threading

import anyshmem
import anyshmem.moe
import numpy
import pytest
import torch
import torch.distributed as dist
from anyshmem import functional
from anyshmem.mock import Report, run
from faults import gpu, ring, signals


def report_of(n_pes, function, **options):
    with pytest.raises(Report) as caught:
        run(n_pes, function, **options)
    return caught.value


def draw_ticket():
    counter, ticket = signals(), signals()
    anyshmem.fetch_atomic(ticket, counter, "add", 1, 0)
    return {"tickets": [ticket.clone()]}


def test_each_pe_runs_under_each_seed():
    calls = []

    def identify():
        calls.append(anyshmem.rank())
        return anyshmem.rank(), anyshmem.n_pes(), anyshmem.backend_name(), anyshmem.world().members

    assert run(3, identify) == [(rank, 3, "check", (0, 1, 2)) for rank in range(3)]
    assert sorted(calls) == sorted([0, 1, 2] * 32)
    with pytest.raises(anyshmem.ShmemError, match="not running"):
        anyshmem.rank()


def test_a_symmetric_result_outlives_its_world():
    def gather():
        table = anyshmem.zeros(2)
        anyshmem.all_gather(table, torch.ones(1) + anyshmem.rank())
        return table

    assert [table.tolist() for table in run(2, gather, seeds=3)] == [[1, 2]] * 2


def test_an_exception_is_the_reports_cause():
    def divide():
        anyshmem.barrier()
        return 1 / (anyshmem.rank() - 1)

    report = report_of(3, divide)
    assert (report.kind, report.seed, type(report.__cause__)) == ("Failed", 0, ZeroDivisionError)
    assert str(report).startswith("error: PE 1 failed: ZeroDivisionError")
    assert str(pickle.loads(pickle.dumps(report))) == str(report)


def test_a_report_cannot_be_swallowed():
    def race():
        box = anyshmem.zeros(1)
        try:
            anyshmem.peer_tensor(box, 0).fill_(1)
        except anyshmem.ShmemError:
            pass

    assert report_of(2, race).kind == "Race"


def test_results_are_compared_on_request(monkeypatch):
    run(3, draw_ticket)
    report = report_of(3, draw_ticket, compare_results=True)
    assert report.kind == "Unstable"
    assert "under seed 0, result['tickets'][0][0] is " in str(report)
    monkeypatch.setenv("SHMEM_SEED", str(report.seed))
    assert str(report_of(3, draw_ticket, compare_results=True)) == str(report)
    run(2, lambda: (torch.tensor([torch.nan]), numpy.arange(3), "a"), compare_results=True)


def test_the_order_of_sums_can_vary():
    def add():
        terms = torch.tensor([1e8, 1.0, -1e8])[anyshmem.rank()].clone()
        anyshmem.all_reduce(terms)
        return terms

    run(3, add, compare_results=True)
    assert report_of(3, add, compare_results=True, vary_reduction_order=True).kind == "Unstable"


def test_pretend_hosts_have_their_own_teams():
    def teams():
        return anyshmem.node().members, anyshmem.shared().members

    for hosts, expected in (2, [(0, 1), (0, 1), (2,)]), ([1, 2], [(0,), (1, 2), (1, 2)]):
        assert run(3, teams, pretend_hosts=hosts, seeds=2) == [(it, it) for it in expected]


def test_limits_and_injected_faults():
    def allocate():
        return [anyshmem.zeros(1 << 20) for _ in range(2)]

    def spin():
        while True:
            anyshmem.fence()

    def poll():
        anyshmem.wait_until(signals(), "==", 1)
        while not gpu().current_stream().query():
            pass

    assert "`heap_size`" in str(report_of(2, allocate, heap_size=6 << 20))
    assert isinstance(report_of(2, allocate, fail_allocation=1).__cause__, MemoryError)
    assert "`max_teams`" in str(
        report_of(2, lambda: [anyshmem.team_of([0, 1]) for _ in "ab"], max_teams=1)
    )
    assert "PE 1 failed" in str(report_of(2, spin, kill={1: 5}))
    assert "raise `call_limit`" in str(report_of(1, spin, call_limit=100))
    assert "raise `poll_limit`" in str(report_of(1, poll, poll_limit=100))
    unmapped = report_of(2, lambda: anyshmem.peer_tensor(anyshmem.zeros(1), 0), peer_access=False)
    assert "not mapped" in str(unmapped)


@pytest.mark.parametrize(
    "n_pes, options, message",
    [
        (0, {}, "n_pes"),
        (2.0, {}, "n_pes takes whole numbers"),
        (2, {"seeds": 0}, "empty"),
        (2, {"seeds": -1}, "seeds has -1"),
        (2, {"seeds": "8"}, "seeds takes whole numbers"),
        (2, {"seeds": range(0, 8, 2)}, "step of 1"),
        (2, {"kill": {2: 0}}, "rank 2"),
        (2, {"kill": (1, 3)}, "kill must map"),
        (2, {"peer_access": "no"}, "True or False"),
        (2, {"wall_limit": float("nan")}, "wall_limit is nan"),
        (2, {"pretend_hosts": "2+1"}, "add up to the job's 2 PEs"),
        (4, {"pretend_hosts": [2]}, "add up to the job's 4 PEs"),
        (2, {"seed": 3}, "'seed'"),
    ],
)
def test_a_bad_option_is_named(n_pes, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run(n_pes, anyshmem.barrier, **options)


def test_a_pe_that_never_returns_is_left_behind():
    release = threading.Event()
    try:
        assert report_of(1, release.wait, wall_limit=0.2).kind == "Blocked"
    finally:
        release.set()
    assert run(1, anyshmem.rank, seeds=1) == [0]


def test_each_pe_has_its_own_generators_variables_and_groups():
    def draw():
        return torch.rand(()).item(), random.random(), numpy.random.rand()

    def seeded():
        torch.manual_seed(5), random.seed(5), numpy.random.seed(5)
        os.environ["MINE"] = os.environ["RANK"]
        dist.init_process_group("nccl")
        dist.barrier()
        return draw(), os.environ["MINE"], dist.get_rank()

    states = torch.get_rng_state(), random.getstate(), dict(os.environ)
    first, second = run(2, seeded, seeds=4, compare_results=True)
    assert first[0] == second[0] and (first[1:], second[1:]) == (("0", 0), ("1", 1))
    assert len(set(run(2, draw, seeds=2, compare_results=True))) == 2
    assert torch.equal(torch.get_rng_state(), states[0]) and not dist.is_initialized()
    assert (random.getstate(), dict(os.environ)) == states[1:]
    assert torch.cpu.Stream().record_event() is None


def test_dropped_teams_are_used_again():
    def churn():
        for _ in range(5):
            anyshmem.barrier(team=anyshmem.world().split(0))
            anyshmem.synchronize()

    assert run(2, churn, seeds=4, max_teams=2) == [None] * 2


def test_finalize_orders_what_came_before():
    def put_ones():
        anyshmem.init()
        box, ones = anyshmem.zeros(1), torch.ones(1)
        anyshmem.put(box, ones, 1 - anyshmem.rank())
        anyshmem.finalize()
        return box.item()

    assert run(2, put_ones) == [1, 1]


def test_compiled_code_is_seen():
    def race():
        box = anyshmem.zeros(4)
        torch.compile(lambda x: x.add_(1), fullgraph=True)(anyshmem.peer_tensor(box, 0))

    assert report_of(2, race).kind == "Race"
    graphs = []
    torch.compile(lambda x: x + 1, backend=lambda graph, _: graphs.append(graph) or graph)(
        torch.ones(1)
    )
    assert graphs, "the compiler must work again afterwards"


def test_gradients_and_the_expert_exchange_run():
    def layer():
        me, n, _, _ = ring()
        exchange = anyshmem.moe.Exchange(experts=n, top_k=1, max_tokens=2, token_bytes=16)
        x = torch.full((2, 4), me + 1.0, requires_grad=True)
        received = exchange.dispatch(torch.tensor([[0], [1]], dtype=torch.int32), x)
        y = exchange.combine(received.payloads[0] * (me + 2), received)
        functional.all_reduce(y).sum().backward()
        return y[:, 0].tolist(), x.grad[:, 0].tolist()

    assert run(2, layer, seeds=2) == [([2, 3], [4, 6]), ([4, 6], [4, 6])]


@torch.library.custom_op("checker_test::exchange", mutates_args=["inbox", "arrived"])
def exchange(inbox: torch.Tensor, arrived: torch.Tensor, waits: bool) -> torch.Tensor:
    anyshmem.put_signal(inbox, torch.ones(2), arrived, "set", 1, 1 - anyshmem.rank())
    if waits:
        anyshmem.wait_until(arrived, "==", 1)
    return inbox + 1


def test_the_body_of_a_custom_operator_is_seen():
    assert run(2, lambda: exchange(anyshmem.zeros(2), signals(), True).tolist()) == [[2, 2]] * 2
    assert report_of(2, lambda: exchange(anyshmem.zeros(2), signals(), False)).kind == "Race"


def behind_a_wait(compute):
    """The host queues `compute` before the signal that lets its stream go on."""
    inbox, arrived, side = anyshmem.zeros((3, 4)), signals(), gpu().Stream()
    with gpu().stream(side):
        anyshmem.wait_until(arrived, "==", 1)
        result = compute(inbox)
    values = torch.arange(12.0).view(3, 4)
    anyshmem.put_signal(inbox, values, arrived, "set", 1, 1 - anyshmem.rank())
    side.synchronize()
    return result, compute(values.clone())


def backward(x):
    weight = torch.ones(4, 2, requires_grad=True)
    torch.relu(x @ weight).square().sum().backward()
    return weight.grad


@pytest.mark.parametrize(
    "compute",
    [
        lambda x: x.t().contiguous().softmax(0).to(torch.bfloat16),
        lambda x: torch.stack(x.max(1)[:1] + x.min(1)[:1]),
        lambda x: x.clone().add_(1).t_()[torch.tensor([2, 0])],
        lambda x: torch.mul(x, 2, out=torch.empty(3, 4)),
        lambda x: torch.nn.functional.dropout(x, 0.5).ge(0),
        lambda x: torch.nn.functional.batch_norm(x, torch.zeros(4), torch.ones(4)),
        backward,
    ],
)
def test_operators_are_queued_behind_a_wait(compute):
    for found, expected in run(2, lambda: behind_a_wait(compute), seeds=2):
        assert torch.equal(found, expected)


def test_a_host_that_waits_for_such_a_stream_is_a_deadlock():
    assert report_of(2, lambda: behind_a_wait(lambda x: x.sum().item())).kind == "Deadlock"


@pytest.mark.parametrize(
    "use, message",
    [
        (lambda box: box.numpy(), "cannot see what NumPy"),
        (numpy.asarray, "cannot see what NumPy"),
        (numpy.from_dlpack, "cannot see what NumPy"),
        (lambda box: anyshmem.zeros_array(1), "use zeros"),
        (lambda box: anyshmem.all_reduce(numpy.ones(1)), "pass a torch.Tensor"),
        (lambda box: anyshmem.barrier(stream=torch._C.Stream("cpu")), "must be a torch.cpu.Stream"),
        (lambda box: behind_a_wait(lambda x: (x + 1).resize_(99)), "cannot follow a storage"),
        (lambda box: run(1, anyshmem.barrier), "cannot start another"),
        (lambda box: dist.init_process_group(world_size=3), "as many PEs as it expects"),
    ],
)
def test_what_the_checker_cannot_follow_is_an_error(use, message):
    assert message in str(report_of(2, lambda: use(anyshmem.zeros(1))).__cause__)


@pytest.mark.parametrize(
    "read",
    [
        repr,
        float,
        pickle.dumps,
        torch.Tensor.nonzero,
        lambda x: torch.tensor([x[0]]),
        lambda x: torch.equal(x, x),
        lambda x: x.view(torch.uint8).reshape(2, 2).t().reshape(4),
        lambda x: torch.inference_mode()(torch.nn.functional.linear)(x, torch.ones(1, 1)),
    ],
)
def test_every_way_of_reading_is_seen(read):
    def program(completes):
        box = anyshmem.zeros(1)
        anyshmem.put(box, torch.ones(1), 1 - anyshmem.rank())
        anyshmem.barrier() if completes else anyshmem.sync()
        read(box)

    run(2, lambda: program(True), seeds=2)
    assert report_of(2, lambda: program(False)).kind == "Race"


def test_a_view_races_exactly_where_it_covers_an_element():
    rng = random.Random(0)

    def view_of(base, steps):
        return base.view(4, 3, 5).permute(steps[0])[steps[1]]

    def write(steps, element):
        base = anyshmem.peer_tensor(anyshmem.zeros(60), 0)
        (view_of(base, steps) if anyshmem.rank() else base[element]).add_(1)

    outcomes = set()
    for _ in range(60):
        slices = tuple(slice(rng.randrange(2), None, rng.randrange(1, 3)) for _ in range(3))
        steps, element = (rng.sample(range(3), 3), slices), rng.randrange(60)
        is_covered = element in view_of(torch.arange(60), steps)
        outcomes.add(is_covered)
        if is_covered:
            assert f"element {element} of" in str(report_of(2, lambda: write(steps, element)))
        else:
            run(2, lambda: write(steps, element), seeds=1)
    assert outcomes == {True, False}


@pytest.mark.parametrize(
    "touch",
    [
        lambda x, at: x[at],
        lambda x, at: x.index_select(0, at),
        lambda x, at: x.gather(0, at),
        lambda x, at: x.take(at),
        lambda x, at: x.masked_select(torch.arange(4) == at),
        lambda x, at: x.index_put_([at], torch.ones(1), accumulate=True),
        lambda x, at: x.index_copy_(0, at, torch.ones(1)),
        lambda x, at: x.index_add_(0, at, torch.ones(1), alpha=2),
        lambda x, at: x.index_fill_(0, at, 0),
        lambda x, at: x.scatter_(0, at, 1),
        lambda x, at: x.scatter_add_(0, at, torch.ones(1)),
        lambda x, at: x.scatter_reduce_(0, at, torch.ones(1), "amax"),
        lambda x, at: x.masked_fill_(torch.arange(4) == at, 1),
        lambda x, at: x.masked_scatter_(torch.arange(4) == at, torch.ones(1)),
        lambda x, at: x.put_(at, torch.ones(1)),
    ],
)
def test_an_indexing_operator_touches_only_its_elements(touch):
    def program(index):
        x = anyshmem.peer_tensor(anyshmem.zeros(4), 0)
        touch(x, torch.tensor([index])) if anyshmem.rank() else x[2].fill_(1)

    run(2, lambda: program(1), seeds=2)
    assert "element 2 of" in str(report_of(2, lambda: program(2)))


def test_a_batch_norm_writes_its_statistics_only_in_training():
    def program(training):
        mean = anyshmem.zeros(3)
        anyshmem.get(torch.zeros(3), mean, 1 - anyshmem.rank())
        torch.nn.functional.batch_norm(torch.ones(2, 3), mean, torch.ones(3), training=training)

    assert run(2, lambda: program(False), seeds=2) == [None] * 2
    assert report_of(2, lambda: program(True)).kind == "Race"


@pytest.mark.parametrize("make", [lambda: gpu().Stream(), lambda: torch.Stream("cpu")])
def test_a_stream_is_a_context_and_the_default_is_stream_0(make):
    def program(waits):
        with make() as side:
            rows = torch.ones(4, 2)
        rows.record_stream(gpu().default_stream())
        if waits:
            gpu().current_stream().wait_event(side.record_event(torch.Event()))
        picked, placed = torch.tensor([0, 1]), torch.tensor([3])
        side.wait_stream(gpu().current_stream())
        with side:
            rows[placed] = 2
        return rows[picked].sum().item()

    assert run(1, lambda: program(True), seeds=4) == [4]
    assert "stream 1: `" in str(report_of(1, lambda: program(False))).split("-->")[1]


def test_a_peers_new_buffer_is_named():
    def program():
        theirs = anyshmem.peer_tensor(anyshmem.zeros(4), 1)
        if anyshmem.rank() == 0:
            with gpu().Stream():
                theirs.fill_(1)
            theirs.fill_(2)

    for seed in range(6):
        assert "4 x float32" in str(report_of(2, program, seeds=range(seed, seed + 1)))
