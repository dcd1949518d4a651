"""An OpenEnv server for a guessing game. Run it where `openenv` is installed: server.py PORT"""

import random
import re
import sys

import uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app


class Guess(Action):
    message: str


class Hint(Observation):
    text: str


class GuessingGame(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed=None, secret=None, **kwargs):
        self.secret = secret or random.Random(seed).randint(1, 9)
        return Hint(text="Guess my number, from 1 to 9. Reply with one digit.")

    def step(self, action, **kwargs):
        if not (digit := re.search(r"\d", action.message)):
            raise ValueError("That is no digit.")
        if int(digit[0]) == self.secret:
            return Hint(text="Right.", reward=1.0, done=True)
        return Hint(text="Higher." if int(digit[0]) < self.secret else "Lower.", reward=-0.1)

    @property
    def state(self):
        return State()


if __name__ == "__main__":
    app = create_fastapi_app(GuessingGame, Guess, Hint, max_concurrent_envs=8)
    uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), log_level="warning")
