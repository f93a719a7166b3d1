"""Doing something to a job at a chosen moment of its work."""

import itertools
from contextlib import contextmanager
from unittest import mock

from tallgrass.engine.run import Run
from tallgrass.store.local import LocalFolder


def interrupt():
    raise KeyboardInterrupt


@contextmanager
def _at(owner, names, number, action, again):
    count, reached = itertools.count(), []

    def counting(method):
        def counted(*arguments, **options):
            if (at := next(count)) == number or (again and at > number):
                reached.append(at)
                action()
            return method(*arguments, **options)

        return counted

    with mock.patch.multiple(owner, **{name: counting(getattr(owner, name)) for name in names}):
        yield reached


def at_step(number, action=interrupt):
    """Before that step begins. Gives a list that is empty if there were fewer."""
    return _at(Run, ["begin_step"], number, action, again=False)


def at_write(number):
    """As if killed: from that change to a folder on, none is made."""
    return _at(LocalFolder, ["write", "copy", "remove"], number, interrupt, again=True)
