import pytest

from dfactor.engine.run import Progress


@pytest.fixture
def before_pass(monkeypatch):
    """Returns a list of the passes begun, and does each action just before that one."""

    def arrange(actions):
        begun = []

        def begin(self, number, name, tasks):
            begun.append(name)
            actions.pop(len(begun), lambda: None)()

        monkeypatch.setattr(Progress, "begin", begin)
        return begun

    return arrange
