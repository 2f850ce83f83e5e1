"""What only CUDA has."""

import pytest
import torch

from lrsched import to_torch
from tests.backends.test_torch_clock import one_warning
from tests.backends.torch_rig import TENTHS, rates, train, weight

EXPECTED = pytest.approx(rates(TENTHS, 0, 8), rel=1e-6)


def adamw(device="cuda", tensor=True, **options):
    """With a constant gradient it moves by the rate."""
    rate = torch.tensor(1.0, device=device) if tensor else 1.0
    w = weight(torch.float32, device)
    return w, torch.optim.AdamW([w], rate, (0.5, 0.5), eps=1e-30, weight_decay=0, **options)


@pytest.mark.parametrize("tensor", [False, True])
def test_fused_adamw(device, tensor):
    _, optimizer = adamw("cuda" if device == "gpu" else "cpu", tensor, fused=True)
    assert train(optimizer, to_torch(TENTHS, optimizer), 8) == EXPECTED


@pytest.mark.gpu
def test_capturable_adamw():
    _, optimizer = adamw(capturable=True)
    assert train(optimizer, to_torch(TENTHS, optimizer), 8) == EXPECTED


@pytest.mark.gpu
@pytest.mark.parametrize("fused", [False, True])
def test_float16_overflows(fused):
    w, optimizer = adamw(fused=fused)
    scheduler, moves = to_torch(TENTHS, optimizer), []
    scaler = torch.amp.GradScaler("cuda", init_scale=2.0**18)  # Over float16's range three times.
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


@pytest.mark.gpu
def test_a_captured_graph_follows_the_schedule():
    w, optimizer = adamw(capturable=True)
    scheduler, side = to_torch(TENTHS, optimizer), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        moves = train(optimizer, scheduler, 3)
    torch.cuda.current_stream().wait_stream(side)
    w.grad, graph = torch.full_like(w, -1), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        optimizer.step()
    for _ in range(5):
        w.detach().zero_()
        graph.replay()
        scheduler.step()
        moves.append(w.item())
    assert moves == EXPECTED


def test_a_capture_switches_to_counting_calls(monkeypatch):
    """The scheduler's side of a capture, with CUDA's two answers faked so that it runs anywhere."""
    monkeypatch.setattr("lrsched.backends.torch.optimizers.uses_cuda", lambda optimizer: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    optimizer = torch.optim.SGD([weight()])
    scheduler = to_torch(TENTHS, optimizer)
    train(optimizer, scheduler, 3)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with one_warning("replay it for ever"):
        optimizer.step()
    scheduler.step()
    scheduler.step()
    assert scheduler.position == 5
