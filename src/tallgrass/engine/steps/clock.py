"""The time that a thread has spent on a step, in a user's tasks as well as in ours."""

import threading
import time
from dataclasses import dataclass, field

_marks = threading.local()


@dataclass(frozen=True)
class Clock:
    began: float = field(default_factory=time.time)

    def lap(self, name: str) -> float:
        """The seconds since this thread's last lap of this name, or else since the step began."""
        now, last = time.time(), getattr(_marks, name, 0.0)
        setattr(_marks, name, now)
        return now - max(last, self.began)
