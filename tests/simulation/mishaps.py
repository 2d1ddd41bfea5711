"""What goes wrong.

A seed allows only some kinds of mishap, and only a few in all. With every kind at once, no run
would live long enough to meet the rare ones.
"""

CHANCES = {
    # For each request
    "cut stream": 0.2,
    "provider error": 0.2,
    "invalid answer": 0.3,
    "dropped helper": 0.4,
    # For each tool call or function
    "broken effect": 0.2,
    # For each time that a user sets a run going
    "cancel": 0.4,
    "stop": 0.4,
    "pause": 0.4,
    "message": 0.6,
    "interruption": 0.4,
    "crash": 0.5,
    "deploy": 0.4,
    "short outage": 0.4,
    "long outage": 0.2,
    "rival": 0.4,
    "rude message": 0.3,
    # At a chat
    "copy": 0.5,
    "late copy": 0.5,
    "second tab": 0.3,
    "regeneration": 0.4,
    "edit": 0.3,
}


class Mishaps:
    def __init__(self, world):
        self._world = world
        random = world.random
        share = random.choice([0.2, 0.35, 0.6])
        self.allowed = [kind for kind in CHANCES if random.random() < share]
        self.lines = {}
        """Those that have happened, by their line in the history."""
        self.happened = set()
        self._left = random.randint(2, 5)

    @property
    def is_possible(self):
        return self._left > 0

    def is_due(self, kind):
        """Roll the dice. Whoever is told yes calls `happen`, unless its chance has passed."""
        chance = CHANCES[kind]
        return self.is_possible and kind in self.allowed and self._world.random.random() < chance

    def happen(self, who, kind, detail=""):
        self._left -= 1
        self.happened.add(kind)
        self.lines[self._world.log(who, f"** {kind} {detail}")] = kind

    def strikes(self, who, kind):
        """Roll the dice for something that happens at once."""
        is_due = self.is_due(kind)
        if is_due:
            self.happen(who, kind)
        return is_due

    def calm_down(self):
        self._left = 0
