"""An environment of your own: unstuck play --env examples/guess.py:Guess"""

from random import Random


class Guess:
    goal = "Find the secret number, from 1 to 16."
    rules = "Say a number. You are told whether the secret is higher or lower."
    max_steps = 5

    def reset(self, seed):
        self.secret, self.low, self.high = Random(seed).randint(1, 16), 1, 16
        return "Make your first guess."

    def step(self, action):
        """Returns the observation, the reward, and whether the episode is over."""
        if action not in self.actions():
            return "That is no number from 1 to 16.", 0, False
        if (guess := int(action)) == self.secret:
            return "Right!", 1, True
        if guess < self.secret:
            self.low = max(self.low, guess + 1)
            return "Higher.", 0, False
        self.high = min(self.high, guess - 1)
        return "Lower.", 0, False

    def actions(self):
        """Optional: the agent is shown these, and its reply is matched to them."""
        return [str(number) for number in range(1, 17)]

    def expert(self):
        """Optional: for `unstuck sft` and `--select expert`."""
        return str((self.low + self.high) // 2)
