"""Two releases of a small package, between which every kind of drift happens."""

OLD = """
import warnings
from dataclasses import dataclass

@dataclass
class Config:
    beta: float = 0.04
    length: int = 8

class Trainer:
    def __init__(self, model, args=None):
        self.model = model
    def train(self):
        a, b = self.score(1)
        return self.loss(a) + self.forward(b) + self.log()
    def score(self, x):
        return x, x
    def loss(self, x):
        return x * 2
    def forward(self, x): ...
    def log(self): ...

class Moved: ...
class Aging: ...
def pad(x): ...
def lost(): ...
"""
NEW = """
import warnings
from dataclasses import dataclass

@dataclass
class Config:
    beta: float = 0.0

class Trainer:
    def __init__(self, model, args=None):
        self.model = model
    def train(self):
        a, b, c = self.score(1)
        return self.loss(a, weight=b)
    def score(self, x):
        return self._score(x)
    def _score(self, x):
        return x, x, x
    def loss(self, x, weight):
        return x * weight
    def log(self): ...

class Aging:
    def __init__(self):
        warnings.warn("use Young <script>alert(1)</script> ``` \\x1b[2J [red]", FutureWarning)
def pad(x, side): ...
def fresh(): ...
"""
TRACKED = "[tool.regraft.packages]\nlib = {}\n"


def publish(index):
    index.publish("lib", "1.0", {"lib/__init__.py": "__version__ = '1.0'\n" + OLD})
    index.publish("lib", "1.1", {"lib/__init__.py": "__version__ = '1.1'\n" + OLD})
    extra = {"lib/extra/__init__.py": "from .home import Moved", "lib/extra/home.py": "class Moved: ..."}
    index.publish("lib", "2.0", {"lib/__init__.py": "__version__ = '2.0'\n" + NEW, **extra})
