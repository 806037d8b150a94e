"""The limits that a scheduler sets on a job."""

import pytest

from camix.runtime import process


@pytest.mark.parametrize(
    ("membership", "folder", "name"),
    [
        ("5:cpu,cpuacct:/other\n4:memory:/slurm/job/step\n0::/\n", "memory", "limit_in_bytes"),
        ("0::/slurm/job/step\n", "", "max"),
    ],
)
def test_a_jobs_own_memory_limit_is_read(membership, folder, name, tmp_path):
    for group, limit in {"": 900, "slurm/job": 70, "slurm/job/step": "max", "other": 1}.items():
        (tmp_path / folder / group).mkdir(parents=True, exist_ok=True)
        (tmp_path / folder / group / f"memory.{name}").write_text(f"{limit}\n")
    assert process.group_limits(membership, tmp_path) == [70, 900]
