"""An experiment divided into tasks for a cluster."""

import pytest

from camix import Experiment
from camix.sweep.sharing import trials_of_task


@pytest.mark.parametrize("count", [1, 3, 50])
def test_tasks_share_out_every_run_once_and_keep_together_what_must_wait(count):
    rows = [*Experiment.grid({"ensemble.size": [2, 3]}), {"tune": {"train.weight_decay": [1, 2]}}]
    trials = Experiment("", rows, settings={"ensemble.method": "deep"}).trials(seeds=2)
    shares = [trials_of_task(trials, index, count) for index in range(count)]
    assert sorted(t.name for share in shares for t in share) == sorted(t.name for t in trials)
    assert sorted(filter(None, map(len, shares))) == ([6] if count == 1 else [2, 2, 2])


def test_a_task_that_cannot_be_is_refused(cli):
    for text in ("3/2", "1/0", "1", "-1/2", "a/b"):
        assert "must be I/N" in cli("reproduce", "quickstart", f"--task={text}", status=2)
