from agentsdk.testing import run_agent
from tests import ROOT

ARENA = f"{ROOT}/examples/self_play/arena.py:Arena"


def test_each_seat_of_a_real_game_is_one_chat_with_its_own_reward():
    script = {"player0": ["[0 3]", "[2 5]"], "player1": "[1 4]"}
    winner, loser = run_agent(ARENA, {"game": "Nim-v0"}, script).samples
    assert [(s.role, len(s.turns), s.rewards) for s in (winner, loser)] == [
        ("player0", 2, {"reward": 1}),
        ("player1", 1, {"reward": -1}),
    ]
    news = winner.messages[2]["content"]
    assert "Player 1 removes 4 from pile 1" in news and "Welcome" not in news


def test_invalid_moves_lose_the_game():
    rollout = run_agent(ARENA, {"game": "TicTacToe-v0"}, "pass")
    assert ([s.rewards for s in rollout.samples], rollout.logged) == (
        [{"reward": -1}],
        {"invalid_move": 1},
    )
