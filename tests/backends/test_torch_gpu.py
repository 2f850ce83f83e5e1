"""AdamW as it runs on CUDA. Without a GPU, `cuda_features` stands in for what only CUDA has."""

import pytest
import torch

import lrsched
from lrsched import ScheduleError, to_torch
from tests.backends.test_torch_clock import one_warning
from tests.backends.torch_rig import TENTHS, rates, train, weight

EXPECTED = pytest.approx(rates(TENTHS, 0, 8), rel=1e-6)
WARMUP = lrsched.warmup_linear(1, 6, 2)


def adamw(device, tensor=True, **options):
    """With a constant gradient it moves by the rate."""
    device = "cuda" if device == "gpu" else "cpu"
    rate = torch.tensor(1.0, device=device) if tensor else 1.0
    w = weight(torch.float32, device)
    return w, torch.optim.AdamW([w], rate, (0.5, 0.5), eps=1e-30, weight_decay=0, **options)


@pytest.mark.parametrize("tensor", [False, True])
def test_fused_adamw(device, tensor):
    _, optimizer = adamw(device, tensor, fused=True)
    assert train(optimizer, to_torch(TENTHS, optimizer), 8) == EXPECTED


def test_capturable_adamw(device, cuda_features):
    _, optimizer = adamw(device, capturable=True)
    assert train(optimizer, to_torch(TENTHS, optimizer), 8) == EXPECTED


@pytest.mark.parametrize("fused", [False, True])
def test_float16_overflows(device, fused):
    w, optimizer = adamw(device, fused=fused)
    scheduler, moves = to_torch(TENTHS, optimizer), []
    # Over float16's range three times.
    scaler = torch.amp.GradScaler(w.device.type, init_scale=2.0**18)
    with one_warning("3 calls .* taken back"):
        for _ in range(11):
            scaler.scale(-w.half().float()).backward()
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()
            moves.append(w.item())
            w.detach().zero_()
            optimizer.zero_grad()
    assert moves[:3] == [0, 0, 0]
    assert moves[3:] == EXPECTED


def warmed_up(device):
    """An optimizer that is ready for a capture, after three updates."""
    w, optimizer = adamw(device, capturable=True, foreach=True)
    scheduler, side = to_torch(TENTHS, optimizer), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        moves = train(optimizer, scheduler, 3)
    torch.cuda.current_stream().wait_stream(side)
    w.grad = torch.full_like(w, -1)
    return w, optimizer, scheduler, moves


def capture(graph):
    # JAX is in this process too, and in the stricter modes its calls to CUDA would end a capture.
    return torch.cuda.graph(graph, capture_error_mode="relaxed")


def replayed(graph, w, scheduler):
    w.detach().zero_()
    graph.replay()
    scheduler.step()
    return w.item()


def test_a_captured_graph_follows_the_schedule(device, cuda_features):
    w, optimizer, scheduler, moves = warmed_up(device)
    with capture(graph := torch.cuda.CUDAGraph()):
        optimizer.step()
    assert moves + [replayed(graph, w, scheduler) for _ in range(5)] == EXPECTED


def test_no_rate_is_written_inside_a_capture(device, cuda_features):
    w, optimizer, scheduler, moves = warmed_up(device)
    writes = {
        "step": (),
        "seek": (7,),
        "set_schedule": (TENTHS,),
        "load_state_dict": (scheduler.state_dict(),),
    }
    with capture(graph := torch.cuda.CUDAGraph()):
        optimizer.step()
        for method, arguments in writes.items():
            with pytest.raises(ScheduleError, match=f"{method}.*captured.*after each replay"):
                getattr(scheduler, method)(*arguments)
    assert moves + [replayed(graph, w, scheduler) for _ in range(5)] == EXPECTED


def two_weights(device, schedule, updates, gradient=(1.0, 0.0), compiled=False, **options):
    """Train two weights, of which the second gets no gradient."""
    w = torch.ones(2, device="cuda" if device == "gpu" else "cpu", requires_grad=True)
    w.grad = torch.tensor(gradient, device=w.device)
    clock = options.pop("clock", "updates")
    optimizer = torch.optim.AdamW([w], schedule.peak, **options)
    scheduler, step = to_torch(schedule, optimizer, clock=clock), optimizer.step
    if compiled:
        torch.compiler.reset()
        step = torch.compile(step, backend="aot_eager")
    for _ in range(updates):
        step()
        scheduler.step()
    return w.isnan().tolist()


@pytest.mark.parametrize(
    ("schedule", "updates", "options"),
    [
        (WARMUP, 1, {"capturable": True}),
        (WARMUP, 6, {"capturable": True, "clock": "calls"}),
        (WARMUP, 1, {"compiled": True}),
        (lrsched.sequence(lrsched.ramp(1, 0, 3), WARMUP), 4, {"capturable": True}),
    ],
)
def test_torchs_nan_at_rate_zero_is_explained(device, cuda_features, schedule, updates, options):
    with one_warning("rate 0 has put NaN.*fused=True.*start=1e-12"):
        assert two_weights(device, schedule, updates, foreach=False, **options) == [False, True]


@pytest.mark.parametrize(
    ("schedule", "options"),
    [
        (WARMUP, {"foreach": False}),
        (WARMUP, {"foreach": False, "capturable": True, "gradient": (1.0, 1.0)}),
        (WARMUP, {"foreach": True, "capturable": True}),
        (WARMUP, {"fused": True, "capturable": True}),
        (lrsched.warmup_linear(1, 4, 2, 1e-12, 1e-12), {"foreach": False, "capturable": True}),
    ],
)
def test_the_ways_around_that_nan_work_quietly(device, cuda_features, schedule, options):
    assert two_weights(device, schedule, 6, **options) == [False, False]


@pytest.mark.parametrize("cause", [{"eps": 0.0}, {"gradient": (1.0, torch.nan)}])
def test_another_nan_is_not_blamed_on_the_rate(cause):
    assert two_weights("cpu", WARMUP, 2, **cause) == [False, True]


def test_a_capture_switches_to_counting_calls(monkeypatch):
    """The scheduler's side of a capture, with CUDA's two answers faked so that it runs anywhere."""
    monkeypatch.setattr("lrsched.backends.torch.optimizers.uses_cuda", lambda optimizer: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    optimizer = torch.optim.SGD([weight()], TENTHS.peak)
    scheduler = to_torch(TENTHS, optimizer)
    train(optimizer, scheduler, 3)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with one_warning("replay it for ever"):
        optimizer.step()
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    scheduler.step()
    scheduler.step()
    assert scheduler.position == 5
