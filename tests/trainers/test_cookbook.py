"""What docs/how-to/cookbook.md says about resuming, tried on the page's own code."""

import pytest
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import CheckpointCallback

import lrsched
from tests.conftest import ROOT
from tests.test_docs import blocks

PAGE = ROOT / "docs/how-to/cookbook.md"
BLOCKS = [block for language, block in blocks(PAGE) if language == "python"]


@pytest.fixture
def page(tmp_path, monkeypatch):
    """The names that the page has defined by the end of its Stable-Baselines3 example."""
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for block in BLOCKS:
        exec(block, names)
        if "agent" in names:
            break
    return names


def test_a_resume_within_a_timed_cool_down_ignores_the_clock(page):
    optimizer = torch.optim.AdamW(page["model"].parameters(), lr=1e-3)
    scheduler = lrsched.to_torch(page["s"], optimizer)
    states = []

    def saving_step(step=scheduler.step):
        step()
        states.append(scheduler.state_dict())

    scheduler.step = saving_step
    rates = page["train_for"](100, optimizer, scheduler, lambda: 2 * scheduler.position)
    assert rates[40:] == pytest.approx([1e-4 * left for left in range(10, 0, -1)], rel=1e-12)
    assert list(lrsched.from_state(states[-1]).values(range(50))) == pytest.approx(rates, rel=1e-12)

    optimizer = torch.optim.AdamW(page["model"].parameters(), lr=1e-3)
    resumed = lrsched.to_torch(page["s"], optimizer)
    resumed.load_state_dict(states[44])
    assert page["train_for"](100, optimizer, resumed, elapsed=None) == rates[45:]


@pytest.mark.parametrize(
    ("steps", "reset", "positions"),
    [(68, False, [64, 96, 100]), (96, False, [50, 75, 100]), (100, True, [32, 64, 96, 100])],
    ids=["the rest", "another number stretches", "without the flag"],
)
def test_an_agent_resumes(page, steps, reset, positions):
    page["agent"].learn(100, callback=CheckpointCallback(32, "."))
    agent = PPO.load("rl_model_32_steps", page["agent"].env)
    rates = []
    agent.policy.optimizer.register_step_pre_hook(
        lambda optimizer, *_: rates.append(optimizer.param_groups[0]["lr"])
    )
    agent.learn(steps, reset_num_timesteps=reset)
    assert rates == pytest.approx([3e-4 * (1 - 0.9 * k / 100) for k in positions], rel=1e-12)
    assert (agent._current_progress_remaining < 0) == (steps != 96)
